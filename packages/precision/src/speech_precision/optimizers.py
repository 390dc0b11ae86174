"""Choosing the optimizer that suits a model's precision and device."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from speech_precision import flash
from speech_precision.errors import PrecisionError, announce, suggestion
from speech_precision.master_weights import MasterWeights, drop_masters, half_parameters

_ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay", "fused")
_ALGORITHMS = {
    "adamw": ("AdamW", _ADAM_SETTINGS),
    "adam": ("Adam", _ADAM_SETTINGS),
    "sgd": ("SGD", ("lr", "momentum", "dampening", "nesterov", "weight_decay", "fused")),
}
"""The settings that torch and flashoptim share, so that what runs on a CPU also runs on a GPU."""


def make_optimizer(
    params: Iterable[Tensor] | Iterable[dict[str, Any]],
    algorithm: str = "adamw",
    *,
    backend: Literal["auto", "torch", "flashoptim"] = "auto",
    master_weight_bits: Literal[24, 32] = 32,
    **settings: Any,
) -> Optimizer:
    """Return AdamW, Adam or SGD, in a form that keeps updates too small for the weights' dtype.

    Half-precision parameters get flashoptim's optimizer on CUDA, and float32 master weights
    elsewhere. If there are none, the result is torch's own optimizer.

    `params` and `settings` are as for torch. `master_weight_bits=24` saves a byte for each
    parameter under flashoptim, and loses updates below 1/500 of the weights' spacing.
    """
    if algorithm.lower() not in _ALGORITHMS:
        raise PrecisionError(f"algorithm is {algorithm!r}. Use {', '.join(_ALGORITHMS)}.")
    name, known = _ALGORITHMS[algorithm.lower()]
    if unknown := sorted(settings.keys() - known):
        raise PrecisionError(
            f"{name} has no setting '{unknown[0]}' here.{suggestion(unknown[0], known)} "
            f"It takes {', '.join(known)}."
        )
    if backend not in ("auto", "torch", "flashoptim"):
        raise PrecisionError(f"backend is {backend!r}. Use auto, torch or flashoptim.")
    if master_weight_bits not in (24, 32):
        raise PrecisionError(f"master_weight_bits is {master_weight_bits!r}. Use 24 or 32.")

    # This one also checks the settings, and puts the groups in one form.
    plain: Optimizer = getattr(torch.optim, name)(params, **settings)
    if not half_parameters(plain):
        plain.register_load_state_dict_post_hook(drop_masters)
        return flash.guarded(plain)
    obstacle = _obstacle_to_flashoptim(plain) if backend == "auto" else None
    if backend == "torch" or obstacle:
        if obstacle:
            announce(f"{name} keeps float32 master weights, since {obstacle}")
        return MasterWeights(flash.guarded(plain))
    return flash.build(name, _own_settings(plain, known), master_weight_bits, settings)


def _obstacle_to_flashoptim(optimizer: Optimizer) -> str | None:
    if not all(p.is_cuda for group in optimizer.param_groups for p in group["params"]):
        return "flashoptim needs the model on a CUDA device."
    try:
        flash.library()
    except PrecisionError as error:
        return str(error)
    return None


def _own_settings(optimizer: Optimizer, known: tuple[str, ...]) -> list[dict[str, Any]]:
    """The groups, without the switches that only torch has."""
    only_in_torch = optimizer.defaults.keys() - known
    return [{k: v for k, v in g.items() if k not in only_in_torch} for g in optimizer.param_groups]
