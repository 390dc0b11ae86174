"""flashoptim's optimizers, with Adam's state kept in range. Importing this imports flashoptim."""

from typing import Any

import flashoptim
from torch import Tensor

_GRADIENT_SCALE = 2.0**10
_LARGEST_SCALED = 2.0**15
"""Within float16, in which flashoptim stores the size of each group of 32 moments."""


class _ScaledMoments(flashoptim.FlashAdam):  # type: ignore[misc]
    """Below 1e-5 or so, those sizes underflow, and the steps come out several times off.

    A large model's gradients are that small. Adam takes the same step if the gradient and `eps`
    are scaled alike, so its moments can be kept a thousand times larger.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # In the group, it is saved with the moments that it applies to.
        super().add_param_group({"gradient_scale": _GRADIENT_SCALE} | param_group)

    def _do_step(self, grad: Tensor, hparams: dict[str, Any], **others: Any) -> None:
        scale = hparams.get("gradient_scale", 1.0)
        scaled = {name: hparams[name] * scale for name in self._scaled_settings}
        limit = _LARGEST_SCALED / scale
        grad = grad.clamp(-limit, limit).mul_(scale)
        super()._do_step(grad=grad, hparams=hparams | scaled, **others)


class FlashAdam(_ScaledMoments):
    _scaled_settings = ("eps", "weight_decay")  # Its decay is added to the gradient.


class FlashAdamW(_ScaledMoments, flashoptim.FlashAdamW):  # type: ignore[misc]
    _scaled_settings = ("eps",)


FlashSGD = flashoptim.FlashSGD
