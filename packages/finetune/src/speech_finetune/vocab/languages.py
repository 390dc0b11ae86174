"""From the many ways to write a language to a model's code for it."""

import re
from collections.abc import Collection
from functools import lru_cache

# ISO has these for groups of languages, and the models have one member of each.
_MEMBERS = {
    "ara": "arb", "aym": "ayr", "aze": "azj", "din": "dik", "fas": "pes", "fil": "tgl",
    "ful": "fuv", "kau": "knc", "kur": "kmr", "lav": "lvs", "mlg": "plt", "mon": "khk",
    "msa": "zsm", "nep": "npi", "nor": "nob", "ori": "ory", "orm": "gaz", "pus": "pbt",
    "que": "quy", "sqi": "als", "swa": "swh", "uzb": "uzn", "yid": "ydd", "zho": "cmn",
}  # fmt: skip
_CHINESE_BY_REGION = {"tw": "cmn_Hant", "hk": "yue"}


@lru_cache(maxsize=4096)
def _readings(written: str) -> tuple[str, ...]:
    """The codes that a tag or an English name may stand for, the most exact first."""
    import iso639  # It reads its tables on import, which a model's own codes do not need.

    first, *rest = re.split(r"[-_]", written.strip(" _").lower())
    for spelling in first, first.title(), f"{first.title()} (macrolanguage)":
        try:
            own = iso639.Language.match(spelling).part3
        except iso639.LanguageNotFoundError:
            continue
        code = _MEMBERS.get(own, own)
        scripts = [f"{code}_{part.title()}" for part in rest if len(part) == 4]
        regions = [_CHINESE_BY_REGION[r] for r in rest if code == "cmn" and r in _CHINESE_BY_REGION]
        return *(scripts or regions), own, code
    return ()


def iso_code(written: str) -> str | None:
    """Three letters, or None for what ISO 639 does not list."""
    return next(reversed(_readings(written)), None)


def is_same_language(first: str, second: str) -> bool:
    return first == second or (iso_code(first) or first) == (iso_code(second) or second)


def find_language(written: str, known: Collection[str]) -> str | None:
    """`es`, `es-MX`, `SPA` and `Spanish` all find `spa`."""
    return written if written in known else _find(written, tuple(known))


@lru_cache(maxsize=4096)
def _find(written: str, known: tuple[str, ...]) -> str | None:
    by_spelling = {_plain(code): code for code in known}
    found = (code for code in _readings(written) if code in known)
    return by_spelling.get(_plain(written)) or next(found, None)


def _plain(code: str) -> str:
    return code.strip(" _").lower().replace("-", "_")
