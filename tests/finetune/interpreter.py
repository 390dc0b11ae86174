"""Makes Triton's interpreter compute what a GPU would, and soon enough for tests.

It calls int() on arrays of one element, which NumPy 2.4 refuses. It truncates to bfloat16 where a
GPU rounds, and multiplies bfloat16 blocks as if they were integers.
"""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

ON_EACH_DEVICE = [
    pytest.param(
        "cpu",
        marks=pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU"),
    ),
    pytest.param("cuda", marks=pytest.mark.cuda),
]


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _rounded(values):
    return torch.from_numpy(values.copy()).bfloat16().view(torch.uint16).numpy()


@cache
def mend_interpreter():
    if not os.environ.get("TRITON_INTERPRET"):
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    patch_language, cast, dot = interpreter._patch_lang, builder.cast_impl, builder.create_dot
    launch, patched = interpreter.GridExecutor.__call__, {}
    # Two fifths of its time go to checks on integers that only a debugging build would act on.
    unchecked = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    interpreter.interpreter_builder.options = unchecked

    def patch_once(function):
        """Triton would search its whole language again at each call of a helper."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        """From 3.6 on, Triton takes its patches back after each launch."""
        if any(patched.values()):
            patched.clear()
        return launch(*arguments, **options)

    def as_float32(block):
        is_short = block.dtype.scalar == tl.bfloat16
        return handle(_widened(block.data), tl.float32) if is_short else block

    def cast_and_round(self, block, dtype):
        if dtype.scalar == tl.bfloat16 and block.dtype.scalar == tl.float32:
            return handle(_rounded(block.data), tl.bfloat16)
        return cast(self, as_float32(block), dtype)

    interpreter._patch_lang, builder.cast_impl = patch_once, cast_and_round
    interpreter.GridExecutor.__call__ = launch_afresh
    builder.create_dot = lambda self, a, b, *rest: dot(self, as_float32(a), as_float32(b), *rest)
