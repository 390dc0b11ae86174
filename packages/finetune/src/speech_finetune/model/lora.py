"""Low-rank adapters, which learn beside weights that stay frozen."""

from collections.abc import Mapping
from itertools import filterfalse
from typing import Any, cast

import torch
from fairseq2.nn import Linear
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from speech_finetune.model.dropout import Seeded
from speech_finetune.model.kernels.dropout import seeded_dropout

_DOWN, _UP = ".lora_down", ".lora_up"


class AdaptedLinear(Seeded, Linear):  # type: ignore[misc]
    lora_down: nn.Parameter
    lora_up: nn.Parameter
    lora_scale: float
    lora_dropout: float

    def forward(self, x: Tensor) -> Tensor:
        # The large product comes last, so that a recomputation can stop short of it.
        narrow = linear(self._dropped(x), self.lora_down)
        change = linear(narrow * self.lora_scale, self.lora_up)
        return change + linear(x, self.weight, self.bias)

    def _dropped(self, x: Tensor) -> Tensor:
        if self.training and self.lora_dropout and self.seed is not None:
            return cast(Tensor, seeded_dropout(x, self.seed, self.lora_dropout))
        return dropout(x, self.lora_dropout, self.training)


def adapt(layer: Any, rank: int, scale: float, dropout_rate: float) -> None:
    """In place, so that the projection keeps its name and hooks, and at first its output."""
    outputs, inputs = layer.weight.shape
    layer.__class__ = AdaptedLinear
    layer.lora_down = nn.Parameter(layer.weight.new_empty(rank, inputs))
    nn.init.uniform_(layer.lora_down, -(inputs**-0.5), inputs**-0.5)
    layer.lora_up = nn.Parameter(layer.weight.new_zeros(outputs, rank))
    layer.lora_scale, layer.lora_dropout = scale, dropout_rate


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


@torch.no_grad()
def merge(state: Mapping[str, Tensor], adapters: Mapping[str, Tensor], scale: float) -> None:
    """Add the adapters to the weights of `state`, in place. Whole tensors replace its own."""
    for layer in {name.rpartition(".")[0] for name in adapters if is_adapter(name)}:
        state[f"{layer}.weight"].addmm_(adapters[layer + _UP], adapters[layer + _DOWN], alpha=scale)
    for name in filterfalse(is_adapter, adapters):
        state[name].copy_(adapters[name].view_as(state[name]))
