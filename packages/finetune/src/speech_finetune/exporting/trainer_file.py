"""The one file that `m4t_finetune` saves."""

from pathlib import Path

from speech_finetune.checkpoint.store import open_model
from speech_finetune.checkpoint.tensors import write_torch_file
from speech_finetune.exporting.equivalent import load_plain


def write_trainer_file(model: Path, name: str, path: Path) -> None:
    source = open_model(str(model.absolute()))
    state = load_plain(source, source.architecture).state
    write_torch_file(path, {"model_name": name, "model": dict(state)})
