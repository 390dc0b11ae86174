"""Meta's manifests."""

import os
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from speech_finetune.data.example import Row, Rows
from speech_finetune.data.records import read_records
from speech_finetune.errors import FinetuneError, nearest, raise_all
from speech_finetune.files import user_path

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}(\.0+)?")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class _RowError(Exception):
    pass


def read_manifest(path: Path, *, with_units: bool) -> Rows:
    """Read every row, or report every row that cannot be read."""
    rows = Rows(path)
    problems: list[str] = []
    for line, record in read_records(path, problems):
        try:
            audio = _find_audio(_string(record, "source", "audio_local_path"), path)
            text = " ".join(_string(record, "target", "text").split())
            language = _string(record, "target", "lang").strip()
            if not language:
                raise _RowError("target.lang is empty. Give the language's code, such as 'spa'.")
            units = _units(record["target"].get("units")) if with_units else None
        except _RowError as error:
            problems.append(f"{path}, line {line}: {error}")
        else:
            rows.append(Row(path, line, audio, text, language, units))
    raise_all(problems)
    if not rows:
        raise FinetuneError(f"{path} has no rows. Add one JSON object a line.")
    return rows


def _string(record: dict[str, Any], side: str, field: str) -> str:
    fields = record.get(side)
    if not isinstance(fields, dict):
        raise _RowError(f"'{side}' is missing. Add it, as an object that has '{field}'.")
    value = fields.get(field)
    if value is None:
        known = {"id", "lang", "text", "audio_local_path", "waveform", "sampling_rate", "units"}
        misspelt = [key for key in fields if key not in known and nearest(key, [field])]
        remedy = f"Rename '{misspelt[0]}'." if misspelt else "Add it."
        raise _RowError(f"{side}.{field} is missing. {remedy}")
    if not isinstance(value, str):
        raise _RowError(f"{side}.{field} is {value!r:.40}, not text. Put it in quotes.")
    if field != "audio_local_path" and _SURROGATE.search(value):
        raise _RowError(f"{side}.{field} has half of a character (a lone surrogate). Retype it.")
    return value


def _units(value: object) -> Sequence[int] | None:
    if value is None or value == []:
        return None
    if isinstance(value, list):
        # A corpus has millions of units, so plain numbers are spared the slower reading below.
        if set(map(type, value)) == {int}:
            with suppress(OverflowError):
                return array("i", value)
        # A table library may have written 12 as 12.0 or "12".
        if all(_WHOLE_NUMBER.fullmatch(str(unit)) for unit in value):
            return array("i", (int(float(unit)) for unit in value))
    raise _RowError("target.units is not a list of whole numbers. Write it as [12, 7, ...].")


def _find_audio(written: str, manifest: Path) -> Path:
    portable = written.strip().replace("\\", "/")
    for folder in manifest.parent, Path():
        for spelling in _spellings(written, portable):
            # Unlike Path's, this version answers no for a name that is too long or unreadable.
            if os.path.isfile(path := folder / spelling):  # noqa: PTH113
                return path
    where = "" if portable.startswith("/") else " beside the manifest or in the working folder"
    raise _RowError(f"there is no file '{written}'{where}. Correct the path or remove the row.")


def _spellings(written: str, portable: str) -> Iterator[str]:
    """A manifest made on Windows or macOS may spell the same file differently."""
    yield written
    yield str(user_path(portable))
    yield unicodedata.normalize("NFC", portable)
    yield unicodedata.normalize("NFD", portable)
