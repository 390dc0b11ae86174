"""What one probe has shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from speech_oomptimizer.buckets import Bucket


@dataclass(frozen=True)
class Outcome:
    status: Literal["ok", "over_budget", "oom"]
    """`over_budget` ran to its end, and `oom` was cut short by a failed allocation."""
    budget_bytes: int
    peak_bytes: int | None = None
    reserved_bytes: int | None = None
    loads: dict[str, float] = field(default_factory=dict)
    """The memory in use at each point of the step, as a share of the budget. A point has the same
    name at every batch size."""
    rank: int = 0

    @property
    def fits(self) -> bool:
        return self.status == "ok"

    @property
    def load(self) -> float:
        return max(self.loads.values(), default=0.0)


Probe = Callable[[Bucket, int], Outcome]


def worst_of(outcomes: Sequence[Outcome]) -> Outcome:
    """The rank with the least room, with every rank's highest load at each point."""
    loads: dict[str, float] = {}
    for outcome in outcomes:
        for point, load in outcome.loads.items():
            loads[point] = max(load, loads.get(point, 0.0))
    tightest = max(outcomes, key=lambda outcome: (not outcome.fits, outcome.load))
    return replace(tightest, loads=loads)
