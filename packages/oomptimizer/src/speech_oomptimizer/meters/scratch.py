"""What the CPU's kernels hold besides their results, which fake tensors do not show."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

from speech_oomptimizer.meters.allocations import growth_during, profiler_is_running

aten = torch.ops.aten
_MATRIX_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm
_HALF_TYPES = torch.bfloat16, torch.float16
_MOST_MEASURED_BYTES = 16 << 20
_MOST_MEASURED_MULTIPLICATIONS = 1 << 28
_SAMPLE_SIDE, _SAMPLE_DEPTH = 512, 16
_MOST_PADDING_BYTES = 4096


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def span(self) -> int:
        """The elements from the first to the last, with those that the strides skip."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum(max(size - 1, 0) * stride for size, stride in steps)

    def zeros(self) -> Tensor:
        flat = torch.zeros(self.span(), dtype=self.dtype, device="cpu")
        return flat.as_strided(self.shape, self.strides)


class Scratch:
    def __init__(self, *, for_gpu: bool) -> None:
        # An estimate for a GPU must not depend on the CPU that makes it.
        self._counts_products = not for_gpu and not profiler_is_running()
        # For one dry run only, since the number of threads may differ in the next.
        self._measure = cache(_measure_product)

    def bytes_of(self, operator: OpOverload, args: Any, result: Any) -> int:
        # A convolution holds its input, weight and output a second time, in another layout.
        if operator is aten.convolution.default:
            return sum(tensor.nbytes for tensor in (*args[:2], result))
        if operator is aten.convolution_backward.default:
            return sum(tensor.nbytes for tensor in args[:3])
        is_product = operator.overloadpacket in _MATRIX_PRODUCTS
        if self._counts_products and is_product and result.dtype in _HALF_TYPES:
            return self._of_half_product(operator.overloadpacket, args, result)
        return 0

    def _of_half_product(self, product: OpOverloadPacket, args: Any, result: Tensor) -> int:
        """It depends on the CPU, torch's build, the threads and the shapes, so it is measured."""
        left = _Operand((_SAMPLE_SIDE, _SAMPLE_DEPTH), (_SAMPLE_DEPTH, 1), result.dtype)
        right = _Operand(left.shape[::-1], left.strides[::-1], result.dtype)
        sample = self._measure(aten.mm, left, right)
        if not sample:  # These are torch's own loops, which are too slow to run for nothing.
            return 0

        operands = [_Operand(tuple(one.shape), one.stride(), one.dtype) for one in args]
        held = result.nbytes + sum(one.span() * one.dtype.itemsize for one in operands)
        multiplications = result.numel() * operands[-1].shape[-2]
        if held <= _MOST_MEASURED_BYTES and multiplications <= _MOST_MEASURED_MULTIPLICATIONS:
            return self._measure(product, *operands)

        is_made_in_float32 = 0 <= sample - _float32_bytes(_SAMPLE_SIDE**2) < _MOST_PADDING_BYTES
        if not is_made_in_float32:
            return sample
        # Of a batch of matrices, each thread works on one at a time.
        at_once = min(result.shape[:-2].numel(), torch.get_num_threads())
        return _float32_bytes(at_once * result.shape[-2:].numel())


def _float32_bytes(elements: int) -> int:
    return elements * torch.float32.itemsize


def _measure_product(product: OpOverloadPacket, *operands: _Operand) -> int:
    tensors = [operand.zeros() for operand in operands]
    result_bytes = 0

    def multiply() -> None:
        nonlocal result_bytes
        result_bytes = product(*tensors).nbytes

    peak = max(growth_during(multiply, "cpu").values())
    return peak - result_bytes
