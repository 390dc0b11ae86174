"""Tensor bytes on a CPU: those that are held between steps, and those that a step allocates."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from speech_oomptimizer.meters.allocations import growth_during
from speech_oomptimizer.meters.meter import Meter, Reading, older_objects_frozen
from speech_oomptimizer.meters.storages import cpu_tensors_in_sight, storages_of, tensors_in
from speech_oomptimizer.sizes import shown

log = logging.getLogger("speech_oomptimizer")


def usable_host_bytes() -> int:
    """The machine's free memory, or less in a container."""
    usable: int = psutil.virtual_memory().available
    for limit in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            allowed = int(Path("/sys/fs/cgroup", limit).read_text())
            usable = min(usable, allowed - psutil.Process().memory_info().rss)
    return usable


class CpuMeter(Meter):
    """Counts the model's tensors, and every other that was made since the watch began."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._newer = WeakIdKeyDictionary()
        self._room = usable_host_bytes()
        if self.budget_bytes > self._room:
            log.warning(
                "The budget is %s, but only %s of memory are free. A dry run needs none of it.",
                *(shown(self.budget_bytes), shown(self._room)),
            )
        with older_objects_frozen():  # So the search for tensors finds only newer ones.
            yield

    def read(self, step: Callable[[], None], model: nn.Module) -> Reading:
        held = self._held_bytes(model)
        with _failing_before_the_machine_does(enabled=self.budget_bytes <= self._room):
            growth = growth_during(step, "cpu")
        bytes_at = {point: held + grown for point, grown in growth.items()}
        return Reading(bytes_at, max(bytes_at.values()))

    def _held_bytes(self, model: nn.Module) -> int:
        gc.collect()
        for found in cpu_tensors_in_sight():
            self._newer[found] = None
        gc.freeze()
        tensors = [*tensors_in(model), *self._newer.keys()]
        tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
        on_cpu = (tensor for tensor in tensors if tensor.device == torch.device("cpu"))
        return sum({s._cdata: s.nbytes() for t in on_cpu for s in storages_of(t)}.values())


@contextmanager
def _failing_before_the_machine_does(*, enabled: bool) -> Iterator[None]:
    """Linux would grant any amount and then kill a process. This makes the allocation fail."""
    if not (enabled and sys.platform == "linux"):
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + usable_host_bytes()
    if before[0] == resource.RLIM_INFINITY or most < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
