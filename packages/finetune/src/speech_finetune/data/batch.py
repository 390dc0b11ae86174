"""Examples, padded into tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speech_finetune.data.example import Example
from speech_finetune.data.features import seconds_in
from speech_finetune.data.sampler import Draw
from speech_finetune.vocab import text, units


class Targets(NamedTuple):
    inputs: Tensor
    """(rows, time): each sequence without its last id."""
    lengths: list[int]
    scored: Tensor
    """Which of the packed positions count: all but those that predict the language."""
    labels: Tensor
    """The id that should follow each of those."""


class Batch(NamedTuple):
    """A named tuple, since Lightning and torch know how to move and pin those."""

    features: Tensor
    """(batch, frames, 80)"""
    frames: list[int]
    text: Targets
    units: Targets | None
    unit_rows: list[int]
    """The rows that have units."""
    lines: list[int]
    draw: Draw
    seconds: float
    """Of the recordings, before any augmentation."""
    frozen_outputs: Tensor | None = None
    """What the model's frozen start gave before, for the clips that have 0 `frames` here."""


def pad_features(features: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    return pad_sequence(list(features), batch_first=True), [len(clip) for clip in features]


def collate(examples: Sequence[Example], features: Sequence[Tensor], draw: Draw) -> Batch:
    unit_ids = {row: example.unit_ids for row, example in enumerate(examples) if example.unit_ids}
    return Batch(
        *pad_features(features),
        text=targets_of([example.text_ids for example in examples], text.PAD_ID),
        units=targets_of(list(unit_ids.values()), units.PAD_ID) if unit_ids else None,
        unit_rows=list(unit_ids),
        lines=[example.row.line for example in examples],
        draw=draw,
        seconds=sum(seconds_in(example.frames) for example in examples),
    )


def targets_of(sequences: Sequence[Sequence[int]], pad_id: int) -> Targets:
    ids = [np.asarray(one, dtype=np.int64) for one in sequences]
    lengths = [len(one) - 1 for one in ids]
    inputs = np.full((len(ids), max(lengths)), pad_id)
    for row, one in zip(inputs, ids, strict=True):
        row[: len(one) - 1] = one[:-1]
    scored = np.delete(np.arange(sum(lengths)), np.cumsum([0, *lengths[:-1]]))
    labels = np.concatenate([one[2:] for one in ids])
    return Targets(torch.from_numpy(inputs), lengths, *map(torch.from_numpy, (scored, labels)))
