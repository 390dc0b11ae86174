"""What every format's reader gives, and the checks on single values that they share."""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from speech_finetune.data.audio import WHOLE, Span
from speech_finetune.vocab.units import UNIT_SET

LONGEST_ROW = 1_000_000
"""In characters. One with the most units that a model takes has 25,000."""
MOST_BAD_ROWS = 10_000
"""After so many, the rest of a file is not read."""
NOT_READ_FURTHER = "the rest of the file is not read. Correct the rows above first."
ROW_TOO_LONG = f"the row has over {LONGEST_ROW:,} characters. Remove what is not needed."

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0+)?")
_CLOCK = re.compile(r"(?:([0-9]{1,4}):)?([0-9]{1,4}):([0-5][0-9](?:\.[0-9]+)?)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Record = dict[str, Any]


class RowError(Exception):
    """The message follows "file, line N: "."""

    def __init__(self, explanation: str, kind: str = "malformed") -> None:
        super().__init__(explanation)
        self.kind = kind


class Speech(NamedTuple):
    """What a row has for speech output. It is checked only where it is used."""

    units: object = None
    durations: object = None
    unit_set: object = None
    audio: object = None
    span: Span = WHOLE


class Entry(NamedTuple):
    """A row as it is written. What it does not give is empty."""

    audio: str
    text: str
    language: str
    source_text: str = ""
    source_language: str = ""
    span: Span = WHOLE
    speech: Speech = Speech()
    is_transcript: bool = False
    """Whether the text is sure to be in the spoken language."""
    extras: Record | None = None
    """What a copy of the row in Meta's layout should keep."""
    counts_samples: bool = False
    """Whether `span` is in samples of the recording, in place of seconds."""


def path_of(value: object, name: str) -> str:
    if not isinstance(value, str | None):
        raise RowError(f"{name} is {value!r:.40}, not text. Put it in quotes.")
    return value or ""


def text_of(value: object, name: str) -> str:
    """On one line, with single spaces."""
    text = path_of(value, name)
    if _SURROGATE.search(text):
        raise RowError(f"{name} has half of a character (a lone surrogate). Retype it.")
    return " ".join(text.split())


def seconds_of(value: object, name: str, least: float = 0.0) -> float | None:
    if value is None or value == "":
        return None
    # Where tables are saved with semicolons, the comma is the decimal mark.
    text = str(value).strip().replace(",", ".")
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3])
    with suppress(ValueError):
        if least <= (seconds := float(text)) < math.inf:
            return seconds
    raise RowError(f"{name} is {value!r:.40}. Give a plain number, or a time as 00:00:01.500.")


def unit_set_of(value: object) -> str:
    if value and not UNIT_SET.fullmatch(str(value).strip()):
        raise RowError(
            f"unit_set is {value!r:.50}. Restore what `prepare` wrote, as in 100-3fa2c1d4."
        )
    return str(value or "").strip()


def numbers_of(value: object, name: str) -> Sequence[int] | None:
    if value is None or value == []:
        return None
    if isinstance(value, list):
        # A corpus has millions of units, so plain numbers are spared the slower reading below.
        if set(map(type, value)) == {int}:
            with suppress(OverflowError):
                return array("i", value)
        # A table library may have written 12 as 12.0 or "12".
        if all(_WHOLE_NUMBER.fullmatch(str(unit)) for unit in value):
            return array("i", (int(float(unit)) for unit in value))
    raise RowError(f"the {name} are not a list of whole numbers. Write it as [12, 7, ...].")
