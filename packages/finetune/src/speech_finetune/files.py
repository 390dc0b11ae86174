"""Reading text as people save it, and writing so that a crash leaves no half file."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand ~, which the shell leaves alone in --flag=~/file, and files leave alone always."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's version raises for '~name')


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FinetuneError(f"{path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every line ends in "\\n"."""
    content = read_bytes(path)
    marked = (name for mark, name in _ENCODING_BY_MARK.items() if content.startswith(mark))
    encoding = next(marked, "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise FinetuneError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise FinetuneError(f"{path}: this is not a UTF-8 text file. Save it as UTF-8.")
    # Files that were joined with `cat` have a mark at the start of each part.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    return text.removeprefix("\ufeff")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FinetuneError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Correct or restore it."
        ) from error
    return _require_mapping(path, content)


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
    scratch = path.with_name(f".{path.name}.partial")
    remove(scratch)
    try:
        yield scratch
        for written in list(scratch.iterdir()) if scratch.is_dir() else [scratch]:
            with written.open("rb") as file:
                os.fsync(file.fileno())
        if scratch.is_dir() and path.exists():
            # A rename cannot replace a folder that has content.
            previous = path.with_name(f".{path.name}.previous")
            remove(previous)
            path.rename(previous)
            scratch.rename(path)
            remove(previous)
        else:
            scratch.replace(path)
    except OSError as error:
        raise FinetuneError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Check the free space and the permissions."
        ) from error
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_json_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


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
