"""Rank 0's part: adding up, and telling OneLogger everything in the order in which it happened."""

from collections import deque
from collections.abc import Callable
from functools import reduce
from itertools import zip_longest
from typing import Any

from speech_telemetry.errors import Warnings
from speech_telemetry.record import PHASES, Progress
from speech_telemetry.recording.ranks import RankFigures, Tally
from speech_telemetry.recording.session import Session
from speech_telemetry.recording.timeline import FORWARD


class Reporter:
    """A step's time comes once the device has done it, and its counts once the ranks send them.

    Whatever follows a step waits in line until it has both.
    """

    def __init__(self, session: Session, stage: str, warnings: Warnings) -> None:
        self._session, self._warnings = session, warnings
        self._progress = Progress(stage)
        self._total = Tally()
        self._waiting: deque[tuple[bool, Callable[..., None], tuple[Any, ...]]] = deque()
        self._tallies: deque[Tally] = deque()
        self._has_failed = False

    def tell(self, method: Callable[..., None], *arguments: Any) -> None:
        """Call one of `Session`'s methods in its turn."""
        self._line_up(False, method, self._session, *arguments)

    def start_training(self, at: float, step: int, samples: int) -> None:
        self._progress.first_step = step
        self.tell(Session.start_training, at, step, samples)

    def step(self, end: float, seconds: float) -> None:
        self._line_up(True, self._step, end, seconds)

    def remainder(self) -> None:
        """For batches that led to no step."""
        self._line_up(True, self._add)

    def progress(self, at: float, seconds: dict[str, float]) -> None:
        self._line_up(False, self._write_progress, at, dict(seconds))

    def receive(self, ranks: list[RankFigures]) -> int:
        """Returns the samples that are new."""
        progress = self._progress
        progress.rank_data_seconds = [rank.data_seconds for rank in ranks]
        progress.rank_forward_seconds = [rank.forward_seconds for rank in ranks]
        progress.rank_host_bytes = [rank.host_bytes for rank in ranks]
        progress.rank_cuda_bytes = [rank.cuda_bytes for rank in ranks]
        steps = zip_longest(*(rank.tallies for rank in ranks), fillvalue=Tally())
        sums = [reduce(Tally.plus, tallies) for tallies in steps]
        self._tallies.extend(sums)
        self._advance()
        return sum(tally.samples for tally in sums)

    def close(self, at: float, seconds: dict[str, float], status: str, error: str) -> None:
        self._waiting = deque(entry for entry in self._waiting if not entry[0])  # Never counted.
        self._progress.status, self._progress.error = status, error
        self.progress(at, seconds)
        self.tell(Session.end, at, error)
        self._session.release()

    def _line_up(self, needs_tally: bool, action: Callable[..., None], *arguments: Any) -> None:
        self._waiting.append((needs_tally, action, arguments))
        self._advance()

    def _advance(self) -> None:
        while self._waiting and not self._has_failed:
            needs_tally, action, arguments = self._waiting.popleft()
            if needs_tally and not self._tallies:
                self._waiting.appendleft((needs_tally, action, arguments))
                return
            try:
                action(*arguments, *([self._tallies.popleft()] if needs_tally else []))
            except Exception as error:
                self._has_failed = True
                self._warnings.once("OneLogger", error, "The rest of this run is not recorded.")
        if self._has_failed:
            self._waiting.clear()
            self._tallies.clear()

    def _add(self, tally: Tally) -> None:
        self._total = self._total.plus(tally)

    def _step(self, end: float, seconds: float, tally: Tally) -> None:
        self._add(tally)
        self._progress.steps += 1
        self._progress.step_seconds.append(round(seconds, 6))
        self._session.step(end - seconds, end, tally.samples, tally.tokens)

    def _write_progress(self, at: float, seconds: dict[str, float]) -> None:
        seconds["compute"] += seconds[FORWARD]
        times = {f"{phase}_seconds": round(seconds[phase], 6) for phase in PHASES}
        vars(self._progress).update(self._total._asdict() | times)
        self._session.progress(at, self._progress)
        self._progress.step_seconds = []
