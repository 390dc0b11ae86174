"""Configs in the layout of NeMo's Megatron models, where the trainer's settings are spread out."""

from collections.abc import Iterable, Mapping
from typing import Any

from speech_precision.errors import PrecisionError
from speech_precision.plain_config import as_config, resolved
from speech_precision.precision_config import O2, SCALER_KEYS
from speech_precision.trainer_config import BUCKET_VIEW, CLUSTER_TYPE, trainer_arguments

_PLACES = {key: f"model.{key}" for key in (O2, *SCALER_KEYS, BUCKET_VIEW)} | {
    CLUSTER_TYPE: CLUSTER_TYPE
}


def resolve_megatron_cfg(
    cfg: Mapping[Any, Any], *, allow: str | Iterable[str] = ()
) -> dict[str, Any]:
    """Like `resolve_trainer_cfg`, for a whole config with `trainer`, `model` and `cluster_type`.

    Mixed precision is always Megatron's. The rest of `model` is not read, so it may be incomplete.
    """
    config = as_config(cfg)
    settings = resolved(config, "trainer")
    if not isinstance(settings, dict):
        raise PrecisionError(
            "The config has no `trainer` section. Pass the whole config, or pass that section "
            "to resolve_trainer_cfg."
        )
    for key, place in _PLACES.items():
        value = resolved(config, place)
        if value is None:
            continue
        if settings.get(key) not in (None, value):
            raise PrecisionError(f"trainer.{key} and {place} differ. Keep one of them.")
        settings[key] = value
    if settings.get(O2) is None:
        settings[O2] = False
    return trainer_arguments(settings, allow)
