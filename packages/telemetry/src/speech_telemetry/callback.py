"""The Lightning callback."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from nv_one_logger.exporter.exporter import Exporter
from torch.utils.hooks import RemovableHandle

from speech_telemetry.counts import BatchCounts
from speech_telemetry.errors import TelemetryError, Warnings
from speech_telemetry.record import FORMAT_VERSION, PHASES
from speech_telemetry.recording import counting, probes
from speech_telemetry.recording.description import Given, describe
from speech_telemetry.recording.destinations import Destinations
from speech_telemetry.recording.reporter import Reporter
from speech_telemetry.recording.run import Run
from speech_telemetry.recording.session import Session
from speech_telemetry.recording.timeline import FORWARD


class OneLoggerCallback(Callback):
    """Reports each `fit`, `validate` and `test` to OneLogger, and so to `output_dir/events.jsonl`.

    Start-up is timed from when this is made, so make it early. docs/telemetry.md describes the
    arguments. Bad ones are refused here; later faults are warnings, and never stop training.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        *,
        count_batch: Callable[[Any], BatchCounts] | None = None,
        sample_rate: int | None = None,
        run_name: str | None = None,
        global_batch_size: int | None = None,
        seq_length: int | None = None,
        saves_checkpoints: bool | None = None,
        exporters: Iterable[Exporter] = (),
        otlp_endpoint: str | None = None,
    ) -> None:
        if count_batch is not None and not callable(count_batch):
            raise TelemetryError("count_batch must be a function from a batch to its BatchCounts.")
        self._count_batch = count_batch
        self._given = Given(
            run_name=run_name,
            global_batch_size=global_batch_size,
            seq_length=seq_length,
            sample_rate=sample_rate,
            saves_checkpoints=saves_checkpoints,
        )
        self._destinations = Destinations(output_dir, exporters, otlp_endpoint)
        self._warnings = Warnings()
        self._made_at: float | None = time.time()
        self._step = self._samples = 0
        self._run: Run | None = None
        self._probes: ExitStack | None = None
        self._forward_hook: RemovableHandle | None = None

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Count a block of your own as `checkpoints`, `validation`, `data` or another phase."""
        if phase not in PHASES:
            raise TelemetryError(f"There is no phase {phase!r}. Use one of {', '.join(PHASES)}.")
        with ExitStack() as stack:
            if self._run is not None:
                self._run.enter(phase)
                stack.callback(self._run.leave)
            yield

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run is not None or stage == "predict":
            return
        # By the wall clock, since this may be another process than the one that made us.
        waited = 0.0 if self._made_at is None else max(0.0, time.time() - self._made_at)
        start, self._made_at = time.perf_counter() - waited, None
        description = describe(trainer, self._given)
        reporter = None
        if trainer.is_global_zero:
            exporters = self._destinations.open(trainer.default_root_dir, self._warnings)
            name = getattr(stage, "value", stage)
            reporter = Reporter(Session(description, exporters), name, self._warnings)
            reporter.tell(Session.open, start)
        count = self._count_batch or partial(
            counting.count_batch, sample_rate=description.sample_rate
        )
        self._run = Run(
            trainer, reporter, count, self._warnings, start=start, interval=description.interval
        )
        self._probes = probes.attach(trainer, self._run)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close(exception)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.start_training(self._samples if self._step == trainer.global_step else 0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._run is None:
            return
        timeline = self._run.timeline
        if trainer.strategy.model is pl_module:
            timeline.switch(FORWARD)
            return
        # DDP first waits for the other ranks' buffers, which is not this rank's own work.
        timeline.switch("compute")

        def start_forward(*_: Any) -> None:
            self._remove_forward_hook()
            timeline.switch(FORWARD)

        self._remove_forward_hook()
        self._forward_hook = pl_module.register_forward_pre_hook(start_forward)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if self._run is not None and self._run.timeline.phase == FORWARD:
            self._run.timeline.switch("compute")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._remove_forward_hook()
        if self._run is not None:
            self._run.end_batch(batch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and self._run.is_training:
            self._run.end_training()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.enter("validation", Session.start_validation)

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.start_validation_batch()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.end_validation_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.leave(Session.end_validation)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.enter("test", Session.start_test)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.leave(Session.end_test)

    def state_dict(self) -> dict[str, Any]:
        self._keep_position()
        return {"format_version": FORMAT_VERSION, "step": self._step, "samples": self._samples}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("format_version") == FORMAT_VERSION:
            self._step, self._samples = state_dict["step"], state_dict["samples"]
        else:
            outcome = "Samples are counted from 0; upgrade speech-telemetry."
            self._warnings.once("reading the checkpoint", "a later release wrote it", outcome)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a module's saved hyperparameters, takes no part in the present run."""
        return vars(self) | dict.fromkeys(("_run", "_probes", "_forward_hook"))

    def _keep_position(self) -> None:
        if self._run is not None and self._run.step:
            self._step, self._samples = self._run.step, self._run.samples

    def _remove_forward_hook(self) -> None:
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _close(self, error: BaseException | None) -> None:
        self._remove_forward_hook()
        if self._probes is not None:
            self._probes.close()
        if self._run is not None:
            self._run.close(error)
            self._keep_position()
        self._run = self._probes = None
