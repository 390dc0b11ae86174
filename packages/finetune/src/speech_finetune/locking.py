"""Keeping two commands from writing to one place."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from speech_finetune.errors import FinetuneError
from speech_finetune.files import remove_if_empty, require_writable


def lock_beside(path: Path) -> Path:
    """Return the lock's file for an output that is a file, or that is renamed into place."""
    path = path.resolve()
    return path.parent / f".{path.name}.lock"


@contextmanager
def locked(lock: Path, output: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold a lock that the system frees when this process ends, however it ends.

    Args:
        lock: The lock's file. It is removed afterwards, like any folder made only for it.
        output: What the lock guards, for the message.
        wait: Whether to wait for another holder, in place of raising an error.
    """
    from filelock import FileLock, Timeout  # It imports asyncio, which `--help` can do without.

    require_writable(lock)
    made = [folder for folder in lock.absolute().parents if not folder.exists()]
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock, blocking=wait).acquire()
    except Timeout:
        raise FinetuneError(
            f"Another command is writing to {output}, and has locked it. Wait for it to end, or "
            "write to another place."
        ) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
            for folder in made:
                remove_if_empty(folder)
