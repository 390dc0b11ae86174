"""What is peculiar to the tables of Common Voice, CoVoST 2 and FLEURS."""

import re
from collections.abc import Sequence
from pathlib import Path

from speech_finetune.data.formats.columns import key
from speech_finetune.vocab.languages import is_same_language, iso_code

FLEURS_NAMES = [
    "id",
    "file_name",
    "raw_transcription",
    "transcription",
    "chars",
    "samples",
    "gender",
]
COMMON_VOICE_SENTENCES = "validated.tsv"
_FLEURS_FOLDER = re.compile(r"[a-z]{2,3}(_han[st])?_([a-z]{2}|419)")
_CODE = "([a-z]{2,3}(?:-[A-Za-z]{2})?)"
_COVOST_FILE = re.compile(rf"covost_v2\.{_CODE}_{_CODE}\.")


def is_fleurs(row: Sequence[str]) -> bool:
    return len(row) == len(FLEURS_NAMES) and row[0].isdecimal() and row[5].isdecimal()


def is_covost(names: Sequence[str]) -> bool:
    keys = set(map(key, names))
    return keys >= {"path", "translation"} and bool(keys & {"client_id", "split"})


def never_quotes(names: Sequence[str]) -> bool:
    return names == FLEURS_NAMES or is_covost(names) or "client_id" in map(key, names)


def unescaped(line: str) -> str:
    """CoVoST puts a backslash before quotes, tabs and backslashes."""
    return re.sub(r'\\(["\\\t])', lambda match: match[1].replace("\t", " "), line)


def covost_languages(path: Path) -> dict[str, str]:
    """The columns that the file's name stands for."""
    match = _COVOST_FILE.match(path.name)
    return {"locale": match[1], "translation_lang": match[2]} if match else {}


def fleurs_language(folder: Path) -> str | None:
    return folder.name if _FLEURS_FOLDER.fullmatch(folder.name) and iso_code(folder.name) else None


def fleurs_partner(path: Path, language: str) -> Path | None:
    """The same sentences in another language."""
    for folder in sorted(path.absolute().parent.parent.iterdir()):
        own = fleurs_language(folder)
        if own and is_same_language(own, language) and (folder / path.name).is_file():
            return folder / path.name
    return None


def audio_folders(path: Path) -> list[Path]:
    """Where these corpora keep the clips that a table names."""
    split = path.name.partition(".")[0]
    return [path.parent / name for name in ("clips", "audios", f"audio/{split}", split)]
