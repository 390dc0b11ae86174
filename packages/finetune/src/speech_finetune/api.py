"""The Python API. Each function imports its machinery when called, which keeps `--help` fast."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speech_finetune._startup import quick_imports
from speech_finetune.errors import FinetuneError
from speech_finetune.files import user_path
from speech_finetune.results import Scores, TrainResult

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule

PathLike = str | os.PathLike[str]

BATCH_SIZE = 8
BEAM_SIZE = 5


def train(
    model: PathLike,
    train: PathLike,
    eval: PathLike,
    out: PathLike,
    *,
    mode: str | None = None,
    weights: PathLike | None = None,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    resume: bool = False,
    overwrite: bool = False,
) -> TrainResult:
    """Train `model` on the manifest `train`, and keep in `out` what does best on `eval`.

    `overrides`, as `{"optim.lr": 1e-4}` or `["optim.lr=1e-4"]`, win over the YAML file `config`.
    """
    with quick_imports():
        from speech_finetune.training.run import run
        from speech_finetune.training.run_folder import RunFolder

    remedy = "Set data.batch_size=auto, lower it or data.max_batch_frames, or freeze parts."
    with _explain_out_of_memory(remedy):
        return run(
            _model_name(model),
            user_path(train),
            user_path(eval),
            RunFolder(user_path(out), resume=resume, overwrite=overwrite),
            mode=mode,
            weights=_optional_path(weights),
            config_file=_optional_path(config),
            overrides=overrides,
        )


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    weights: PathLike | None = None,
    batch_size: int = BATCH_SIZE,
    beam_size: int = BEAM_SIZE,
    loss_only: bool = False,
    hypotheses: PathLike | None = None,
    device: str = "auto",
) -> Scores:
    """Score `model` on the manifest `data`, and write its translations to `hypotheses` if given."""
    _require_positive(batch_size=batch_size, beam_size=beam_size)
    if hypotheses is not None and loss_only:
        raise FinetuneError("--loss-only makes no hypotheses to write. Give one or the other.")
    with quick_imports():
        from speech_finetune.checkpoint.store import open_model
        from speech_finetune.evaluation.scoring import score

    with _explain_out_of_memory("Lower --batch-size, or use --device cpu."):
        return score(
            open_model(_model_name(model), _optional_path(weights)),
            user_path(data),
            batch_size=batch_size,
            beam_size=beam_size,
            loss_only=loss_only,
            device=device,
            hypotheses_file=_optional_path(hypotheses),
        )


def translate(
    model: PathLike,
    audio: PathLike | Sequence[PathLike],
    *,
    tgt_lang: str,
    weights: PathLike | None = None,
    batch_size: int = BATCH_SIZE,
    beam_size: int = BEAM_SIZE,
    device: str = "auto",
) -> list[str]:
    """Return one line of text in `tgt_lang` for each recording, in their order."""
    _require_positive(batch_size=batch_size, beam_size=beam_size)
    with quick_imports():
        from speech_finetune.checkpoint.store import open_model
        from speech_finetune.evaluation.translation import translate_files

    with _explain_out_of_memory("Lower --batch-size, or use --device cpu."):
        return translate_files(
            open_model(_model_name(model), _optional_path(weights)),
            [
                user_path(file)
                for file in ([audio] if isinstance(audio, str | os.PathLike) else audio)
            ],
            tgt_lang,
            batch_size=batch_size,
            beam_size=beam_size,
            device=device,
        )


def profiling_module(
    model: PathLike, mode: str = "SPEECH_TO_TEXT", freeze: Sequence[str] = ()
) -> "LightningModule":
    """Return `model` with random weights, as speech-oomptimizer takes it. No weights are fetched.

    A bucket's output length counts text ids, or units in the modes that train them.
    """
    with quick_imports():
        from speech_finetune.training.worst_case import untrained_module

    return untrained_module(_model_name(model), mode, freeze)


def _model_name(model: PathLike) -> str:
    """A path object is never a built-in name or a hub id."""
    return model if isinstance(model, str) else str(user_path(model).absolute())


def _optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else user_path(path)


def _require_positive(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise FinetuneError(f"--{name.replace('_', '-')} is {count}. Make it 1 or more.")


@contextmanager
def _explain_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has an exception of its own for a GPU, but not for a CPU.
        signs = "out of memory", "can't allocate memory"
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise FinetuneError(f"The device ran out of memory. {remedy}") from error
        raise
