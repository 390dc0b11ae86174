"""Reading text as people save it, and writing so that a crash leaves no half file."""

import codecs
import gzip
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from speech_finetune.errors import FinetuneError, first_line

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PIECE_BYTES = 1 << 20


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand ~, which the shell leaves alone in --flag=~/file, and files leave alone always."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's version raises for '~name')


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FinetuneError(f"{path}: {error.strerror}. Check the path.") from error


def stream_text(path: Path) -> Iterator[str]:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark, gzipped or not.

    Every line ends in "\\n".
    """
    try:
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            yield from _decoded(path, iter(partial(content.read, _PIECE_BYTES), b""))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FinetuneError(f"{path}: cannot be unpacked ({error}). Copy it again.") from error
    except OSError as error:
        raise FinetuneError(f"{path}: {error.strerror}. Check the path.") from error


def _decoded(path: Path, pieces: Iterator[bytes]) -> Iterator[str]:
    first = next(pieces, b"")
    marked = (name for mark, name in _ENCODING_BY_MARK.items() if first.startswith(mark))
    encoding = next(marked, "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, before = 1, "\n"
    for piece in chain([first], pieces, [b""]):
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise FinetuneError(
                f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
            ) from error
        if "\0" in text:
            raise FinetuneError(f"{path}: this is not a UTF-8 text file. Save it as UTF-8.")
        # Files that were joined with `cat` have a mark at the start of each part.
        yield (before + text).replace("\n\ufeff", "\n")[1:]
        line, before = line + text.count("\n"), text[-1:] or before


def read_text(path: Path) -> str:
    return "".join(stream_text(path))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FinetuneError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct or restore it."
        ) from error
    return _require_mapping(path, content)


def require_known_format(path: Path, content: dict[str, Any], version: int) -> None:
    if content.get("format_version") != version:
        raise FinetuneError(
            f"{path}: format_version is {content.get('format_version')!r}, and this "
            f"release reads {version}. Upgrade speech-finetune."
        )


class _YamlLoader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, where 1e-4 is text.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(text: str, origin: object) -> Any:
    """Parse plain values. Tags that would build objects are refused."""
    try:
        return yaml.load(text, _YamlLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark and isinstance(origin, Path) else origin
        problem = getattr(error, "problem", None) or first_line(error)
        is_invisible = "\t" in text or "\xa0" in text
        remedy = "Replace tabs and no-break spaces with spaces" if is_invisible else "Correct it"
        raise FinetuneError(f"{where}: not valid YAML ({problem}). {remedy}.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path), path)
    return _require_mapping(path, {} if content is None else content)


def yaml_key_lines(path: Path, depth: int) -> dict[str, int]:
    """The line of each key of a valid file, down to `depth`. Nested keys are joined with dots."""

    def walk(node: yaml.Node | None, prefix: str, depth: int) -> Iterator[tuple[str, int]]:
        if depth and isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                yield f"{prefix}{key.value}", key.start_mark.line + 1
                yield from walk(value, f"{prefix}{key.value}.", depth - 1)

    return dict(walk(yaml.compose(read_text(path), _YamlLoader), "", depth))


def _require_mapping(path: Path, content: object) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise FinetuneError(f"{path}: expected names with values. Is this the right file?")
    return content


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path, for a file or a folder, that replaces `path` once it is whole."""
    # In a folder of its own, so that a library's temporary files go with it after a crash.
    workshop = path.with_name(f".{path.name}.partial")
    scratch = workshop / path.name
    try:
        remove(workshop)
        workshop.mkdir()
        yield scratch
        for written in [*scratch.iterdir(), scratch] if scratch.is_dir() else [scratch]:
            _flush(written)
        if scratch.is_dir() and path.exists():
            # A rename cannot replace a folder that has content.
            previous = path.with_name(f".{path.name}.previous")
            remove(previous)
            path.rename(previous)
            scratch.rename(path)
            remove(previous)
        else:
            scratch.replace(path)
        _flush(path.parent)
    except OSError as error:
        raise FinetuneError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Check the free space and the permissions."
        ) from error
    finally:
        with suppress(OSError):
            remove(workshop)


def _flush(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Some network drives cannot flush a folder.
            raise


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.writelines([text] if isinstance(text, str) else text)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_json_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def require_writable(path: Path) -> None:
    """Fail now if `path`, and any missing parents, could not be created later."""
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir():
        raise FinetuneError(f"{parent} is a file, not a folder. Choose another path.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise FinetuneError(f"{parent} is not writable. Choose another path.")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def remove_at_once(path: Path) -> None:
    """A crash never leaves a part of a folder under its name."""
    previous = path.with_name(f".{path.name}.previous")
    remove(previous)
    if path.exists():
        remove(path.rename(previous))
