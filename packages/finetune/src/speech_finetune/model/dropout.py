"""Dropout for CPUs, where torch's own draws a mask more slowly than attention uses it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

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


class Dropout(nn.Dropout):
    def forward(self, seqs: Tensor) -> Tensor:
        is_eager = not torch.compiler.is_compiling()
        if self.training and self.p and seqs.is_cpu and is_eager:
            return seqs * KeepMasks(self.p, draw_seed()).draw(seqs.shape).to(seqs.dtype)
        return super().forward(seqs)
