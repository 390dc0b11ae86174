"""When things happened, as the device that does the work saw it."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any:
        """Note this point in the work. This never waits."""

    def read(self, mark: Any, wait: bool) -> float | None:
        """Its time on `perf_counter`'s scale, or None if not reached yet. Read marks in order."""


class HostClock:
    def mark(self) -> float:
        return time.perf_counter()

    def read(self, mark: float, wait: bool) -> float:
        return mark


class DeviceClock:
    """Puts events into the device's queue, and reads them once it has got that far.

    An event happens when the work before it is done and the host has sent it. So queued work counts
    for the phase that queued it, and loading that the device never waits for counts as nothing.
    """

    def __init__(self, record_event: Callable[[], Any]) -> None:
        self.mark = record_event
        self._latest = record_event()
        self._latest.synchronize()
        self._seconds = time.perf_counter()

    def read(self, mark: Any, wait: bool) -> float | None:
        if wait:
            mark.synchronize()
        elif not mark.query():
            return None
        # From its neighbour, since the milliseconds come in float32.
        self._seconds += max(0.0, self._latest.elapsed_time(mark)) / 1000
        self._latest = mark
        return self._seconds


def clock_for(device: torch.device) -> Clock:
    if device.type != "cuda":
        return HostClock()
    stream = torch.cuda.current_stream(device)
    return DeviceClock(lambda: stream.record_event(torch.cuda.Event(enable_timing=True)))
