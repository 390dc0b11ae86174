"""The one checkpoint from which a run resumes."""

import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from speech_finetune.checkpoint.tensors import read_weight_file
from speech_finetune.errors import FinetuneError
from speech_finetune.files import atomic_path

log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own builds a second copy in memory, and can be made to unpickle anything."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        with atomic_path(Path(path)) as scratch, scratch.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch reports a full disk as a fault of its zip writer.
                raise OSError(str(error.__context__ or error)) from error

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = read_weight_file(Path(path))
        if not isinstance(checkpoint, dict) or "optimizer_states" not in checkpoint:
            raise FinetuneError(f"{path} is not a run's checkpoint. Restore or delete it.")
        return checkpoint


class Checkpoints(Callback):
    """Saves every so often, at the end, and on SIGTERM or Ctrl-C; always between updates."""

    def __init__(self, path: Path | None, minutes: float) -> None:
        self._path = path
        self._seconds = 60 * minutes
        self._signal = 0
        self._is_between_updates = True

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._step = self._saved_step = trainer.global_step
        self._saved_at = time.monotonic()
        self._last_step = trainer.estimated_stepping_batches
        # Lightning would stop inside an update, and exit with 0. It restores the handlers.
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, self._note_signal)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._is_between_updates = trainer.global_step != self._step
        self._step = trainer.global_step
        if self._step == self._last_step:
            self._save(trainer)
        # On resuming, Lightning would pass over an evaluation that was about to start.
        elif not _evaluation_follows(trainer):
            self._save_or_stop(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            self._save_or_stop(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_between_updates:
            self._save(trainer)

    def _note_signal(self, number: int, frame: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number

    def _save_or_stop(self, trainer: Trainer) -> None:
        if not self._is_between_updates:
            return
        stop, is_due = self._signal, int(time.monotonic() - self._saved_at >= self._seconds)
        if trainer.world_size > 1:
            votes = torch.tensor([stop, is_due], device=trainer.strategy.root_device)
            stop, is_due = trainer.strategy.reduce(votes, reduce_op="max").tolist()
        if stop or is_due or trainer.should_stop:
            self._save(trainer)
        if stop:
            advice = " Add --resume to the same command to go on." if self._path else ""
            log.warning("Stopped after step %d.%s", trainer.global_step, advice)
            raise SystemExit(128 + stop)

    def _save(self, trainer: Trainer) -> None:
        if self._path and self._saved_step != trainer.global_step:
            trainer.save_checkpoint(self._path, weights_only=False)
            self._saved_step, self._saved_at = trainer.global_step, time.monotonic()


def _evaluation_follows(trainer: Trainer) -> bool:
    interval = trainer.val_check_batch
    if not (trainer.enable_validation and interval and trainer.check_val_every_n_epoch is None):
        return False
    return trainer.global_step * trainer.accumulate_grad_batches % interval == 0
