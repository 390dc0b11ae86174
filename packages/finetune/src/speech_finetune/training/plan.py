"""Everything that can be read and checked before any weights load."""

import logging
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from speech_finetune.checkpoint import scratch
from speech_finetune.checkpoint.assembly import empty_model
from speech_finetune.checkpoint.source import ModelSource
from speech_finetune.checkpoint.store import open_model
from speech_finetune.data.check import check_rows
from speech_finetune.data.corpus import Corpus
from speech_finetune.data.example import Rows
from speech_finetune.data.manifest import read_manifest
from speech_finetune.errors import FinetuneError
from speech_finetune.model.architecture import Architecture
from speech_finetune.modes import Mode
from speech_finetune.training.config import RunConfig, is_on
from speech_finetune.training.freezing import trained_path
from speech_finetune.training.mup import with_widths
from speech_finetune.training.run_folder import BATCHES_IN_UPDATE
from speech_oomptimizer import parse_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    source: ModelSource
    training: Corpus
    evaluation: Corpus
    model_bytes: int
    checkpoint_bytes: int

    def fixed(self, world_size: int) -> dict[str, Any]:
        """What a resumed run must share with its start. Files may move, so content counts."""
        config = self.config
        settings = {
            f"{section}.{name}": value
            for section in ("model", "lora", "optim", "spec_augment")
            for name, value in asdict(getattr(config, section)).items()
        }
        del settings["model.compile"]
        architecture = self.source.architecture
        # The stored profile holds only for these.
        profiled = {
            "data.memory_limit": config.data.memory_limit and parse_bytes(config.data.memory_limit),
            "trainer.precision": config.trainer["precision"],
            "model.activation_checkpointing": settings.pop("model.activation_checkpointing"),
        }
        return {
            "mode": config.mode.value,
            "seed": config.seed,
            **settings,
            "data.batch_size": config.data.batch_size,
            "data.max_batch_frames": config.data.max_batch_frames,
            **({} if config.data.fixed_batch_size else profiled),
            BATCHES_IN_UPDATE: config.trainer["accumulate_grad_batches"] * world_size,
            "the model": f"{architecture.version} with {self.model_bytes} bytes",
            "the first text position": architecture.text_first_position,
            "the training data": _digest(self.training),
            "the evaluation data": _digest(self.evaluation),
        }

    def warn_of_little_room(self, out: Path) -> None:
        # A file is replaced only when its successor is whole, so one exists twice for a while.
        with_checkpoint = is_on(self.config, "enable_checkpointing")
        sizes = [self.model_bytes, self.checkpoint_bytes if with_checkpoint else 0]
        needed, free = sum(sizes) + max(sizes), shutil.disk_usage(out).free
        if free < needed:
            log.warning(
                "%s has %.1f GB free, and this run will need about %.1f GB. Make room, or set "
                "trainer.enable_checkpointing=false to need %.1f GB.",
                *(out, free / 1e9, needed / 1e9, 2 * self.model_bytes / 1e9),
            )


def make_plan(
    config: RunConfig, model: str, weights: Path | None, training: Path, evaluation: Path
) -> Plan:
    mode = config.mode
    if config.lora.rank and model in scratch.ARCHITECTURES:
        raise FinetuneError(
            f"lora.rank is set, but {model} has no trained weights to adapt. Leave it out."
        )
    training_rows = read_manifest(training, with_units=mode.trains_units)
    evaluation_rows = read_manifest(evaluation, with_units=mode.trains_units)
    source = with_widths(_open(model, weights, training_rows), config.model)
    require_mode(source.architecture, mode, model)
    if config.model.dropout is not None:
        source = replace(
            source, architecture=source.architecture.with_dropout(config.model.dropout)
        )

    skeleton = empty_model(source.architecture)
    model_bytes = sum(parameter.nbytes for parameter in skeleton.parameters())
    path, _ = trained_path(skeleton, config)
    corpora = []
    for rows in training_rows, evaluation_rows:
        corpus = check_rows(
            rows, source.architecture, source.vocabulary, mode, config.data.max_seconds
        )
        corpus.report()
        corpora.append(corpus)
    return Plan(
        config,
        source,
        training=corpora[0],
        evaluation=corpora[1],
        model_bytes=model_bytes,
        # AdamW keeps two more numbers for each that it trains.
        checkpoint_bytes=sum(3 * p.nbytes for p in path.parameters() if p.requires_grad),
    )


def _open(model: str, weights: Path | None, rows: Rows) -> ModelSource:
    if model not in scratch.ARCHITECTURES or weights is not None:
        return open_model(model, weights)
    texts = scratch.sample_texts((row.text for row in rows), len(rows))
    if not texts:
        raise FinetuneError(f"{rows.manifest}: every target.text is empty. Fill them in.")
    return scratch.create_source(model, texts, (row.language for row in rows))


def require_mode(architecture: Architecture, mode: Mode, model: str) -> None:
    if mode.trains_units and not architecture.has_unit_loss:
        reason = (
            "training the text-to-unit part of a v2 model is not supported yet"
            if architecture.has_t2u
            else "it has no text-to-unit part"
        )
        raise FinetuneError(
            f"{model} cannot be trained in {mode.value}: {reason}. Use --mode SPEECH_TO_TEXT, "
            "or a v1 model (seamlessM4T_medium, seamlessM4T_large or nano)."
        )


def _digest(corpus: Corpus) -> str:
    return f"{len(corpus.examples)} clips ({corpus.examples.digest})"
