"""Where base shapes are kept: on the module that owns each parameter, under its name there.

Tensors lose their attributes in `to_empty`, `deepcopy` and FSDP2. Modules keep theirs.
"""

from typing import NamedTuple

from torch import nn

from speech_mup_shapes.shape_files import BaseShape, BaseShapes

_ATTRIBUTE = "_mup_base_shapes"


def kept_shapes(module: nn.Module) -> BaseShapes:
    shapes: BaseShapes = vars(module).get(_ATTRIBUTE, {})
    return shapes


def keep_shape(module: nn.Module, name: str, shape: BaseShape) -> None:
    vars(module)[_ATTRIBUTE] = kept_shapes(module) | {name: list(shape)}


class Scaled(NamedTuple):
    parameter: nn.Parameter
    base_shape: BaseShape

    @property
    def multipliers(self) -> list[float]:
        """One for each axis that grows: none for a scalar, one for a vector, two for a matrix."""
        sizes = zip(self.parameter.shape, self.base_shape, strict=True)
        return [size / base for size, base in sizes if base]

    @property
    def deviation_factor(self) -> float:
        """A hidden matrix starts smaller as its input grows. All else keeps the base's size."""
        return self.multipliers[-1] ** -0.5 if len(self.multipliers) == 2 else 1.0

    def multiplier_on(self, axis: int) -> float:
        base = self.base_shape[axis]
        return self.parameter.shape[axis] / base if base else 1.0
