"""Giving a model its base shapes, and reading them back."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from speech_mup_shapes.errors import MupError, listed
from speech_mup_shapes.layers import Readout
from speech_mup_shapes.names import (
    joined,
    modules_of,
    owned_parameters,
    parameters_of,
    require_same_names,
)
from speech_mup_shapes.record import Scaled, keep_shape, kept_shapes
from speech_mup_shapes.shape_files import BaseShapes, load_base_shapes
from speech_mup_shapes.shapes import make_base_shapes

_IS_RESCALED = "_mup_is_rescaled"
Base = str | os.PathLike[str] | Mapping[str, Sequence[int | None]] | nn.Module


def set_base_shapes(
    model: nn.Module,
    base: Base,
    rescale_params: bool = True,
    delta: nn.Module | None = None,
    *,
    exempt: Collection[str] = (),
) -> nn.Module:
    """Give `model` the shapes in `base`: a file, `make_base_shapes`' result, or the base model.

    `rescale_params` turns torch's default initialisation into muP's. That happens once, and not to
    weights from `load_state_dict`. `exempt` names modules that look like readouts, but that the
    model scales itself.
    """
    parameters = parameters_of(model)
    shapes = _shapes_from(base, model if delta is None else delta, parameters)
    origin = os.fspath(base) if isinstance(base, str | os.PathLike) else "the base"
    require_same_names(parameters, shapes, "the model", origin)
    _require_usable(shapes, parameters, origin)
    by_identity = {id(parameters[name]): shape for name, shape in shapes.items()}
    modules = dict(modules_of(model))
    _require_scaled_readouts(modules, by_identity, [exempt] if isinstance(exempt, str) else exempt)
    readouts = {name: module for name, module in modules.items() if isinstance(module, Readout)}
    for name, readout in readouts.items():
        if readout.was_loaded:
            readout.require_base(by_identity[id(readout.weight)], joined(name, "weight"))

    for _, module, name, parameter in owned_parameters(model):
        keep_shape(module, name, by_identity[id(parameter)])
    for name, readout in readouts.items():
        readout.carry(name, shapes)
    if rescale_params and not any(readout.was_loaded for readout in readouts.values()):
        _rescale_default_init(model)
    mark_initialized(model)
    return model


def get_base_shapes(model: nn.Module) -> BaseShapes:
    """Return what `set_base_shapes`, or a checkpoint, has given `model`."""
    return {name: list(one.base_shape) for name, one in scaled_parameters(model).items()}


def has_base_shapes(model: nn.Module) -> bool:
    return any(kept_shapes(module) for module in model.modules())


def scaled_parameters(model: nn.Module) -> dict[str, Scaled]:
    """Under their first names. Shapes that came in a checkpoint are known only to the readout."""
    known: BaseShapes = {}
    for name, module in modules_of(model):
        if isinstance(module, Readout) and module.carried and name.endswith(module.carried["name"]):
            root = name.removesuffix(module.carried["name"]).rstrip(".")
            known |= {joined(root, key): shape for key, shape in module.carried["shapes"].items()}
    for full_name, module, name, _ in owned_parameters(model):
        if name in kept_shapes(module):
            known[full_name] = kept_shapes(module)[name]
    parameters = parameters_of(model)
    if missing := [name for name in parameters if name not in known]:
        raise MupError(
            f"There is no base shape for {listed(missing)}. Call set_base_shapes on the whole "
            "model, once it has all its parameters."
        )
    return {name: Scaled(parameter, known[name]) for name, parameter in parameters.items()}


def mark_initialized(model: nn.Module) -> None:
    """Parameters on the meta device get their values later, and may be rescaled then."""
    for _, module, _, parameter in owned_parameters(model):
        if not parameter.is_meta:
            vars(module)[_IS_RESCALED] = True


def _shapes_from(base: Base, delta: nn.Module, names: Collection[str]) -> BaseShapes:
    if isinstance(base, nn.Module):
        return make_base_shapes(base, delta)
    if isinstance(base, str | os.PathLike):
        base = load_base_shapes(base)
    if not isinstance(base, Mapping):
        raise MupError(f"The base is {base!r:.60}. Pass a shape file, shapes, or the base model.")
    # `mup` keeps the prefix of a model that was wrapped in DDP.
    is_wrapped = all(key.startswith("module.") and key not in names for key in base)
    return {k.removeprefix("module.") if is_wrapped else k: list(v) for k, v in base.items()}


def _require_usable(shapes: BaseShapes, parameters: dict[str, nn.Parameter], origin: str) -> None:
    for name, shape in shapes.items():
        is_sizes = all(size is None or (type(size) is int and size > 0) for size in shape)
        if not is_sizes or len(shape) != parameters[name].dim():
            raise MupError(
                f"{name} is {list(parameters[name].shape)}, but {origin} has {shape} for it. "
                "Make the shapes again, from this model's code."
            )
        if sum(map(bool, shape)) > 2:
            raise MupError(
                f"{name} grows along more than two axes ({shape}), and muP has no rule for that. "
                "Keep one of them fixed, such as the number of heads."
            )
    if not any(map(any, shapes.values())):
        raise MupError(f"No axis grows in {origin}. Make the shapes with a wider delta model.")


def _require_scaled_readouts(
    modules: dict[str, nn.Module], shapes: dict[int, list[int | None]], exempt: Collection[str]
) -> None:
    if unknown := [name for name in exempt if name not in modules]:
        raise MupError(f"exempt: the model has no module {listed(unknown)}. Correct the name.")
    unscaled = []
    for name, module in modules.items():
        shape = shapes.get(id(module._parameters.get("weight")), [])
        # Other libraries' linear layers need not derive from torch's.
        is_linear = any(word in type(module).__name__ for word in ("Linear", "Projection"))
        if len(shape) >= 2 and (is_linear or isinstance(module, nn.Linear | _ConvNd)):
            inputs = _input_axis(module)
            is_scaled = isinstance(module, Readout) or name in exempt
            if shape[inputs] and not shape[1 - inputs] and not is_scaled:
                unscaled.append(joined(name, "weight"))
    if unscaled:
        raise MupError(
            f"{listed(unscaled)} maps the width to a fixed size, so it is a readout, but it is "
            "unscaled. Use MuReadout, MuSharedReadout or MuConv1dReadout. If its output should "
            "grow too, widen that in the delta model; if you scale it yourself, name it in exempt."
        )


def _input_axis(module: nn.Module) -> int:
    return 0 if getattr(module, "transposed", False) else 1


@torch.no_grad()
def _rescale_default_init(model: nn.Module) -> None:
    """torch shrinks biases and readouts as their input grows. Under muP they keep their size."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    for module in model.modules():
        shape = kept_shapes(module).get("weight")
        if isinstance(module, nn.Linear | _ConvNd) and shape and _IS_RESCALED not in vars(module):
            # Axis 1 is the one that torch's initialisation looks at, transposed or not.
            factor = Scaled(module._parameters["weight"], shape).multiplier_on(1) ** 0.5  # type: ignore[arg-type]
            for name, parameter in module.named_parameters(recurse=False):
                if owners[id(parameter)] == 1 and (name == "bias" or isinstance(module, Readout)):
                    parameter.mul_(factor)
