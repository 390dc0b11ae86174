"""What the CPU's kernels hold besides their results, which fake tensors do not show."""

from typing import Any

import torch
from torch._ops import OpOverload

from speech_oomptimizer.meters.allocations import growth_during, profiler_is_running

aten = torch.ops.aten
_MATRIX_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm
_SIDE = 512
_MOST_PADDING_BYTES = 4096


def cpu_emulates_bfloat16() -> bool:
    """Whether a bfloat16 product is first made in float32, as with AVX-512 before Cooper Lake.

    That depends on the CPU, on torch's build and on oneDNN's settings, so one product is measured.
    """
    if profiler_is_running():
        return False

    factor = torch.ones(_SIDE, 16, dtype=torch.bfloat16, device="cpu")

    def multiply() -> None:
        torch.mm(factor, factor.T)

    in_both_types = _SIDE**2 * (torch.bfloat16.itemsize + torch.float32.itemsize)
    return 0 <= max(growth_during(multiply, "cpu").values()) - in_both_types < _MOST_PADDING_BYTES


def scratch_bytes(operator: OpOverload, args: Any, result: Any, *, emulates_bfloat16: bool) -> int:
    # A convolution holds its input, weight and output a second time, in another layout.
    if operator is aten.convolution.default:
        return sum(tensor.nbytes for tensor in (*args[:2], result))
    if operator is aten.convolution_backward.default:
        return sum(tensor.nbytes for tensor in args[:3])
    is_product = operator.overloadpacket in _MATRIX_PRODUCTS
    if emulates_bfloat16 and is_product and result.dtype == torch.bfloat16:
        # Of a batch of matrices, each thread works on one at a time.
        at_once = min(result.shape[:-2].numel(), torch.get_num_threads())
        return int(at_once * result.shape[-2:].numel() * torch.float32.itemsize)
    return 0
