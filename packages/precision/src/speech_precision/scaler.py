"""A gradient scaler that forgives a few overflows."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from speech_precision.errors import FORMAT_VERSION, PrecisionError, announce, require_known_format


class HysteresisScaler(GradScaler):
    """torch's scaler with Megatron-Core's rule and defaults. It works on any device.

    Every overflow skips its update and uses up one of `hysteresis` lives. With none left, each
    overflow shrinks the scale, down to `min_scale`. After `growth_interval` clean updates in a row
    the scale grows, and the lives come back.
    """

    def __init__(
        self,
        *,
        init_scale: float = 2.0**32,
        growth_interval: int = 1000,
        hysteresis: int = 2,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        min_scale: float = 1.0,
    ) -> None:
        for name, count in ("growth_interval", growth_interval), ("hysteresis", hysteresis):
            if type(count) is not int or count < 1:
                raise PrecisionError(f"{name} is {count!r}. Make it a whole number, 1 or more.")
        largest = torch.finfo(torch.float32).max
        _require_between("init_scale", init_scale, 0, largest)
        _require_between("growth_factor", growth_factor, 1, math.inf)
        _require_between("backoff_factor", backoff_factor, 0, 1)
        _require_between("min_scale", min_scale, 0, largest)
        if init_scale < min_scale:
            raise PrecisionError(f"init_scale is {init_scale}. Make it {min_scale} or more.")
        # The scale moves to the first loss's device. Naming CUDA would disable it without a GPU.
        super().__init__("cpu", float(init_scale), growth_factor, backoff_factor, growth_interval)
        self._hysteresis = hysteresis
        self._lives: int | Tensor = hysteresis
        self._min_scale = float(min_scale)
        self._has_warned = False
        self._asked: tuple[Tensor, torch.cuda.Event] | None = None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if new_scale is not None:
            super().update(float(new_scale))
            return
        scale, _ = self._check_scale_growth_tracker("update")
        before = scale.clone()
        super().update()
        # All of this stays on the device, so that the host need not wait for the update.
        has_shrunk = scale < before
        self._lives = torch.where(scale > before, self._hysteresis, self._lives - has_shrunk.int())
        lowered = torch.where(self._lives > 0, before, scale.clamp(min=self._min_scale))
        scale.copy_(torch.where(has_shrunk, lowered, scale))
        if not self._has_warned:
            self._warn_if(has_shrunk & (before <= self._min_scale))

    def _warn_if(self, is_stuck: Tensor) -> None:
        """From a GPU the answer comes later, and one of the next updates reads it."""
        if not is_stuck.is_cuda:
            self._has_warned = bool(is_stuck)
        elif self._asked is None:
            copy = is_stuck.to("cpu", non_blocking=True)
            self._asked = copy, torch.cuda.current_stream(is_stuck.device).record_event()
        elif self._asked[1].query():
            self._has_warned, self._asked = bool(self._asked[0]), None
        if self._has_warned:
            announce(
                "The gradients are not finite even at the lowest loss scale "
                f"({self._min_scale:g}), so updates are being skipped. Use bfloat16, or lower the "
                "learning rate."
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lives": int(self._lives), "_asked": None}

    def state_dict(self) -> dict[str, Any]:
        own = {"format_version": FORMAT_VERSION, "hysteresis_tracker": int(self._lives)}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format(state_dict, "gradient scaler")
        super().load_state_dict(state_dict)
        self._lives = state_dict.get("hysteresis_tracker", self._hysteresis)


def _require_between(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low < value < high:
        raise PrecisionError(f"{name} is {value!r}. Make it a number between {low} and {high:g}.")
