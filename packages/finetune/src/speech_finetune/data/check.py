"""Checking rows against a model, before its weights load."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import tee

import numpy as np

from speech_finetune.data.corpus import Corpus, Remark, by_kind
from speech_finetune.data.example import Example, Row, Rows
from speech_finetune.data.features import FRAMES_PER_SECOND
from speech_finetune.data.measuring import measure_clips
from speech_finetune.errors import FinetuneError, abridged, raise_all, suggestion
from speech_finetune.model.architecture import Architecture
from speech_finetune.modes import Mode
from speech_finetune.vocab.text import UNK_ID
from speech_finetune.vocab.vocabulary import Vocabulary


def longest_clip(architecture: Architecture) -> float:
    """In seconds."""
    return architecture.max_frames / FRAMES_PER_SECOND


def unknown_language(language: str, known: Mapping[str, int]) -> str:
    return (
        f"the model has no language '{language}'.{suggestion(language, known)} "
        f"Use one of: {', '.join(sorted(known))}."
    )


def check_rows(
    rows: Rows,
    architecture: Architecture,
    vocabulary: Vocabulary,
    mode: Mode | None = None,
    max_seconds: float = math.inf,
) -> Corpus:
    """Raise for mistakes in the manifest, and skip what is unusable. `mode` is None in scoring."""
    _refuse_mistakes(rows, vocabulary)
    corpus = Corpus(rows.manifest)
    limit = min(max_seconds, longest_clip(architecture))
    own, ahead = tee(rows)
    measures = measure_clips((row.audio for row in ahead), len(rows), limit)
    for row, frames in zip(own, measures, strict=True):
        if isinstance(frames, tuple):
            kind, explanation = frames
            if kind == "too long" and limit < longest_clip(architecture):
                explanation += " Or raise data.max_seconds."
            corpus.skipped.append(Remark(row.line, kind, explanation))
        else:
            _admit(row, frames, corpus, architecture, vocabulary, mode)

    if not corpus.examples:
        raise FinetuneError(f"{corpus.manifest}: no row can be used.{by_kind(corpus.skipped)}")
    if mode and mode.trains_units and not corpus.examples.lengths.units.any():
        raise FinetuneError(
            f"{corpus.manifest}: {mode.value} needs units, and no row has any that can be used. "
            f"Add them, or use --mode SPEECH_TO_TEXT.{by_kind(corpus.flawed)}"
        )
    return corpus


def _refuse_mistakes(rows: Rows, vocabulary: Vocabulary) -> None:
    problems = []
    lines_by_language = defaultdict(list)
    for row in rows:
        if row.language not in vocabulary.text.language_ids:
            lines_by_language[row.language].append(row.line)
        if row.units and vocabulary.units:
            count, units = vocabulary.units.num_units, np.asarray(row.units)
            if units.min() < 0 or units.max() >= count:
                wrong = next(unit for unit in row.units if not 0 <= unit < count)
                problems.append(
                    f"{row.place}: target.units has {wrong}, but this model's units run from 0 "
                    f"to {count - 1}. Make them with the model's own unit extractor."
                )
    for language, lines in lines_by_language.items():
        problems.append(
            f"{rows.manifest}, line {abridged(lines, 5)}: "
            + unknown_language(language, vocabulary.text.language_ids)
        )
    raise_all(problems)


def _admit(
    row: Row,
    frames: int,
    corpus: Corpus,
    architecture: Architecture,
    vocabulary: Vocabulary,
    mode: Mode | None,
) -> None:
    text_ids = vocabulary.text.encode_target(row.text, row.language)
    pieces, most_pieces = len(text_ids) - 3, architecture.text_max_seq_len - 2
    if not pieces:
        corpus.skipped.append(Remark(row.line, "no text", "target.text is empty. Fill it in."))
        return
    if pieces > most_pieces:
        explanation = (
            f"the text has {pieces} pieces, and the limit is {most_pieces}. Split the row."
        )
        corpus.skipped.append(Remark(row.line, "text too long", explanation))
        return

    unit_ids = None
    if row.units or (mode and mode.trains_units):
        units = _encode_units(row, architecture, vocabulary)
        if not isinstance(units, Remark):
            unit_ids = units
        elif mode is Mode.TEXT_TO_SPEECH:
            corpus.skipped.append(units)
            return
        else:
            corpus.flawed.append(
                units._replace(explanation=f"{units.explanation} Its text is used.")
            )
    if UNK_ID in text_ids:
        lacking = abridged([repr(c) for c in vocabulary.text.unknown_characters(row.text)])
        explanation = f"the tokenizer lacks {lacking}, so the model cannot write it. Respell it."
        corpus.flawed.append(Remark(row.line, "unknown characters", explanation))
    corpus.examples.append(Example(row, frames, text_ids, unit_ids))


def _encode_units(
    row: Row, architecture: Architecture, vocabulary: Vocabulary
) -> Sequence[int] | Remark:
    most_units = architecture.unit_max_seq_len - 2
    if vocabulary.units is None or row.language not in vocabulary.units.language_ids:
        return Remark(row.line, "text-only language", f"the model cannot speak '{row.language}'.")
    if not row.units:
        return Remark(row.line, "no units", "target.units is missing.")
    if len(row.units) > most_units:
        explanation = f"there are {len(row.units)} units, and the limit is {most_units}."
        return Remark(row.line, "too many units", explanation)
    return vocabulary.units.encode_target(row.units, row.language)
