"""One recording with its target: as a file gives it, and as a model takes it."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speech_finetune.data.spool import Spool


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


class Lengths(NamedTuple):
    """One entry for each example, which is all that batching needs to know."""

    frames: NDArray[np.int32]
    text: NDArray[np.int32]
    units: NDArray[np.int32]
    """0 without units."""

    def scored_tokens(self, indices: Sequence[int]) -> tuple[int, int]:
        """How many text ids and unit ids count in the loss: all but the opening eos and tag."""
        text, units = (int((ids[list(indices)] - 2).clip(0).sum()) for ids in self[1:])
        return text, units


class Rows(Spool[Row]):
    def __init__(self, manifest: Path) -> None:
        super().__init__()
        self.manifest = manifest

    def _flatten(self, row: Row) -> tuple[Any, ...]:
        return row.line, str(row.audio), row.text, row.language, _as_bytes(row.units)

    def _restore(self, values: tuple[Any, ...]) -> Row:
        line, audio, text, language, units = values
        return Row(self.manifest, line, Path(audio), text, language, array("i", units) or None)


class Examples(Spool[Example]):
    """Their rows come back without units, since the ids have them."""

    def __init__(self, manifest: Path) -> None:
        super().__init__()
        self._manifest = manifest
        self._lengths = array("i")
        self._digest = hashlib.sha256()

    @property
    def lengths(self) -> Lengths:
        return Lengths(*np.array(self._lengths, dtype=np.int32).reshape(-1, 3).T)

    @property
    def digest(self) -> str:
        """Of the lengths and ids, which stay the same when the files move."""
        return self._digest.hexdigest()[:12]

    def append(self, example: Example) -> None:
        super().append(example)
        lengths = array("i", [example.frames, len(example.text_ids), len(example.unit_ids or ())])
        self._lengths += lengths
        self._digest.update(b"".join(map(_as_bytes, (lengths, example.text_ids, example.unit_ids))))

    def _flatten(self, example: Example) -> tuple[Any, ...]:
        row, ids = example.row, map(_as_bytes, (example.text_ids, example.unit_ids))
        return row.line, str(row.audio), row.text, row.language, example.frames, *ids

    def _restore(self, values: tuple[Any, ...]) -> Example:
        line, audio, text, language, frames, text_ids, unit_ids = values
        row = Row(self._manifest, line, Path(audio), text, language, None)
        return Example(row, frames, array("i", text_ids), array("i", unit_ids) or None)


def _as_bytes(ids: Sequence[int] | None) -> bytes:
    return array("i", ids or ()).tobytes()
