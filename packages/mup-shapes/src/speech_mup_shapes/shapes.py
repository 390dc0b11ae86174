"""Finding the axes that grow with the width, by comparing two models."""

import os

from torch import nn

from speech_mup_shapes.errors import MupError, listed
from speech_mup_shapes.names import parameters_of, require_same_names
from speech_mup_shapes.shape_files import BaseShapes, save_base_shapes


def make_base_shapes(
    base_model: nn.Module, delta_model: nn.Module, savefile: str | os.PathLike[str] | None = None
) -> BaseShapes:
    """Return, for each parameter, the base size of each axis that differs, and None for the rest.

    `delta_model` must differ in every width that is ever to change. Both may be on the meta device.
    """
    base, delta = parameters_of(base_model), parameters_of(delta_model)
    require_same_names(base, delta, "the base model", "the delta model")
    if uneven := [name for name in base if base[name].dim() != delta[name].dim()]:
        raise MupError(
            f"{listed(uneven)} has another number of axes in the delta model. Change only widths."
        )
    shapes: BaseShapes = {
        name: [a if a != b else None for a, b in zip(one.shape, delta[name].shape, strict=True)]
        for name, one in base.items()
    }
    if not any(map(any, shapes.values())):
        raise MupError(
            f"The base and delta models are identical in every shape ({listed(base)}), "
            "so nothing would scale. Make the delta model wider."
        )
    if savefile is not None:
        save_base_shapes(shapes, savefile)
    return shapes
