"""Opening text however it was saved, and writing files whole or not at all."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from speech_oomptimizer.errors import OomptimizerError

_GZIP_MARK = b"\x1f\x8b"


def lines_of(path: Path) -> Iterator[str]:
    """Yield the lines of UTF-8, UTF-16 or UTF-32 text, which may be gzipped."""
    number = 0
    try:
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MARK else file
            text = io.TextIOWrapper(content, _encoding(content.peek(4)), errors="surrogateescape")
            for number, line in enumerate(text, 1):
                if "\0" in line or not _is_unicode(line):
                    raise OomptimizerError(
                        f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
                    )
                yield line.removeprefix("\ufeff")
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise OomptimizerError(
            f"{path}: it is damaged after line {number} ({error}). Restore it."
        ) from error
    except OSError as error:
        raise OomptimizerError(f"{path}: {error.strerror}. Check the path.") from error


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"


def _is_unicode(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


def require_writable(path: Path) -> None:
    """Fail now, and not after the probes."""
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise OomptimizerError(f"{path}: a file cannot be written there. Choose another path.")


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OomptimizerError(
            f"{path}: cannot be written ({error.strerror}). Make room, or choose another path."
        ) from error
