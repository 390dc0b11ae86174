"""Learning rates that suit the width."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from speech_mup_shapes.attach import scaled_parameters
from speech_mup_shapes.errors import MupError
from speech_mup_shapes.record import Scaled

ALGORITHMS = ("adam", "adamw", "sgd")


def param_groups(
    model: nn.Module,
    algorithm: str = "adamw",
    *,
    lr: float,
    weight_decay: float = 0.0,
    groups: Iterable[Mapping[str, Any]] | None = None,
    scale_decay: bool = True,
) -> list[dict[str, Any]]:
    """Return the trained parameters in groups, each with its own `lr` and `weight_decay`.

    The decay is scaled against the rate, as in `mup`; `scale_decay=False` leaves it, as in NeMo.
    `groups` are your own, which are split further. Each one's unscaled part comes first.
    """
    if algorithm.lower() not in ALGORITHMS:
        raise MupError(f"algorithm is {algorithm!r}. Use {', '.join(ALGORITHMS)}.")
    scaled = {id(one.parameter): one for one in scaled_parameters(model).values()}
    everything = [{"params": [one.parameter for one in scaled.values()]}]
    result = []
    for place, group in enumerate(everything if groups is None else groups):
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        by_factor: dict[float, list[Tensor]] = {1.0: []}
        for parameter in members:
            if id(parameter) not in scaled:
                raise MupError(
                    f"groups[{place}] holds something that is not the model's parameter."
                )
            if parameter.requires_grad:
                factor = _rate_factor(scaled[id(parameter)], algorithm.lower())
                by_factor.setdefault(factor, []).append(parameter)
        for factor, parameters in by_factor.items():
            decay = group.get("weight_decay", weight_decay) / (factor if scale_decay else 1)
            rates = {"lr": group.get("lr", lr) * factor, "weight_decay": decay}
            if parameters:
                result.append({**group, "params": parameters, **rates})
    return result


def _rate_factor(scaled: Scaled, algorithm: str) -> float:
    match scaled.multipliers:
        case [outputs, inputs]:
            return outputs / inputs if algorithm == "sgd" else 1 / inputs
        case [width] if algorithm == "sgd":
            return width
    return 1.0
