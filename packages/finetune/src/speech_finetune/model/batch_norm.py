"""BatchNorm whose statistics leave the padding out."""

from typing import Any

import torch
from torch import Tensor


def masked_batch_norm(norm: Any, seqs: Tensor, is_real: Tensor) -> Tensor:
    """Apply `norm` to (positions, channels) as if only the real positions were there.

    The others get zeros. With no real positions, the running statistics stay as they are.

    Args:
        norm: An `nn.BatchNorm1d` with a momentum.
        seqs: The input.
        is_real: For each position, whether it belongs to a clip.
    """
    is_real, values = is_real[:, None], seqs.float()
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        count = is_real.sum()
        mean = torch.where(is_real, values, 0).sum(0) / count.clamp(min=1)
        squares = torch.where(is_real, values - mean, 0).square().sum(0)
        variance = squares / count.clamp(min=1)
        with torch.no_grad():
            step = (count > 0).float() * norm.momentum
            norm.running_mean.lerp_(mean, step)
            norm.running_var.lerp_(squares / (count - 1).clamp(min=1), step)
            norm.num_batches_tracked.add_(count > 0)
    normalised = (values - mean) * (torch.rsqrt(variance + norm.eps) * norm.weight) + norm.bias
    return torch.where(is_real, normalised, 0).to(seqs.dtype)
