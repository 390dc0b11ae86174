"""The weights of a half-precision model, in full precision."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from speech_precision import flash, originals
from speech_precision.master_weights import MASTER
from speech_precision.names import HALF_DTYPES
from speech_precision.tensors import is_sharded


def float32_state_dict(
    module: nn.Module, optimizers: Optimizer | Iterable[Optimizer]
) -> dict[str, Any]:
    """Return `module.state_dict()` on the CPU, with each half-precision tensor in float32.

    A trained weight comes from its optimizer, small updates included. One that a plugin has cast
    and nothing has changed comes back as it was before. Sharded tensors stay sharded.
    """
    optimizers = [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)
    state: dict[str, Any] = module.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    exported = {}
    for tensor in set(tensors.values()):
        full = _full(tensor, optimizers) if tensor.dtype in HALF_DTYPES else tensor.detach()
        exported[tensor] = full if is_sharded(full) else full.cpu()
    state.update({name: exported[tensor] for name, tensor in tensors.items()})
    return state


def trained_value(parameter: Tensor, optimizer: Optimizer) -> Tensor | None:
    """The parameter in float32, if `optimizer` holds more of it than the parameter does."""
    if flash.is_flash(optimizer):
        return flash.corrected(optimizer, parameter)
    master: Tensor | None = optimizer.state.get(parameter, {}).get(MASTER)
    if master is None:
        return None
    full = originals.in_float32(parameter, master)
    # Where they agree, a checkpoint then stores the weight and its master as one.
    is_same = not is_sharded(full) and full.device == master.device and full.equal(master)
    return master if is_same else full


def _full(tensor: Tensor, optimizers: list[Optimizer]) -> Tensor:
    for optimizer in optimizers:
        if (trained := trained_value(tensor, optimizer)) is not None:
            return trained
    return originals.in_float32(tensor)
