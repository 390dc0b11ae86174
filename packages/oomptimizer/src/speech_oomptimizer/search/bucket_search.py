"""The largest batch of one bucket: predict, verify, and bisect where predictions fail."""

import math
from collections.abc import Callable

from speech_oomptimizer.search.outcome import Outcome
from speech_oomptimizer.search.prediction import Lines

SMALL_SIZES = (2, 3)
"""A batch of one takes other paths through many kernels."""
_MOST_PREDICTIONS = 4
_SMALLEST_STEP_DOWN = 0.01


class BucketSearch:
    """`ceiling` is the load to aim for. It is below 1 where allocations have failed early, as they
    do in a fragmented GPU, and the next bucket can start from it.
    """

    def __init__(
        self,
        probe: Callable[[int], Outcome],
        *,
        threshold: float,
        start: int,
        most: int,
        ceiling: float = 1.0,
    ) -> None:
        self._probe, self._threshold, self._start, self._most = probe, threshold, start, most
        self.ceiling = ceiling
        self.outcomes: dict[int, Outcome] = {}
        self._fits, self._fails = 0, most + 1
        self._predictions = self._steps_down = 0

    def run(self) -> int:
        """Return a size that a probe has shown to fit, or 0."""
        for size in SMALL_SIZES:
            if size < self._fails:
                self._try(size)
        while self._next_step(self._fits) < self._fails:
            before = self._lines()
            size = self._choose(before)
            outcome = self._try(size)
            is_first = len(self.outcomes) == len(SMALL_SIZES) + 1
            if is_first and outcome.fits and before and self._settles(before, size):
                break
        if self._fits and self._is_cut_short(self._fails):
            self.ceiling = self.outcomes[self._fits].load
        return self._fits

    def _try(self, size: int) -> Outcome:
        outcome = self.outcomes[size] = self._probe(size)
        if outcome.fits:
            self._fits = size
            if outcome.load > self.ceiling * (1 + self._threshold / 2):
                self.ceiling = 1.0
        else:
            self._fails = size
        return outcome

    def _next_step(self, size: int) -> int:
        """The smallest batch that would be enough of a gain to look for."""
        return max(size + 1, math.floor(size * (1 + self._threshold)))

    def _is_cut_short(self, size: int) -> bool:
        return size in self.outcomes and self.outcomes[size].status == "oom"

    def _lines(self) -> Lines | None:
        """Through the largest batch that fits and its nearest measured neighbour."""
        measured = [size for size in self.outcomes if not self._is_cut_short(size)]
        others = [size for size in measured if size != self._fits]
        if self._fits not in measured or not others:
            return None
        other = self._fails if self._fails in others else min(others, key=self._distance)
        return Lines((self._fits, self.outcomes[self._fits]), (other, self.outcomes[other]))

    def _distance(self, size: int) -> int:
        return abs(size - self._fits)

    def _settles(self, before: Lines, size: int) -> bool:
        """If the first prediction came true, the lines are trusted for one step further."""
        load, after = self.outcomes[size].load, self._lines()
        is_as_predicted = abs(before.load(size) - load) <= load * self._threshold / 4
        return is_as_predicted and after is not None and after.load(self._next_step(size)) > 1

    def _choose(self, lines: Lines | None) -> int:
        least = self._next_step(self._fits)
        if lines and self._predictions < _MOST_PREDICTIONS:
            # Aiming a little low costs less than a second probe.
            predicted = lines.size_at(self.ceiling) * (1 - self._threshold / 10)
            size = max(least, math.floor(min(predicted, self._most)))
            if size < self._fails:
                self._predictions += 1
                return size
        if self._fails > self._most:
            return min(self._most, max(self._start, 2 * self._fits, least))
        middle = (self._fits + self._fails) // 2
        if lines and self._is_cut_short(self._fails) and self._fits <= SMALL_SIZES[-1]:
            # The prediction is most likely a near miss, so step down by ever more.
            self._steps_down += 1
            step = 1 + max(self._threshold, _SMALLEST_STEP_DOWN) * 3 ** (self._steps_down - 1)
            return max(least, middle, min(self._fails - 1, math.ceil(self._fails / step)))
        return max(least, middle)
