"""Losses as sums, so that a mean over any set of batches weighs each token equally."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from speech_finetune.data.batch import Batch, Targets
from speech_finetune.model.packing import Packed, to_device
from speech_finetune.model.readout import Readout
from speech_finetune.model.t2u import AutoregressiveT2U
from speech_finetune.model.unity import UnitY

LABEL_SMOOTHING = 0.2

Sequences = tuple[Tensor, Packed]


def packed_inputs(inputs: Tensor, lengths: list[int]) -> Sequences:
    layout = Packed(lengths, inputs.device)
    return layout.pack(inputs), layout


def text_states(model: UnitY, encoded: Sequences, text: Sequences) -> Sequences:
    return model.decode_text(*text, *encoded), text[1]


def loss_sums(model: UnitY, batch: Batch, smoothing: float, *, with_text: bool = True) -> Tensor:
    """Return the summed text loss and unit loss. One that does not apply is 0."""
    encoded = model.encode_sources(batch.features, batch.frames, batch.source_texts)
    states = text_states(model, encoded, packed_inputs(batch.text.inputs, batch.text.lengths))
    return loss_sums_from(model, states, batch, smoothing, with_text=with_text)


def loss_sums_from(
    model: UnitY, states: Sequences, batch: Batch, smoothing: float, *, with_text: bool
) -> Tensor:
    """The same, from the text decoder's states."""
    seqs, layout = states
    text = units = torch.zeros((), dtype=torch.float32, device=seqs.device)
    if with_text:
        text = _summed_loss(model.final_proj, seqs, batch.text, smoothing)
    if batch.units is not None:
        t2u = cast(AutoregressiveT2U, model.t2u_model)
        ids = packed_inputs(batch.units.inputs, batch.units.lengths)
        seqs = t2u(*layout.select(seqs, batch.unit_rows), *ids)
        units = _summed_loss(t2u.final_proj, seqs, batch.units, smoothing)
    return torch.stack([text, units])


def _summed_loss(readout: Readout, states: Tensor, targets: Targets, smoothing: float) -> Tensor:
    return readout.loss(states.index_select(0, targets.scored), targets.labels, smoothing)


class LossTotals:
    """Adds up batches. `sums` is (text, units) by (loss, tokens), so ranks can add theirs."""

    def __init__(self) -> None:
        self.sums = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, batch: Batch, losses: Tensor) -> None:
        if not batch.draw.is_filler:
            tokens = [len(batch.text.labels), len(batch.units.labels) if batch.units else 0]
            counts = to_device(np.array(tokens, np.float64), losses.device)
            self.sums = self.sums.to(losses.device) + torch.stack([losses.double(), counts], 1)

    def means(self) -> tuple[float | None, float | None]:
        text, units = (loss / tokens if tokens else None for loss, tokens in self.sums.tolist())
        return text, units
