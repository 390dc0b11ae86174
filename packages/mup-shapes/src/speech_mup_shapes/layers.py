"""The two places where muP changes the forward pass: the readout, and attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from speech_mup_shapes.errors import MupError
from speech_mup_shapes.record import keep_shape, kept_shapes

FORMAT_VERSION = 1
_METADATA_KEY = "mup"


def attention_scale(head_dim: int, base_head_dim: int = 64) -> float:
    """The factor for attention logits, in place of 1/sqrt(head_dim), which it equals at the base.

    The default gives NeMo's 8/head_dim.
    """
    if min(head_dim, base_head_dim) <= 0:
        raise MupError(f"The heads' widths are {head_dim} and {base_head_dim}. Make both above 0.")
    return math.sqrt(base_head_dim) / head_dim


class Readout(nn.Module):
    """Divides its input by the width's multiplier.

    It is the one module of ours that a model has before it gets its shapes. So it also notices when
    a checkpoint is loaded, and carries the model's shapes in a state dict's metadata.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, *args: Any, output_mult: float = 1.0, readout_zero_init: bool = False, **kwargs: Any
    ) -> None:
        self.output_mult, self.readout_zero_init = output_mult, readout_zero_init
        self.was_loaded = False
        self.carried: dict[str, Any] | None = None
        """Its own `name` in the model, and that model's `shapes`."""
        super().__init__(*args, **kwargs)

    def carry(self, name: str, shapes: dict[str, Any]) -> None:
        own = kept_shapes(self)["weight"]
        self.carried = {
            "format_version": FORMAT_VERSION,
            "name": name,
            "own": own,
            "shapes": shapes,
        }

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.readout_zero_init:
            for parameter in self.parameters():
                nn.init.zeros_(parameter)

    def width_mult(self) -> float:
        if self.carried is None:
            raise MupError(
                f"This {type(self).__name__} has no base shape. Call set_base_shapes on the model."
            )
        base = self.carried["own"][1]
        return self.weight.shape[1] / base if base else 1.0

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input * (self.output_mult / self.width_mult()))
        return output

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.carried is not None and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]][_METADATA_KEY] = self.carried

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if (saved := metadata.get(_METADATA_KEY)) is not None:
            self._take_shapes(saved, f"{prefix}weight")
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        self.was_loaded = True  # Even without its own weight: the other layers' were loaded.

    def _take_shapes(self, saved: dict[str, Any], name: str) -> None:
        if saved["format_version"] != FORMAT_VERSION:
            raise MupError(
                f"The checkpoint's shapes have format_version {saved['format_version']!r}, and "
                f"this release reads {FORMAT_VERSION}. Upgrade speech-mup-shapes."
            )
        if self.carried is None:
            self.carried = saved
            keep_shape(self, "weight", saved["own"])
        self.require_base(saved["own"], name)

    def require_base(self, other: list[int | None], name: str) -> None:
        if self.carried is not None and self.carried["own"] != other:
            raise MupError(
                f"{name} has the base shape {self.carried['own']} already, and {other} would make "
                "it compute something else. Use the shape file that its weights were trained with."
            )


class MuReadout(Readout, nn.Linear):  # type: ignore[misc]
    """An output layer, in place of `nn.Linear`. It also takes `output_mult`, a factor on its input
    that can be tuned, and `readout_zero_init`.
    """


class MuConv1dReadout(Readout, nn.Conv1d):
    """As `MuReadout`, in place of `nn.Conv1d`."""


class MuSharedReadout(MuReadout):
    """A readout that is tied to an embedding's `weight`, and leaves its initialisation alone."""

    def __init__(self, weight: nn.Parameter, bias: bool = True, *, output_mult: float = 1.0):
        if not (isinstance(weight, nn.Parameter) and weight.dim() == 2):
            raise MupError("MuSharedReadout takes an embedding's weight. Pass `embedding.weight`.")
        rows, width = weight.shape
        super().__init__(width, rows, bias=False, device="meta", output_mult=output_mult)
        self.weight = weight
        if bias:
            self.bias = nn.Parameter(torch.zeros(rows, device=weight.device, dtype=weight.dtype))

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)
