"""What we tell the user."""

from collections.abc import Iterable

_MOST_NAMED = 8


class MupError(ValueError):
    """A model, a file or an argument that cannot be used. The message gives the remedy."""


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
