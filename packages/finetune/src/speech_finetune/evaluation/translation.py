"""The `translate` command."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from speech_finetune.checkpoint.source import ModelSource
from speech_finetune.data.audio import WHOLE, Span, UnusableAudioError, load_audio
from speech_finetune.data.batch import pad_features, source_ids_of
from speech_finetune.data.check import NO_TEXT_ENCODER, longest_clip, unknown_language
from speech_finetune.data.features import FRAMES_PER_SECOND, filterbank
from speech_finetune.data.measuring import measure_clips
from speech_finetune.data.pauses import cut_at_pauses
from speech_finetune.data.sampler import BatchLimits, batches_by_length
from speech_finetune.errors import FinetuneError, abridged, raise_all
from speech_finetune.evaluation.inference import Inference, choose_device
from speech_finetune.progress import progress_bar
from speech_finetune.vocab.languages import find_language

log = logging.getLogger(__name__)

_FEWEST_MAX_SECONDS = 1


class _Part(NamedTuple):
    file: int
    span: Span
    frames: int


class Translator:
    def __init__(
        self, source: ModelSource, language: str, batch_size: int, beam_size: int, device: str
    ) -> None:
        self._source, self._device = source, choose_device(device)
        self._language = self._code(language, "--tgt-lang")
        self._limits, self._beam_size = BatchLimits(batch_size), beam_size

    def recordings(self, paths: Sequence[Path], max_seconds: float) -> list[str]:
        most = longest_clip(self._source.architecture)
        if not max_seconds >= _FEWEST_MAX_SECONDS:
            raise FinetuneError(f"--max-seconds is {max_seconds:g}. Make it 1 or more.")
        parts = _parts(paths, min(max_seconds, most))
        model = Inference(self._source, self._device)
        translations = [""] * len(parts)
        with progress_bar("Translating", len(parts), "clip") as progress:
            for indices in batches_by_length([part.frames for part in parts], self._limits):
                clips = [(paths[parts[index].file], parts[index].span) for index in indices]
                features = [filterbank(load_audio(path, most, span)) for path, span in clips]
                names = [
                    f"{path}" + f" at {span.start:.0f} s" * (span != WHOLE) for path, span in clips
                ]
                sources = *pad_features(features), None
                texts = model.translate(
                    sources, [self._language] * len(names), names, self._beam_size
                )
                for index, text in zip(indices, texts, strict=True):
                    translations[index] = text
                progress.update(len(indices))
        model.warn_of_cuts()
        lines: list[list[str]] = [[] for _ in paths]
        for part, text in zip(parts, translations, strict=True):
            lines[part.file] += [text] * bool(text)
        return [" ".join(line) for line in lines]

    def texts(self, texts: Sequence[str], source_language: str) -> list[str]:
        """An empty text stays empty."""
        ids = self._encoded(texts, self._code(source_language, "--src-lang"))
        filled = [index for index, one in enumerate(ids) if len(one) > 2]
        model = Inference(self._source, self._device, with_speech=False, with_text=True)
        translations = [""] * len(texts)
        with progress_bar("Translating", len(filled), "text") as progress:
            for places in batches_by_length([len(ids[index]) for index in filled], self._limits):
                indices = [filled[place] for place in places]
                sources = *pad_features([]), source_ids_of([ids[index] for index in indices])
                names = [f"text {index + 1}" for index in indices]
                languages = [self._language] * len(names)
                written = model.translate(sources, languages, names, self._beam_size)
                for index, text in zip(indices, written, strict=True):
                    translations[index] = text
                progress.update(len(indices))
        model.warn_of_cuts()
        return translations

    def _code(self, language: str, flag: str) -> str:
        known = self._source.vocabulary.text.language_ids
        if (code := find_language(language, known)) is None:
            raise FinetuneError(f"{flag}: {unknown_language(language, known)}")
        return code

    def _encoded(self, texts: Sequence[str], language: str) -> list[list[int]]:
        architecture, tokenizer = self._source.architecture, self._source.vocabulary.text
        if not architecture.has_text_encoder:
            raise FinetuneError(f"{self._source.name}: {NO_TEXT_ENCODER}")
        # Bytes that are not UTF-8 reach a program's arguments as halves of characters.
        texts = [" ".join(text.encode(errors="replace").decode().split()) for text in texts]
        ids, most = (
            [tokenizer.encode_source(t, language) for t in texts],
            architecture.text_max_seq_len,
        )
        raise_all(
            [
                f"text {number} has {len(one)} pieces, and the limit is {most}. Split it."
                for number, one in enumerate(ids, 1)
                if len(one) > most
            ]
        )
        if lacking := sorted(set(tokenizer.unknown_characters(" ".join(texts)))):
            log.warning("The model cannot read %s.", abridged([*map(repr, lacking)]))
        return ids


def _parts(paths: Sequence[Path], max_seconds: float) -> list[_Part]:
    """Skipping a file would shift every later line of the output, so any fault is an error."""
    raise_all(
        [f"{path}: there is no such file. Check the path." for path in paths if not path.is_file()]
    )
    parts, problems = [], []
    measures = list(measure_clips(((path, WHOLE) for path in paths), len(paths), max_seconds))
    for file, (path, measure) in enumerate(zip(paths, measures, strict=True)):
        if isinstance(measure, int):
            parts.append(_Part(file, WHOLE, measure))
        elif measure[0] != "too long":
            problems.append(measure[1])
        else:
            try:
                spans = cut_at_pauses(path, max_seconds)
            except UnusableAudioError as error:
                problems.append(f"{path} {error}")
                continue
            seconds = [span.seconds or 0 for span in spans]
            log.info(
                "%s: cut at pauses into %d parts, %.0f s in all.", path, len(spans), sum(seconds)
            )
            frames = (round(length * FRAMES_PER_SECOND) for length in seconds)
            parts += [_Part(file, *pair) for pair in zip(spans, frames, strict=True)]
    raise_all(problems)
    return parts
