"""From settings to a Lightning `Trainer`."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy

from speech_finetune.errors import FinetuneError, first_line
from speech_finetune.modes import Mode
from speech_finetune.training.checkpoints import AtomicCheckpointIO
from speech_finetune.training.config import RunConfig

_EVALUATION_ARGUMENTS = ("val_check_interval", "check_val_every_n_epoch", "fast_dev_run")
_FEWEST_EVAL_STEPS, _MOST_EVAL_STEPS = 50, 1000


def with_defaults(given: dict[str, Any], epochs: int) -> dict[str, Any]:
    """Return the `trainer.*` settings with ours filled in, the device and precision among them."""
    accelerator = given.get("accelerator", "auto")
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    # torchrun says how many processes it has started.
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(os.environ["WORLD_SIZE"]) // devices if "LOCAL_WORLD_SIZE" in os.environ else 1
    is_limited = given.get("max_steps", -1) != -1 or given.get("max_time") is not None
    defaults = {
        "accelerator": accelerator,
        "devices": devices,
        "num_nodes": nodes,
        "precision": _sound_precision(accelerator),
        "max_epochs": -1 if is_limited else epochs,
        "accumulate_grad_batches": 1,
        "gradient_clip_val": 1.0,
        "log_every_n_steps": 10,
    }
    # Lightning would read null as 1,000 epochs, or as float32 on any device.
    automatic = [name for name in ("max_epochs", "precision") if given.get(name) is None]
    return defaults | given | {name: defaults[name] for name in ("accelerator", *automatic)}


def _sound_precision(accelerator: str) -> str:
    if accelerator not in ("cuda", "gpu") or not torch.cuda.is_available():
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def is_on(config: RunConfig, feature: str) -> bool:
    """For `logger`, `enable_checkpointing` and `enable_progress_bar`, which are our own."""
    return config.trainer.get(feature) is not False


def build_trainer(config: RunConfig, out: Path, tensorboard: Path) -> Trainer:
    """This writes nothing yet."""
    if config.eval_steps and any(config.trainer.get(name) for name in _EVALUATION_ARGUMENTS[:2]):
        raise FinetuneError(
            "eval_steps is set together with trainer.val_check_interval or "
            "trainer.check_val_every_n_epoch. Keep one of them."
        )
    arguments = {"num_sanity_val_steps": 0, "enable_model_summary": False, "default_root_dir": out}
    if type(config.trainer.get("val_check_interval")) is int:
        arguments["check_val_every_n_epoch"] = None  # Count batches across epochs.
    logger = TensorBoardLogger(tensorboard, name="", version="", default_hp_metric=False)
    arguments |= config.trainer | {
        "logger": is_on(config, "logger") and logger,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "use_distributed_sampler": False,
    }
    try:
        trainer = Trainer(**arguments | {"plugins": [AtomicCheckpointIO()]})  # type: ignore[arg-type]
        if isinstance(trainer.strategy, DDPStrategy) and config.mode is Mode.SPEECH_TO_SPEECH:
            # A batch without units leaves the text-to-unit model unused.
            arguments["strategy"] = "ddp_find_unused_parameters_true"
            trainer = Trainer(**arguments | {"plugins": [AtomicCheckpointIO()]})  # type: ignore[arg-type]
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise refusal(error) from error
    return trainer


def refusal(error: Exception) -> FinetuneError:
    return FinetuneError(
        f"Lightning refuses the trainer.* settings: {first_line(error)}. Correct them."
    )


def schedule_evaluation(trainer: Trainer, config: RunConfig, updates_per_epoch: int) -> None:
    """Set `config.eval_steps`, and have the trainer follow it, unless `trainer.*` says when."""
    if any(config.trainer.get(name) for name in _EVALUATION_ARGUMENTS):
        return
    if config.eval_steps is None:
        config.eval_steps = min(max(updates_per_epoch, _FEWEST_EVAL_STEPS), _MOST_EVAL_STEPS)
    trainer.check_val_every_n_epoch = None
    trainer.val_check_interval = config.eval_steps * trainer.accumulate_grad_batches
