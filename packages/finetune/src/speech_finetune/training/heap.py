"""Handing unused memory back to the system while a CPU trains."""

import ctypes
import mmap
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

_MOST_SLACK_BYTES = 512 << 20


def trim() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        malloc_trim(0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Trimming:
    """At full size, freed activations leave gigabytes of holes that glibc keeps and cannot reuse.

    Memory that is handed back is slow to get again, so this acts only on the way to a new peak.
    """

    def __init__(self) -> None:
        self._limit = 0

    def watch(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            layer.register_forward_hook(self._after_layer)

    def _after_layer(self, layer: nn.Module, inputs: object, output: object) -> None:
        self._check()
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(self._check)

    def _check(self, gradient: Tensor | None = None) -> None:
        if _resident_bytes() > self._limit:
            trim()
            needed = _resident_bytes()
            self._limit = max(self._limit, needed + min(needed // 5, _MOST_SLACK_BYTES))
