"""How much of a GPU's memory a step takes, and may take. On other devices, nothing is counted."""

import torch

from speech_oomptimizer import parse_bytes

_USABLE_SHARE = 0.95
"""The rest is for batches on their way, for NCCL's buffers, and for the graphs themselves."""


def allowance(device: torch.device, limit: int | str | None) -> float:
    """Return the bytes that torch's allocator may hold. `limit` is the user's own, if any."""
    if device.type != "cuda":
        return float("inf")
    free, total = torch.cuda.mem_get_info(device)
    limits = [
        free + torch.cuda.memory_reserved(device),
        total * torch.cuda.get_per_process_memory_fraction(device),
        total if limit is None else parse_bytes(limit),
    ]
    return _USABLE_SHARE * min(limits)


def forget_peak(device: torch.device) -> None:
    """Also hand back what the allocator has cached, which would count towards the next peak."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def peak(device: torch.device) -> int:
    """Return the most bytes that the allocator has held since `forget_peak`."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
