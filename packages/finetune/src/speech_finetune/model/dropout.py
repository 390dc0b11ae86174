"""Dropout from a seed on the device, and for CPUs, where torch's own draws its mask slowly."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from speech_finetune.model.kernels.dropout import seeded_dropout

_LEVELS = 1 << 16


def draw_seed() -> int:
    """From torch's generator, so that seeding it, and replaying it in a recomputation, work."""
    return int(torch.randint(2**62, (), device="cpu"))


class KeepMasks:
    """Sixteen random bits decide each element, so the rate is rounded to 1/65,536."""

    def __init__(self, rate: float, seed: int) -> None:
        self._threshold = min(round(rate * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(seed)
        self._scale = _LEVELS / (_LEVELS - self._threshold)

    def draw(self, shape: Sequence[int]) -> Tensor:
        """The factor for each element."""
        count = math.prod(shape)
        levels = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        kept = torch.from_numpy((levels >= self._threshold).view(np.uint8))
        return kept.view(*shape).float().mul_(self._scale)


class Seeded:
    """A module whose dropout follows from `seed`, once `DropoutSeeds` has given it one.

    It must then run only once in a forward pass, or it would drop the same places twice.
    """

    seed: Tensor | None = None


class DropoutSeeds:
    """Gives each `Seeded` part of `model` a seed of its own, at an address that stays the same."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = [part for part in model.modules() if isinstance(part, Seeded)]
        self._seeds: Tensor | None = None

    def draw(self, device: torch.device) -> None:
        """Send new seeds to `device`, from torch's generator for the CPU."""
        if self._seeds is None:
            # With two in a row, each has the 16-byte alignment that compiled code expects.
            self._seeds = torch.empty(len(self._parts), 2, dtype=torch.int64, device=device)
            for part, row in zip(self._parts, self._seeds, strict=True):
                part.seed = row[:1]
        drawn = torch.randint(2**62, self._seeds.shape, pin_memory=self._seeds.is_cuda)
        self._seeds.copy_(drawn, non_blocking=True)


class Dropout(Seeded, nn.Dropout):
    def forward(self, seqs: Tensor) -> Tensor:
        if self.training and self.p and self.seed is not None:
            return cast(Tensor, seeded_dropout(seqs, self.seed, self.p))
        is_eager = not torch.compiler.is_compiling()
        if self.training and self.p and seqs.is_cpu and is_eager:
            return seqs * KeepMasks(self.p, draw_seed()).draw(seqs.shape).to(seqs.dtype)
        return super().forward(seqs)
