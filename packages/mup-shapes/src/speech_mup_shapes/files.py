"""YAML in whatever encoding it was saved, and files that are written whole or not at all."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import yaml

from speech_mup_shapes.errors import MupError, summary

Parsed = TypeVar("Parsed")


def read_yaml(path: Path, parse: Callable[[str], Parsed]) -> Parsed:
    try:
        content = path.read_bytes()
        # This knows the byte-order marks, and UTF-16 without one.
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise MupError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise MupError(f"{path}, line {line}: this is not text. Save it as UTF-8.") from error
    try:
        # No-break spaces come with text that was copied from a page.
        return parse(text.replace("\xa0", " "))
    except MupError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise MupError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML "
            f"({getattr(error, 'problem', None) or summary(error)}). "
            + ("Replace its tabs with spaces." if "\t" in text else "Correct it.")
        ) from error


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """`write` fills a file beside `path`. Ranks may all do this at once."""
    beside = path.parent / f".{os.urandom(4).hex()}.{path.name}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(beside)
        with beside.open("rb") as written:
            os.fsync(written.fileno())
        beside.replace(path)
    except OSError as error:
        raise MupError(f"{path}: cannot be written ({error.strerror}). Check the path.") from error
    finally:
        if os.path.lexists(beside):
            beside.unlink()
