"""Lets flashoptim's own kernels run on a CPU, under Triton's interpreter.

Only what asks for a GPU is replaced: CUDA checks, the processor count, autotuning, and the two
functions that the kernels take from NVIDIA's libdevice.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch


class _TorchWithCuda:
    cuda = SimpleNamespace(is_available=lambda: True)

    def __getattr__(self, name):
        return getattr(torch, name)


def _copysign(size, sign):
    import triton.language as tl

    return tl.where(sign < 0, -size, size)


def _power(base, exponent):
    def number(value):
        return value.handle.data.item() if hasattr(value, "handle") else value

    return number(base) ** number(exponent)


class _Scalar(np.ndarray):
    """The interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""

    def __int__(self):
        return int(self.item())


@contextmanager
def interpreted_flashoptim():
    from flashoptim import optimizers
    from triton.runtime import interpreter

    state = optimizers._MaybeQuantizedTensor
    set_data, make_handle = state.set_data, interpreter.TensorHandle.__init__

    def set_data_anywhere(self, data):
        with patch.object(torch.Tensor, "is_cuda", True):
            set_data(self, data)

    def make_convertible_handle(self, data, *arguments, **options):
        is_one = isinstance(data, np.ndarray) and data.shape == (1,)
        make_handle(self, data.view(_Scalar) if is_one else data, *arguments, **options)

    replacements = [
        (optimizers, "torch", _TorchWithCuda()),
        (optimizers, "_get_sm_count", lambda: 1),
        (optimizers, "libdevice", SimpleNamespace(copysign=_copysign, pow=_power)),
        (state, "set_data", set_data_anywhere),
        (interpreter.TensorHandle, "__init__", make_convertible_handle),
        *(
            (kernel, "configs", kernel.configs[-1:])
            for kernel in (optimizers._triton_quantize_kernel, optimizers._triton_dequantize_kernel)
        ),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        yield
