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
        self._hysteresis = self._lives = hysteresis
        self._min_scale = float(min_scale)
        self._has_warned = False

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if new_scale is not None:
            super().update(float(new_scale))
            return
        before = self.get_scale()
        super().update()
        after = self.get_scale()
        if after > before:
            self._lives = self._hysteresis
        elif after < before:
            self._lives -= 1
            super().update(before if self._lives > 0 else max(after, self._min_scale))
            if before <= self._min_scale and not self._has_warned:
                self._has_warned = True
                announce(
                    f"The gradients are not finite even at the lowest loss scale ({before:g}), so "
                    "updates are being skipped. Use bfloat16, or lower the learning rate."
                )

    def state_dict(self) -> dict[str, Any]:
        own = {"format_version": FORMAT_VERSION, "hysteresis_tracker": self._lives}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_known_format(state_dict, "gradient scaler")
        super().load_state_dict(state_dict)
        self._lives = state_dict.get("hysteresis_tracker", self._hysteresis)


def _require_between(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low < value < high:
        raise PrecisionError(f"{name} is {value!r}. Make it a number between {low} and {high:g}.")
