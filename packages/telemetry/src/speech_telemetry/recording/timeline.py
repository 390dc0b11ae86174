"""Giving each second of a run to exactly one phase."""

from collections import deque
from collections.abc import Callable
from typing import Any

from speech_telemetry.record import PHASES
from speech_telemetry.recording.clocks import Clock

FORWARD = "forward"
"""The part of `compute` in which a rank waits for no other."""

Action = Callable[[float], None]


class Timeline:
    def __init__(self, clock: Clock, start: float) -> None:
        self.phase = "startup"
        self.seconds = dict.fromkeys((*PHASES, FORWARD), 0.0)
        """Up to the latest mark that the device has reached."""
        self._clock = clock
        self._marks: deque[tuple[Any, str, Action | None]] = deque()
        self._reached = start

    def switch(self, phase: str, then: Action | None = None) -> None:
        """`then` is called with the time of the switch, once that is known."""
        self._marks.append((self._clock.mark(), self.phase, then))
        self.phase = phase
        self.catch_up(wait=False)

    def note(self, then: Action) -> None:
        self.switch(self.phase, then)

    def catch_up(self, *, wait: bool) -> None:
        while self._marks:
            # Taken off first, since a signal handler that saves may come through here meanwhile.
            mark, ended, then = self._marks.popleft()
            time = self._clock.read(mark, wait)
            if time is None:
                self._marks.appendleft((mark, ended, then))
                return
            self.seconds[ended] += time - self._reached
            self._reached = time
            if then is not None:
                then(time)
