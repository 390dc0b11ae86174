"""Weight files: read without running code from them, and neither read nor written by copying."""

import ctypes
import mmap
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from speech_finetune.errors import FinetuneError, abridged, first_line
from speech_finetune.files import atomic_path

# fairseq stores a run's settings beside its weights, as objects of these kinds.
_SETTINGS_PACKAGES = ("argparse.", "fairseq.", "omegaconf.", "typing.")
_SETTINGS_TYPES = ("builtins.dict", "builtins.int", "builtins.list", "collections.defaultdict")
_MADV_PAGEOUT = 21  # Linux 5.4. An older kernel refuses it, which does no harm.


class _Ignored:
    """Stands in for a stored settings object, so that its class is never imported or called."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Map a state dict into memory. Changing a tensor leaves the file as it is."""
    content = read_weight_file(path)
    if isinstance(content, dict) and isinstance(content.get("model"), dict):
        content = content["model"]
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise FinetuneError(
            f"{path}: this is not a state dict, bare or under 'model'. Is it the right file?"
        )
    return dict(content)


def read_sections(path: Path) -> dict[str, Tensor]:
    """The tensors of each dictionary in a file, as "section/name". Those of "model" are bare."""
    content = read_weight_file(path)
    tensors: dict[str, Tensor] = {}
    for section, part in content.items() if isinstance(content, dict) else ():
        prefix = "" if section == "model" or not isinstance(part, dict) else f"{section}/"
        named = part if isinstance(part, dict) else {section: part}
        tensors |= {f"{prefix}{name}": t for name, t in named.items() if isinstance(t, Tensor)}
    return tensors


def write_tensors(path: Path, tensors: dict[str, Tensor], notes: dict[str, str]) -> None:
    with atomic_path(path) as scratch:
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        try:
            save_file(tensors, scratch, metadata={"format": "pt", **notes})
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        # safetensors makes its files private, which would lock colleagues out.
        scratch.chmod(usual_mode)


def write_torch_file(path: Path, content: dict[str, Any]) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # torch reports a full disk as a fault of its zip writer.
            cause = error.__context__
            raise cause if isinstance(cause, OSError) else OSError(str(error)) from None


def release_pages(tensors: Iterable[Tensor]) -> None:
    """Let mapped tensors that will not be read for long leave memory. Their values stay."""
    advise = ctypes.CDLL(None).madvise
    for tensor in tensors:
        skipped = tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() - skipped)
        advise(start, ctypes.c_size_t(tensor.nbytes + skipped), _MADV_PAGEOUT)


def read_notes(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, framework="pt") as file:
            return dict(file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise FinetuneError(
            f"{path}: cannot be read ({first_line(error)}). Restore it from a copy."
        ) from error


def read_weight_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            head = file.read(9)
        # A safetensors file opens with the length of its JSON header.
        if head[8:] == b"{":
            return load_file(path)
        return _read_torch_file(path)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise FinetuneError(f"{path}: {error.strerror}. Check the path.") from error
    except pickle.UnpicklingError as error:
        raise FinetuneError(
            f"{path}: this is not a file of plain tensors, so it was not loaded. "
            "Use a state dict saved by torch.save, or safetensors."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise FinetuneError(
            f"{path}: the weights cannot be read ({first_line(error)}). "
            "The file may be incomplete: copy or download it again."
        ) from error


def _read_torch_file(path: Path) -> Any:
    # Only the zip format, the default since torch 1.6, can be mapped.
    is_zip = zipfile.is_zipfile(path)
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    refused = [c for c in classes if not (c.startswith(_SETTINGS_PACKAGES) or c in _SETTINGS_TYPES)]
    if refused:
        raise FinetuneError(
            f"{path}: loading it would run {abridged(sorted(refused))}, so it was not loaded. "
            "Use a file that holds only tensors, or safetensors."
        )
    with torch.serialization.safe_globals([(_Ignored, name) for name in classes]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
