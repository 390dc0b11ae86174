"""Stand-ins that hold what a GPU's kernels would hold, and compute nothing. For dry runs only."""

from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from speech_finetune.model.attention import Attention
from speech_finetune.model.dropout import Dropout
from speech_finetune.model.readout import Readout
from speech_finetune.model.unity import UnitY
from speech_finetune.training.ballast import cut_to_ballast, room_for
from speech_finetune.training.config import RunConfig
from speech_finetune.training.worst_case import WorstCaseModule

_VALUES_IN_GROUP = 32


class _FusedAttention(torch.autograd.Function):
    """It keeps its inputs and its output, and no scores."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        output = v.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
        ctx.save_for_backward(q, k, v, None if mask is None else mask.to(v.dtype), output)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, **_: object) -> Any:
    return _FusedAttention.apply(q, k, v, attn_mask)  # type: ignore[no-untyped-call]


class _FusedDropout(nn.Dropout):
    """Its mask takes a byte for each value."""

    def forward(self, seqs: Tensor) -> Tensor:
        return torch.native_dropout(seqs, self.p, True)[0] if self.training and self.p else seqs


def adamw_state_bytes(parameter: Tensor) -> int:
    """Two moments. flashoptim's take a byte each, with a scale for each group, and a correction."""
    count = parameter.numel()
    if parameter.dtype == torch.float32:
        return 8 * count
    return 2 * (count + 2 * -(-count // _VALUES_IN_GROUP)) + 2 * count


class _AdamW(Optimizer):
    def step(self, closure: Any = None) -> Any:
        loss, parameters = closure(), self.param_groups[0]["params"]
        if parameters[0].dtype != torch.float32:
            room_for(max(p.nbytes for p in parameters))  # Each gradient is scaled in a copy.
        return loss


class GpuLikeModule(WorstCaseModule):
    def __init__(self, model: UnitY, config: RunConfig) -> None:
        super().__init__(model, config)
        self._ballasts = cut_to_ballast(self.model)
        for part in self.modules():
            if isinstance(part, Attention):
                part.tiles_on_cpu, part.kernel = False, _attend
            elif isinstance(part, Dropout):
                part.__class__ = _FusedDropout  # type: ignore[assignment]
            elif isinstance(part, Readout):
                part.small_chunks_on_cpu = False

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [p for p in self.parameters() if p.requires_grad]
        held = sum(map(adamw_state_bytes, trained))
        for ballast in self._ballasts:
            for p in ballast.layer.parameters():
                learning = p.nbytes + adamw_state_bytes(p) if p.requires_grad else 0
                held += ballast.count * (p.nbytes + learning)
        self._held = room_for(held)
        return _AdamW(trained, {"lr": 0.0})

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        """It works in place, so following it would only take time."""
        self.skipping.judge(self.trainer, optimizer, self.grad_norm)
