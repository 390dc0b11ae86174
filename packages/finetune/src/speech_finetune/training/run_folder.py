"""The `--out` folder. docs/formats.md describes it."""

import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from speech_finetune.checkpoint import adapter, folder
from speech_finetune.data.filling import Budget
from speech_finetune.errors import FinetuneError, abridged
from speech_finetune.files import (
    read_json,
    remove,
    require_known_format,
    require_writable,
    write_json,
)

FORMAT_VERSION = 1
BATCHES_IN_UPDATE = "trainer.accumulate_grad_batches times the processes"
_BUDGET = "batch_budget"


class RunFolder:
    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise FinetuneError("--resume and --overwrite contradict each other. Give one.")
        self.path = path
        self._resume, self._overwrite = resume, overwrite
        self.model = path / folder.FOLDER_IN_RUN
        self.adapter = path / adapter.FOLDER_IN_RUN
        self.checkpoint = path / "checkpoint.ckpt"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.curves = path / "curves.png"
        self.tensorboard = path / "tensorboard"
        self.telemetry = path / "telemetry"
        self.skipped = path / "skipped.jsonl"
        self.profile = path / "profile.json"
        self._record = path / "run.json"

    def check(self) -> None:
        """Refuse a folder that cannot be written, or where something would be lost."""
        require_writable(self._record)
        present = [entry.name for entry in self._entries() if os.path.lexists(entry)]
        if not present:
            return
        if not self._record.is_file() or "fixed" not in read_json(self._record):
            raise FinetuneError(
                f"{self.path} has {abridged(present)}, which no run of ours wrote and this one "
                "would replace. Choose another --out."
            )
        # A run that failed before its first evaluation has nothing to lose.
        if self._has_progress and not (self._resume or self._overwrite):
            raise FinetuneError(
                f"{self.path} holds a run already. Choose another --out, or add --resume to "
                "continue it or --overwrite to replace it."
            )

    def require_spared(self, paths: list[Path]) -> None:
        """A run that removed the model it starts from would lose it by failing early."""
        for own in self.model, self.adapter:
            if self._overwrite and any(
                path.resolve().is_relative_to(own.resolve()) for path in paths
            ):
                raise FinetuneError(
                    f"--overwrite would remove {own}, which this run starts from. "
                    "Choose another --out."
                )

    @property
    def _has_progress(self) -> bool:
        return any(entry.exists() for entry in (self.model, self.adapter, self.checkpoint))

    @property
    def is_continued(self) -> bool:
        return self._resume and self._has_progress

    def accumulation_for(self, processes: int, asked: int) -> int:
        """If only the number of processes has changed, make up for it where that is possible."""
        record = read_json(self._record)
        batches = record.get("fixed", {}).get(BATCHES_IN_UPDATE, 0)
        is_as_before = batches == asked * record.get("processes", processes)
        return batches // processes if is_as_before and batches % processes == 0 else asked

    def require_same_run(self, fixed: dict[str, Any]) -> None:
        """`fixed` is whatever must not change while a run goes on."""
        record = read_json(self._record)
        require_known_format(self._record, record, FORMAT_VERSION)
        # Only the stored keys count, so that a later release can add settings.
        changes = [
            f"{key} was {stored}, and is now {fixed.get(key)}"
            for key, stored in record["fixed"].items()
            if fixed.get(key) != stored
        ]
        if changes:
            raise FinetuneError(
                f"{self.path} cannot be resumed with other data or settings:\n  "
                + abridged(changes, separator="\n  ")
                + f"\nRestore them, or start anew from --model {self.path} with another --out."
            )

    def stored_budget(self) -> Budget | None:
        """Return what the run's batches are filled to, or None if they are sorted by length."""
        sizes = read_json(self._record).get(_BUDGET)
        if sizes is None:
            return None
        names = {field.name for field in fields(Budget)}
        is_whole = isinstance(sizes, dict) and sizes.keys() == names
        if not is_whole or not all(type(size) is int and size >= 0 for size in sizes.values()):
            raise FinetuneError(
                f"{self._record}: {_BUDGET} is damaged. Restore the file, or start anew from "
                f"--model {self.path} with another --out."
            )
        return Budget(**sizes)

    def start_afresh(self, fixed: dict[str, Any], processes: int, budget: Budget | None) -> None:
        """Remove an earlier run's files, and no others."""
        self.check()  # Another run may have come since the first check.
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for entry in self._entries():
                remove(entry)
                remove(entry.with_name(f".{entry.name}.partial"))
        except OSError as error:
            raise FinetuneError(
                f"{self.path}: cannot be written ({error.strerror}). Choose another --out."
            ) from error
        record = {"format_version": FORMAT_VERSION, "processes": processes, "fixed": fixed}
        write_json(self._record, record | ({_BUDGET: asdict(budget)} if budget else {}))

    def _entries(self) -> list[Path]:
        """The record comes last, since it is what marks the others as ours."""
        return [
            self.checkpoint,
            self.model,
            self.adapter,
            self.config,
            self.metrics,
            self.curves,
            self.tensorboard,
            self.telemetry,
            self.skipped,
            self.profile,
            self._record,
        ]
