"""The `translate` command."""

from collections.abc import Sequence
from pathlib import Path

from speech_finetune.checkpoint.source import ModelSource
from speech_finetune.data.audio import load_audio
from speech_finetune.data.batch import pad_features
from speech_finetune.data.check import longest_clip, unknown_language
from speech_finetune.data.features import filterbank
from speech_finetune.data.measuring import measure_clips
from speech_finetune.data.sampler import BatchLimits, batches_by_length
from speech_finetune.errors import FinetuneError, raise_all
from speech_finetune.evaluation.inference import Inference, choose_device
from speech_finetune.progress import progress_bar


def translate_files(
    source: ModelSource,
    paths: Sequence[Path],
    language: str,
    *,
    batch_size: int,
    beam_size: int,
    device: str,
) -> list[str]:
    chosen_device = choose_device(device)
    known = source.vocabulary.text.language_ids
    if language not in known:
        raise FinetuneError(f"--tgt-lang: {unknown_language(language, known)}")
    # Skipping a file would shift every later line of the output, so any fault is an error.
    raise_all(
        [f"{path}: there is no such file. Check the path." for path in paths if not path.is_file()]
    )
    limit = longest_clip(source.architecture)
    measured = list(measure_clips(paths, len(paths), limit))
    raise_all([result[1] for result in measured if isinstance(result, tuple)])
    frames = [result for result in measured if isinstance(result, int)]

    model = Inference(source, chosen_device, with_t2u=False)
    translations: dict[int, str] = {}
    with progress_bar("Translating", len(paths), "clip") as progress:
        for indices in batches_by_length(frames, BatchLimits(batch_size)):
            files = [paths[index] for index in indices]
            features = pad_features([filterbank(load_audio(file, limit)) for file in files])
            texts = model.translate(*features, [language] * len(files), files, beam_size)
            translations.update(zip(indices, texts, strict=True))
            progress.update(len(files))
    model.warn_of_cuts()
    return [translations[index] for index in range(len(paths))]
