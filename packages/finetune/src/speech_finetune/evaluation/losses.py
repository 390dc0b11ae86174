"""Losses as sums, so that a mean over any set of batches weighs each token equally."""

from typing import cast

import torch
from fairseq2.nn import BatchLayout
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from speech_finetune.data.batch import Batch, Targets
from speech_finetune.model.t2u import AutoregressiveT2U
from speech_finetune.model.unity import UnitY

LABEL_SMOOTHING = 0.2


def loss_sums(model: UnitY, batch: Batch, smoothing: float, *, with_text: bool = True) -> Tensor:
    """Return the summed text loss and unit loss. One that does not apply is 0."""
    encoded, encoded_layout = model.encode_speech(batch.features, batch.frames)
    layout = BatchLayout.of(batch.text.inputs, batch.text.lengths)
    states = model.decode_text(batch.text.inputs, layout, encoded, encoded_layout)
    text = units = torch.zeros((), dtype=torch.float32, device=states.device)
    if with_text:
        text = _summed_loss(model.final_proj, states, batch.text, smoothing)
    if batch.units is not None:
        t2u = cast(AutoregressiveT2U, model.t2u_model)
        states = states[batch.unit_rows]
        layout = BatchLayout.of(states, [batch.text.lengths[row] for row in batch.unit_rows])
        unit_layout = BatchLayout.of(batch.units.inputs, batch.units.lengths)
        states = t2u(states, layout, batch.units.inputs, unit_layout)
        units = _summed_loss(t2u.final_proj, states, batch.units, smoothing)
    return torch.stack([text, units])


def _summed_loss(
    projection: nn.Module, states: Tensor, targets: Targets, smoothing: float
) -> Tensor:
    logits = projection(states.flatten(0, 1).index_select(0, targets.scored))
    # Meta spreads the smoothing over the other classes, and torch over all of them.
    classes = logits.size(-1)
    spread = min(1.0, smoothing * classes / (classes - 1))
    return cross_entropy(logits.float(), targets.labels, reduction="sum", label_smoothing=spread)


class LossTotals:
    """Adds up batches. `sums` is (text, units) by (loss, tokens), so ranks can add theirs."""

    def __init__(self) -> None:
        self.sums = torch.zeros(2, 2, dtype=torch.float64)

    def add(self, batch: Batch, losses: Tensor) -> None:
        if not batch.draw.is_filler:
            tokens = [len(batch.text.labels), len(batch.units.labels) if batch.units else 0]
            self.sums[:, 0] += losses.detach().cpu()
            self.sums[:, 1] += torch.tensor(tokens)

    def means(self) -> tuple[float | None, float | None]:
        text, units = (loss / tokens if tokens else None for loss, tokens in self.sums.tolist())
        return text, units
