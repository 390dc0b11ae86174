"""Packed batches of a fixed size, whose lengths only the device knows."""

import torch
from fairseq2.nn import BatchLayout
from torch import Tensor
from torch.nn.functional import pad

from speech_finetune.model.packing import Packed, window_count

TILE = 64
"""The most positions that one program of the attention kernel takes."""
_ALIGNMENT = 8


class FixedLayout(BatchLayout):  # type: ignore[misc]
    """The layout of (size, ...): the clips one after another, and then padding.

    Given this layout, the model runs its Triton kernels. No shape depends on a length, and the host
    reads none, so one trace and one CUDA graph serve every batch. No clip's result depends on the
    padding, which therefore gets a gradient of zero.

    Args:
        lengths: Each row's number of positions, on the device. A row may have none.
        size: The number of positions, padding included.
        longest: A bound on the lengths. Only v1's Conformer needs one.
    """

    packed = True
    padded = False

    def __init__(self, lengths: Tensor, size: int, longest: int = 0) -> None:
        self.lengths, self.size, self._max_seq_len = lengths, size, longest
        ends = lengths.cumsum(0)
        self.starts = pad(ends, (1, 0))
        """Of each row, and then of the padding."""
        places = torch.arange(size, device=lengths.device)
        self.rows = torch.searchsorted(ends, places, right=True)
        """Each position's row. The padding is one more row."""
        self.is_real = self.rows < len(lengths)
        self._position_indices = ((places - self.starts[self.rows]) * self.is_real).int()
        real = pad(lengths, (0, 1))
        self.remaining = real[self.rows].int() - self._position_indices
        """How many positions each one's clip has from there on. For the padding, none."""
        counts = pad(ends, (0, 1), value=size) - self.starts
        self.spans = torch.stack([self.starts, counts, real], 1).int()
        """Each row's start, its number of positions, and how many of those are real."""
        self.tiles = _tiles(counts, size)

    def __repr__(self) -> str:
        return f"FixedLayout({len(self.lengths)} rows in {self.size} positions)"

    def windows(self, size: int, stride: int) -> tuple[Tensor, "FixedLayout"]:
        """As `Packed.windows`."""
        counts = window_count(self.lengths, size, stride) * (self.lengths > 0)
        most = self.size // stride + len(counts)
        pooled = FixedLayout(counts, most + -most % _ALIGNMENT)
        taps = torch.arange(-(size // 2), size - size // 2, device=counts.device)
        steps = pooled.position_indices[:, None] * stride + taps
        start, _, length = self.spans[pooled.rows, :, None].unbind(1)
        return torch.where((steps >= 0) & (steps < length), start + steps, self.size), pooled

    def stretch(self, seqs: Tensor, repeats: Tensor, size: int) -> tuple[Tensor, "FixedLayout"]:
        """Repeat each position as often as `repeats` says, in a layout of `size` positions."""
        ends = repeats.cumsum(0)
        origins = torch.searchsorted(ends, torch.arange(size, device=ends.device), right=True)
        lengths = pad(ends, (1, 0))[self.starts].diff()
        return seqs.index_select(0, origins.clamp(max=self.size - 1)), FixedLayout(lengths, size)

    def merge(
        self, seqs: Tensor, others: Tensor, layout: "FixedLayout"
    ) -> tuple[Tensor, "FixedLayout"]:
        """Take each row from `seqs`, or where it is empty there, from `others` in `layout`."""
        merged = FixedLayout(self.lengths + layout.lengths, self.size + layout.size)
        starts = torch.where(self.lengths > 0, self.starts[:-1], self.size + layout.starts[:-1])
        origins = pad(starts, (0, 1))[merged.rows] + merged.position_indices
        return torch.cat([seqs, others.to(seqs.dtype)]).index_select(0, origins), merged

    def neighbours(self, seqs: Tensor, size: int) -> Tensor:
        """(positions, channels, size): each one's centred window, with zeros outside its clip."""
        before = (size - 1) // 2
        shifts = torch.arange(-before, size - before, device=seqs.device)
        is_in_clip = (shifts >= -self.position_indices[:, None]) & (
            shifts < self.remaining[:, None]
        )
        padded = pad(seqs, (0, 0, before, size - 1 - before))
        shifted = torch.stack([padded[tap : tap + self.size] for tap in range(size)], 2)
        return torch.where(is_in_clip[:, None], shifted, 0)


Layout = Packed | FixedLayout


def _tiles(counts: Tensor, size: int) -> Tensor:
    """Each tile's row and first step. The spare ones begin beyond the padding's end."""
    each = (counts + TILE - 1) // TILE
    ends = each.cumsum(0)
    numbers = torch.arange(size // TILE + len(counts), device=counts.device)
    rows = torch.searchsorted(ends, numbers, right=True).clamp(max=len(counts) - 1)
    return torch.stack([rows, (numbers - (ends - each)[rows]) * TILE], 1).int()
