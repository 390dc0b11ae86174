"""JSON objects from a file, each with the line on which it starts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from speech_finetune.files import read_text

# Passing over these also reads an array of objects, with or without its commas.
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_NEXT_RECORD = re.compile(r"^(?=[ \t]*\{)", re.MULTILINE)


def read_records(path: Path, problems: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Read JSON lines, indented or not, or one array. What is not an object goes to `problems`."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, position = 1, 0, 0
    while (start := _skip_gap(text, position)) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            record, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            record, reason = None, getattr(error, "msg", str(error))
        else:
            reason = f"it is a {type(record).__name__}"
        if isinstance(record, dict):
            yield line, record
            continue
        problems.append(
            f"{path}, line {line}: not a JSON object ({reason}). Write one row a line, as "
            '{"source": {"audio_local_path": ...}, "target": {"lang": ..., "text": ...}}.'
        )
        following = _NEXT_RECORD.search(text, start + 1)
        # Each failure costs a pass over the text, so a file of another kind must not go on.
        if following is None or len(problems) > 100:
            return
        position = following.start()


def _skip_gap(text: str, position: int) -> int:
    gap = _BETWEEN_RECORDS.match(text, position)
    return gap.end() if gap else position


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"'{next(key for key in keys if keys.count(key) > 1)}' appears twice")
    return record
