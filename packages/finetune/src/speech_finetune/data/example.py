"""One recording with its target: as a file gives it, and as a model takes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Row:
    manifest: Path
    line: int
    audio: Path
    text: str
    """The target, on one line, with single spaces."""
    language: str
    """The target's language."""
    units: Sequence[int] | None

    @property
    def place(self) -> str:
        return f"{self.manifest}, line {self.line}"


@dataclass(frozen=True, slots=True)
class Example:
    """A row that has passed every check."""

    row: Row
    frames: int
    text_ids: Sequence[int]
    unit_ids: Sequence[int] | None

    @property
    def scored_tokens(self) -> tuple[int, int]:
        """How many text ids and unit ids count in the loss: all but the opening eos and tag."""
        return len(self.text_ids) - 2, len(self.unit_ids) - 2 if self.unit_ids else 0
