"""Fetching a tensor from a GPU without making the host wait for it."""

import torch
from torch import Tensor


class HostCopy:
    """Made in one step and read in the next, it has long since arrived."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
