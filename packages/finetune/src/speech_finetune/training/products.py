"""Faster matrix products on AMD's CPUs, where MKL leaves AVX-512 unused and oneDNN does not."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FEWEST_MULTIPLICATIONS = 1 << 23
"""Below this, building a kernel for each new shape costs more than it gains."""


def is_mkl_slow() -> bool:
    cpus = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpus.exists()
        and "AuthenticAMD" in cpus.read_text()
    )


@contextmanager
def products_by_onednn() -> Iterator[None]:
    """They are replaced below autograd, so the backward pass and recomputation get them too."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
        yield


def _suits(left: Tensor, right: Tensor) -> bool:
    return (
        left.dtype == right.dtype == torch.float32
        and left.dim() == right.dim() == 2
        and left.size(1) == len(right)
        and len(left) * right.numel() >= _FEWEST_MULTIPLICATIONS
        and (right.is_contiguous() or right.T.is_contiguous())
    )


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return product


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if not _suits(left, right):
        return torch.mm(left, right, out=left.new_empty(0))
    # oneDNN copies a transposed left side, so the sides swap if that copies less.
    if left.T.is_contiguous() and left.numel() > right.numel() + len(left) * right.size(1):
        return _product(right.T, left.T, None).T.contiguous()
    return _product(left, right, None)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    is_plain = not factors and bias.shape == right.shape[1:] and bias.is_contiguous()
    if is_plain and bias.dtype == left.dtype and _suits(left, right):
        return _product(left, right, bias)
    return torch.addmm(bias, left, right, **factors, out=left.new_empty(0))
