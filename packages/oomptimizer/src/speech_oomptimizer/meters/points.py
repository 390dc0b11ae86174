"""Names for the points of a step that stay the same from one batch size to another."""

from collections import Counter
from collections.abc import Iterator, Sequence


def point_names(operators: Sequence[str]) -> Iterator[str]:
    """An operator in a loop over the examples comes more often in a larger batch. Its total is in
    the name, so that its points match nothing there, and not the wrong ones.
    """
    totals, seen = Counter(operators), Counter[str]()
    for operator in operators:
        seen[operator] += 1
        yield f"{operator} {seen[operator]}/{totals[operator]}"
