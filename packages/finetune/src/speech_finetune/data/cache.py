"""A matrix for each example, kept in memory as far as a budget allows."""

import mmap
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Cache:
    """It lasts for one run, so nothing in it can be stale. Forked loader workers share it.

    Every example comes once an epoch, so evicting one for another would gain nothing. The shortest
    clips get the places instead.
    """

    def __init__(
        self, rows: NDArray[np.integer], width: int, order: NDArray[np.integer], budget: int
    ) -> None:
        """`rows` is the height of each example's matrix. Examples are admitted in `order`."""
        ends = np.cumsum(rows[order], dtype=np.int64)
        count = int(np.searchsorted(ends, budget // (4 * width), side="right"))
        self._rows = rows
        self._ends = np.zeros(len(rows), np.int64)
        self._ends[order[:count]] = ends[:count]
        self.nbytes = 4 * width * int(self._ends.max())
        # Pages take up memory only once they are written.
        memory = mmap.mmap(-1, self.nbytes + len(rows))
        self._values = np.frombuffer(memory, np.float32, self.nbytes // 4).reshape(-1, width)
        self._is_filled = np.frombuffer(memory, np.bool_, offset=self.nbytes)

    def admits(self, index: int) -> bool:
        return bool(self._ends[index])

    def has(self, index: int) -> bool:
        return bool(self._is_filled[index])

    def heights(self, indices: Sequence[int]) -> list[int]:
        return [int(self._rows[index]) for index in indices]

    def get(self, indices: Sequence[int]) -> Tensor:
        """A copy of the matrices, one below the other."""
        return torch.from_numpy(np.concatenate([self._place(index) for index in indices]))

    def put(self, index: int, matrix: Tensor) -> None:
        if self.admits(index) and not self.has(index):
            self._place(index)[:] = matrix.float().numpy()
            self._is_filled[index] = True

    def _place(self, index: int) -> NDArray[np.float32]:
        return self._values[self._ends[index] - self._rows[index] : self._ends[index]]
