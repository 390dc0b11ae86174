"""Predicting the peak at one batch size from probes at two others."""

import math

from speech_oomptimizer.search.outcome import Outcome


class Lines:
    """Memory at each point of a step is about linear in the batch size, but the peak is not: it
    moves from the optimizer to the activations as the batch grows. So each point gets a line.
    """

    def __init__(self, first: tuple[int, Outcome], second: tuple[int, Outcome]) -> None:
        (self._size, near), (other_size, far) = first, second
        shared = near.loads.keys() & far.loads.keys()
        pairs = [(near.loads[p], far.loads[p]) for p in shared] or [(near.load, far.load)]
        self._lines = [(here, (there - here) / (other_size - self._size)) for here, there in pairs]

    def load(self, size: int) -> float:
        return max(here + slope * (size - self._size) for here, slope in self._lines)

    def size_at(self, load: float) -> float:
        """The batch size at which the first line reaches `load`."""
        steps = ((load - here) / slope for here, slope in self._lines if slope > 0)
        return self._size + min(steps, default=math.inf)
