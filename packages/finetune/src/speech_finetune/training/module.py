"""The loss and the optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.types import LRSchedulerTypeUnion, OptimizerLRScheduler
from torch import Tensor, nn

from speech_finetune.data.batch import Batch
from speech_finetune.errors import FinetuneError, abridged
from speech_finetune.evaluation.losses import LossTotals, loss_sums
from speech_finetune.model.unity import UnitY
from speech_finetune.modes import Mode
from speech_finetune.training.config import OptimConfig
from speech_finetune.training.freezing import trained_path
from speech_finetune.training.mup import trained_groups
from speech_finetune.training.schedule import build_schedule
from speech_precision import MegatronO2Precision, make_optimizer


class FinetuneModule(LightningModule):
    """Holds only the parts that the mode runs, so the others take no room on the device."""

    def __init__(
        self, model: UnitY, mode: Mode, optim: OptimConfig, freeze: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.model, self._frozen = trained_path(model, mode, freeze)
        self.mode = mode
        self.optim = optim
        self.evaluation = LossTotals()
        """This rank's part of the latest evaluation."""
        self.loss_since_logged = torch.zeros(())
        """This rank's part of the losses of the updates since it was last zeroed."""
        self.learning_rate = 0.0
        self.grad_norm = torch.zeros(())
        """Of the latest update, before clipping."""
        self._lines_in_update: list[int] = []
        self.train()

    def train(self, mode: bool = True) -> "FinetuneModule":
        super().train(mode)
        # Frozen means unchanged: no dropout, and no new BatchNorm statistics.
        for part in self._frozen:
            part.eval()
        return self

    def training_step(self, batch: Batch) -> Tensor:
        draw = batch.draw
        if draw.is_filler:
            self.eval()
            nothing = 0.0 * self._loss_sums(batch).sum()
            self.train()
            return nothing
        # Seeding each batch lets a resumed run draw the same dropout.
        torch.manual_seed(draw.seed)
        text, units = self._loss_sums(batch)
        text_tokens, unit_tokens = draw.update_tokens
        loss: Tensor = text / text_tokens + units / max(1, unit_tokens)
        self._lines_in_update += batch.lines
        self._require_finite(loss, "loss")
        self.loss_since_logged = self.loss_since_logged + loss.detach()
        # Lightning averages over an update's batches and ranks, but these shares must add up.
        return loss * (self.trainer.accumulate_grad_batches * self.trainer.world_size)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, closure: Any = None
    ) -> None:  # type: ignore[override]
        super().optimizer_step(epoch, batch_idx, optimizer, closure)
        optimizer.zero_grad()

    def on_validation_start(self) -> None:
        self.evaluation = LossTotals()

    def validation_step(self, batch: Batch) -> None:
        self.evaluation.add(batch, self._loss_sums(batch))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        is_o2 = isinstance(self.trainer.precision_plugin, MegatronO2Precision)
        optimizer = make_optimizer(
            trained_groups(self.model, self.optim),
            backend="torch" if is_o2 else "auto",
            lr=self.optim.lr,
            betas=(self.optim.betas[0], self.optim.betas[1]),
            eps=self.optim.eps,
            weight_decay=self.optim.weight_decay,
            fused=True,
        )
        schedule = build_schedule(
            optimizer, self.optim, lambda: self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning's own clipping refuses a fused optimizer under autocast, and hides the norm."""
        parameters = [parameter for parameter in self.parameters() if parameter.grad is not None]
        self.grad_norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        self.learning_rate = optimizer.param_groups[0]["lr"]
        if not self._has_scaler:  # A scaler expects overflows, and skips those updates.
            self._require_finite(self.grad_norm, "gradient")
        self._lines_in_update = []
        if gradient_clip_val and gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grads_with_norm_(parameters, gradient_clip_val, self.grad_norm)

    def lr_scheduler_step(self, scheduler: LRSchedulerTypeUnion, metric: Any | None) -> None:
        if self.grad_norm.isfinite():  # Otherwise the scaler has skipped this update.
            super().lr_scheduler_step(scheduler, metric)

    @property
    def _has_scaler(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def _loss_sums(self, batch: Batch) -> Tensor:
        smoothing = self.optim.label_smoothing
        return loss_sums(self.model, batch, smoothing, with_text=self.mode.trains_text)

    def _require_finite(self, value: Tensor, what: str) -> None:
        if not value.isfinite():
            raise FinetuneError(
                f"The {what} is {value.item()} at step {self.global_step + 1}, on line "
                f"{abridged(sorted(self._lines_in_update))} of the training manifest. The best "
                "model so far is kept. Lower optim.lr, or set trainer.precision=32-true."
            )
