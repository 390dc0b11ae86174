"""Rows of one file whose source is also in another, which would flatter a score."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from speech_finetune.data.audio import Span
from speech_finetune.data.example import Remark, Row, Rows

_SHARED_SECONDS = 0.05
"""Neighbouring clips may share this much, by rounding."""


def overlap(rows: Rows, others: Rows) -> Iterator[Remark]:
    """A copy of a recording under another name counts, but not one that was encoded anew."""
    sizes = _sizes(rows) & _sizes(others)
    digest = lru_cache(maxsize=1024)(_digest)

    def source_of(row: Row) -> object:
        if row.audio is None:
            return row.source_text.casefold() or None
        if _size(row.audio) in sizes:  # Only those need be read.
            return digest(row.audio), row.span.byte_range
        return None

    places = defaultdict(list)
    for other in others:
        if source := source_of(other):
            places[source].append((other.line, other.span))
    for row in rows:
        for line, span in places.get(source_of(row), ()):
            if _meet(row.span, span):
                what = "recording" if row.audio else "source text"
                explanation = (
                    f"the same {what} is in {others.manifest}, line {line}. Remove it from one."
                )
                yield Remark(row.manifest, row.line, "overlap", explanation)
                break


def _size(path: Path) -> int:
    return path.stat().st_size


def _sizes(rows: Rows) -> set[int]:
    return {_size(row.audio) for row in rows if row.audio}


def _digest(path: Path) -> bytes | Path:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            for piece in iter(partial(file.read, 1 << 20), b""):
                digest.update(piece)
    except OSError:  # That has a remark of its own.
        return path.resolve()
    return digest.digest()


def _meet(first: Span, second: Span) -> bool:
    if first.channels and second.channels and set(first.channels).isdisjoint(second.channels):
        return False
    end = min(span.start + (span.seconds or math.inf) for span in (first, second))
    return end - max(first.start, second.start) > _SHARED_SECONDS
