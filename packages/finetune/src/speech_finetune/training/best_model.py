"""Keeping the best model on disk."""

import math
from pathlib import Path

from lightning.pytorch import Trainer

from speech_finetune.checkpoint.folder import read_notes, save_folder, save_weights
from speech_finetune.checkpoint.source import ModelSource
from speech_finetune.model.unity import UnitY
from speech_precision import float32_state_dict
from speech_telemetry import OneLoggerCallback


class BestModel:
    """Its step and loss are stored inside the weights file, so a crash cannot part them."""

    def __init__(
        self,
        folder: Path,
        model: UnitY,
        source: ModelSource,
        trainer: Trainer,
        telemetry: OneLoggerCallback,
    ) -> None:
        self._folder, self._model, self._source = folder, model, source
        self._trainer, self._telemetry = trainer, telemetry
        notes = read_notes(folder) if trainer.is_global_zero and folder.exists() else {}
        self.step = int(notes.get("step", 0))
        self.loss = float(notes["eval_loss"]) if "eval_loss" in notes else None

    def offer(self, step: int, loss: float) -> None:
        # NaN is below nothing, so it never wins.
        if loss < (math.inf if self.loss is None else self.loss):
            self.save(step, loss)

    def save(self, step: int, loss: float | None) -> None:
        notes = {"step": str(step)} | ({} if loss is None else {"eval_loss": repr(loss)})
        if self._trainer.is_global_zero:
            with self._telemetry.timed("checkpoints"):
                self._write(notes)
        self.step, self.loss = step, loss

    def _write(self, notes: dict[str, str]) -> None:
        state = float32_state_dict(self._model, self._trainer.optimizers)
        if self._folder.exists():
            save_weights(self._folder, self._model.architecture, state, notes)
        else:
            save_folder(self._folder, self._model, self._source, notes, state)
