"""Telling kinds of tensor apart."""

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. That class has moved between releases, and some builds lack it."""
    return hasattr(tensor, "device_mesh")


def has_values(tensor: Tensor) -> bool:
    """False for meta, fake, lazy and sharded tensors, whose values cannot simply be read."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
