"""What we tell the user."""

import difflib
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

FORMAT_VERSION = 1
"""Of what this package adds to checkpoints."""


class PrecisionError(ValueError):
    """A setting, a model or a saved state that cannot be used. The message gives the remedy."""


def suggestion(name: object, known: Iterable[str]) -> str:
    spellings = {word.lower(): word for word in known}
    matches = difflib.get_close_matches(str(name).lower(), spellings, n=1)
    return f" Did you mean '{spellings[matches[0]]}'?" if matches else ""


def require_known_format(state: Mapping[str, Any], owner: str) -> None:
    """State that torch's own classes saved has no version, and is welcome."""
    version = state.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise PrecisionError(
            f"The saved {owner} has format_version {version!r}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade speech-precision."
        )


@rank_zero_only
def announce(message: str) -> None:
    # A warning is the lowest level that shows when logging is not set up.
    logging.getLogger("speech_precision").warning(message)
