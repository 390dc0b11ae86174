"""The folder for what is remembered between commands. All of it may be deleted at any time."""

import os
from pathlib import Path

from speech_finetune.files import user_path


def cache_folder() -> Path:
    """Return the folder, which may not exist yet."""
    if own := os.environ.get("SPEECH_FINETUNE_CACHE"):
        return user_path(own)
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "speech-finetune"


def file_stamp(status: os.stat_result) -> str:
    """Return what changes whenever a file does. A program can set mtime, but not ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
