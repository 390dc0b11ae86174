"""The one file that `m4t_finetune` saves."""

from pathlib import Path

from speech_finetune.checkpoint.folder import WEIGHTS
from speech_finetune.checkpoint.store import open_model
from speech_finetune.checkpoint.tensors import read_notes, write_torch_file
from speech_finetune.exporting.equivalent import load_plain


def is_trained(model: Path) -> bool:
    """Whether a run's best model is another than the one that it started from."""
    return read_notes(model / WEIGHTS).get("step") != "0"


def write_trainer_file(model: Path, name: str, path: Path) -> None:
    source = open_model(str(model.absolute()))
    state = load_plain(source, source.architecture).state
    write_torch_file(path, {"model_name": name, "model": dict(state)})
