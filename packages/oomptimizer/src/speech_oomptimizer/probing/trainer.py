"""A real Lightning `Trainer`, set up as for the run, whose training loop is ours."""

import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only

from speech_oomptimizer.errors import OomptimizerError, described
from speech_oomptimizer.probing.settings import Settings
from speech_oomptimizer.probing.sharding import shard_unless_it_does

Result = TypeVar("Result")
_STEPS = 10_000
"""For schedules that ask how long the run is."""


class _FinishedError(Exception):
    """Leaves `fit` without the hooks that end a run, which might save something."""


def build_trainer(settings: Settings, precision: str | Precision) -> Trainer:
    device = settings.device
    arguments: dict[str, Any] = {
        "devices": [device.index] if device.type == "cuda" else 1,
        # Or Lightning would take a surrounding SLURM job or torchrun for its own.
        "plugins": [LightningEnvironment()],
    }
    if settings.strategy:
        sharded = ModelParallelStrategy(settings.world_size, tensor_parallel_size=1)
        arguments = {
            "devices": settings.ranks_on_node,
            "num_nodes": settings.world_size // settings.ranks_on_node,
            "plugins": [TorchElasticEnvironment()],
            "strategy": sharded if settings.strategy == "fsdp2" else settings.strategy,
        }
    if isinstance(precision, Precision):
        arguments["plugins"].append(precision)
    else:
        arguments["precision"] = precision
    try:
        return Trainer(
            accelerator=device.type,
            gradient_clip_val=settings.gradient_clip_val or None,
            max_epochs=1,
            max_steps=_STEPS,
            limit_val_batches=0,
            logger=DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            **arguments,
        )
    except (MisconfigurationException, ValueError) as error:
        raise OomptimizerError(
            f"Lightning refuses the precision {precision!r} ({described(error)}). Choose another."
        ) from error


def while_fitting(
    trainer: Trainer, model: LightningModule, settings: Settings, work: Callable[[], Result]
) -> Result:
    """Call `work` in place of the first epoch, when the strategy and the optimizers are ready."""
    results: list[Result] = []
    errors: list[BaseException] = []
    on_sigterm = signal.getsignal(signal.SIGTERM)

    def first_epoch(*args: Any) -> None:
        # Lightning's handler would leave the signal for its own loop to notice.
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
        try:
            results.append(work())
        except BaseException as error:  # Lightning would turn Ctrl-C into an exit.
            errors.append(error)
        # Or Lightning copies all of it to the CPU.
        model.zero_grad()
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        raise _FinishedError

    trainer.fit_loop.epoch_loop.run = first_epoch  # type: ignore[method-assign, assignment]
    model.configure_callbacks = list  # type: ignore[method-assign]
    if settings.strategy == "fsdp2":
        shard_unless_it_does(model)
    with suppress(_FinishedError):
        trainer.fit(model.train(), range(_STEPS))
    if errors:
        raise errors.pop()
    return results[0]


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Its notes and advice are about our trainer, which the user never sees."""
    names = ("pytorch", "fabric", "pytorch.utilities.rank_zero", "fabric.utilities.rank_zero")
    levels = {name: logging.getLogger(f"lightning.{name}").level for name in names}
    rank = vars(rank_zero_only)["rank"]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            for name in names:
                logging.getLogger(f"lightning.{name}").setLevel(logging.WARNING)
            yield
    finally:
        vars(rank_zero_only)["rank"] = rank
        for name, level in levels.items():
            logging.getLogger(f"lightning.{name}").setLevel(level)
