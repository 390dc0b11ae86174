"""Numbers and flags that arrive as text. Lightning would take "false" for true."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, get_args

from lightning.pytorch import Trainer

_ANNOTATIONS = {name: p.annotation for name, p in inspect.signature(Trainer).parameters.items()} | {
    "megatron_amp_O2": bool,
    "gradient_as_bucket_view": bool,
    "native_amp_init_scale": float,
    "native_amp_growth_interval": int,
    "hysteresis": int,
}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def from_text(key: str, value: Any) -> Any:
    """Return `value` in the type that `key` takes. What does not fit is left as it is."""
    kinds = set(_members(_ANNOTATIONS.get(key)))
    if isinstance(value, str):
        text = value.strip().lower()
        if bool in kinds and text in ("true", "false"):
            return text == "true"
        if str not in kinds and kinds & {int, float} and _NUMBER.fullmatch(text):
            # Where both are taken, 1 is one batch and 1.0 is all of them.
            value = int(text) if text.lstrip("+-").isdigit() else float(text)
    is_count = int in kinds and float not in kinds
    return int(value) if is_count and isinstance(value, float) and value.is_integer() else value


def _members(annotation: Any) -> Iterator[Any]:
    yield annotation
    yield from (member for member in get_args(annotation) if isinstance(member, type))
