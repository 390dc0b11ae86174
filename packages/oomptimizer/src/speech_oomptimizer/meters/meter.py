"""What the three meters have in common."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from speech_oomptimizer.search.outcome import Outcome

_FAILED_ALLOCATIONS = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUFFT_ALLOC_FAILED",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(t in str(error) for t in _FAILED_ALLOCATIONS)


@contextmanager
def older_objects_frozen() -> Iterator[None]:
    """Hide them from the garbage collector, which then takes milliseconds and not a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Reading(NamedTuple):
    bytes_at: dict[str, int]
    """In use at each point of the step."""
    peak_bytes: int
    reserved_bytes: int | None = None


class Meter(ABC):
    def __init__(self, device: torch.device, budget_bytes: int) -> None:
        self.device = device
        self.budget_bytes = budget_bytes

    @abstractmethod
    @contextmanager
    def watching(self) -> Iterator[None]:
        """Lasts from before the model is built until after the last probe."""

    @abstractmethod
    def read(self, step: Callable[[], None], model: nn.Module) -> Reading: ...

    def measure(self, step: Callable[[], None], model: nn.Module) -> Outcome:
        """Any error but a failed allocation passes through."""
        try:
            reading = self.read(step, model)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return Outcome("oom", self.budget_bytes)
        return Outcome(
            "ok" if reading.peak_bytes <= self.budget_bytes else "over_budget",
            self.budget_bytes,
            reading.peak_bytes,
            reading.reserved_bytes,
            {point: used / self.budget_bytes for point, used in reading.bytes_at.items()},
        )
