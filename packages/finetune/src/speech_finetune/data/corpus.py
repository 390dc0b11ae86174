"""The rows that a model can use, and an account of the rest."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from speech_finetune.data.example import Examples
from speech_finetune.data.features import FRAMES_PER_SECOND
from speech_finetune.errors import abridged

log = logging.getLogger(__name__)


class Remark(NamedTuple):
    line: int
    kind: str
    explanation: str


class Corpus:
    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest
        self.examples = Examples(manifest)
        self.skipped: list[Remark] = []
        """Rows that are left out."""
        self.flawed: list[Remark] = []
        """Rows that are used, though not in full."""

    def report(self) -> None:
        minutes = self.examples.lengths.frames.sum() / FRAMES_PER_SECOND / 60
        log.info("%s: %d clips, %.1f minutes.", self.manifest, len(self.examples), minutes)
        for verdict, remarks in ("skipped", self.skipped), ("used in part", self.flawed):
            if remarks:
                log.warning("%s: %d %s.%s", self.manifest, len(remarks), verdict, by_kind(remarks))

    def remarks(self) -> Iterator[dict[str, object]]:
        """Every remark, since `report` shows only the first few of each kind."""
        return (
            {
                "manifest": str(self.manifest),
                "line": remark.line,
                "skipped": skipped,
                "kind": remark.kind,
                "message": remark.explanation,
            }
            for skipped, remarks in ((True, self.skipped), (False, self.flawed))
            for remark in remarks
        )


def by_kind(remarks: list[Remark]) -> str:
    lines = defaultdict(list)
    for remark in remarks:
        lines[remark.kind].append(f"line {remark.line}: {remark.explanation}")
    return "".join(
        f"\n  {kind} ({len(listed)}):\n    " + abridged(listed, 5, "\n    ")
        for kind, listed in lines.items()
    )
