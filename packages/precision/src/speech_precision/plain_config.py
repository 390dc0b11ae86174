"""From a DictConfig or a dict to plain values, with interpolations resolved."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from speech_precision.errors import PrecisionError


class _Opaque:
    """Hides an object from OmegaConf, which would take a dataclass apart."""

    def __init__(self, value: object) -> None:
        self.value = value


def as_config(given: object) -> DictConfig:
    if isinstance(given, DictConfig):
        return given
    if not isinstance(given, Mapping):
        raise PrecisionError(
            f"The config is {given!r:.60}. Make it a mapping, such as {{precision: bf16-flash}}. "
            "OmegaConf.load reads one from a file."
        )
    with _explained():
        return DictConfig(_hidden(given), flags={"allow_objects": True})


def resolved(config: DictConfig, key: str = "") -> Any:
    """A copy of what is at a dotted `key`, or None. Objects, such as callbacks, are not copied."""
    with _explained():
        return _plain(OmegaConf.select(config, key, throw_on_missing=True) if key else config)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise PrecisionError(f"{error.full_key} has no value ({reason}). Give it one.") from error


def _hidden(value: Any) -> Any:
    if OmegaConf.is_config(value):
        # Its interpolations refer to its own root. What they give must not be resolved again.
        return _hidden_whole(_plain(value))
    if isinstance(value, Mapping):
        return {key: _hidden(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return [_hidden(part) for part in value]
    return value if value is None or type(value) in (str, int, float, bool) else _Opaque(value)


def _hidden_whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _hidden_whole(part) for key, part in value.items()}
    return _Opaque(value)


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return [_plain(part) for part in value]
    return value.value if isinstance(value, _Opaque) else value
