"""Meta's manifests, which have a `source` and a `target`."""

from speech_finetune.data.formats.entry import Entry, Record, RowError, path_of, text_of
from speech_finetune.errors import nearest

_AUDIO = "audio_local_path"
_FIELDS = {"id", "lang", "text", _AUDIO, "waveform", "sampling_rate", "units"}


def is_metas(record: Record) -> bool:
    return isinstance(record.get("source"), dict) or isinstance(record.get("target"), dict)


def read_entry(record: Record) -> Entry:
    source, target = record.get("source"), record.get("target")
    if not isinstance(source, dict):
        raise RowError(f"'source' is missing. Add it, as an object that has '{_AUDIO}'.")
    if not isinstance(target, dict):
        raise RowError("'target' is missing. Add it, as an object that has 'text'.")
    for side, field in ("source", _AUDIO), ("target", "text"), ("target", "lang"):
        if record[side].get(field) is None:
            for key in record[side].keys() - _FIELDS:
                if nearest(key, [field]):
                    raise RowError(f"{side}.{field} is missing. Rename '{key}'.")
    if target.get("text") is None:
        raise RowError("target.text is missing. Add it.")
    # Speech needs no source text or language, so an odd value there must not cost its row.
    strings = {field: value for field, value in source.items() if isinstance(value, str)}
    return Entry(
        path_of(source.get(_AUDIO), f"source.{_AUDIO}"),
        text_of(target["text"], "target.text"),
        text_of(target.get("lang"), "target.lang"),
        text_of(strings.get("text"), "source.text"),
        text_of(strings.get("lang"), "source.lang"),
        units=target.get("units"),
    )
