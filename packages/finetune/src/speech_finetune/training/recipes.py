"""The `plan` command: what the ready configs would need on a GPU, from a dry run."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from speech_finetune.checkpoint import scratch
from speech_finetune.checkpoint.assembly import empty_model
from speech_finetune.checkpoint.store import architecture_of
from speech_finetune.data.check import longest_clip, require_mode
from speech_finetune.errors import FinetuneError
from speech_finetune.model.architecture import Architecture
from speech_finetune.modes import Mode
from speech_finetune.progress import progress_bar
from speech_finetune.training.as_on_gpu import GpuLikeModule
from speech_finetune.training.config import RunConfig
from speech_finetune.training.settings import READY_CONFIGS, read_settings
from speech_oomptimizer import DoesNotFitError, OomptimizerError, parse_bytes, profile
from speech_precision import resolve_trainer_cfg

USUAL_BATCH = 5
_LARGEST_BATCH = 1024
_NO_LIMIT = 1 << 50
_TEXT_IDS_PER_SECOND, _UNITS_PER_SECOND, _MARKS = 3.5, 50, 3


@dataclass(frozen=True)
class Estimate:
    config: str
    recipe: str
    peak_bytes: int
    """For `USUAL_BATCH` clips."""
    batch_size: int
    """The largest that fits, or 0."""


def estimate(model: str, memory: str, mode: Mode, seconds: float) -> list[Estimate]:
    try:
        limit = parse_bytes(memory)
    except OomptimizerError as error:
        raise FinetuneError(f"--memory is '{memory}'. Write it as 16GiB.") from error
    architecture = architecture_of(model)
    require_mode(architecture, mode, model)
    longest = longest_clip(architecture)
    if mode.trains_units:
        longest = min(longest, (architecture.unit_max_seq_len - _MARKS) / _UNITS_PER_SECOND)
    if not 0.1 <= seconds <= longest:
        raise FinetuneError(f"--seconds is {seconds:g}. Make it 0.1 to {longest:g}.")

    estimates = []
    with progress_bar("Dry runs", len(READY_CONFIGS), "recipe") as progress:
        for name, file in reversed(READY_CONFIGS.items()):
            config = read_settings(RunConfig(), file, mode=mode.value)
            config.trainer.setdefault("precision", "bf16-mixed")
            if not (config.lora.rank and model in scratch.ARCHITECTURES):
                estimates.append(_estimate(name, architecture, config, seconds, limit))
            progress.update()
    return estimates


def _estimate(
    name: str, architecture: Architecture, config: RunConfig, seconds: float, limit: int
) -> Estimate:
    precision = config.trainer["precision"]
    rate = _UNITS_PER_SECOND if config.mode.trains_units else _TEXT_IDS_PER_SECOND
    dry_run = partial(
        profile,
        GpuLikeModule(empty_model(replace(architecture, mup_base_dim=None)), config),
        [[seconds, round(seconds * rate) + _MARKS]],
        precision=resolve_trainer_cfg({"precision": precision}).get("plugins", [precision])[0],
        device="cuda",
        dry_run=True,
        progress=False,
    )
    [peak] = dry_run(memory_limit=_NO_LIMIT, max_batch_size=USUAL_BATCH).peak_bytes or [0]
    size = 0
    with suppress(DoesNotFitError):
        [size] = dry_run(memory_limit=limit, max_batch_size=_LARGEST_BATCH).bucket_batch_size
    parts = ["LoRA" if config.lora.rank else "all weights", precision]
    parts += ["activation checkpointing"] * bool(config.model.activation_checkpointing)
    return Estimate(name, ", ".join(parts), peak, size)
