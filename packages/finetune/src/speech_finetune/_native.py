"""Import this before fairseq2, whose native library needs libsndfile but does not ship it."""

import ctypes
import importlib
import os
from pathlib import Path

import soundfile


def _load_fairseq2n() -> None:
    for library in Path(soundfile.__file__).parent.glob("_soundfile_data/libsndfile*"):
        ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    # With CONDA_PREFIX set, fairseq2n would overlook the library that was just loaded.
    conda_prefix = os.environ.pop("CONDA_PREFIX", None)
    try:
        importlib.import_module("fairseq2n")
    finally:
        if conda_prefix is not None:
            os.environ["CONDA_PREFIX"] = conda_prefix


_load_fairseq2n()
