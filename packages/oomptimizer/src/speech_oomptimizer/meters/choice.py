"""Choosing the device, its meter and its budget."""

import torch

from speech_oomptimizer.errors import OomptimizerError
from speech_oomptimizer.meters.allocations import require_free_profiler
from speech_oomptimizer.meters.cpu import CpuMeter, usable_host_bytes
from speech_oomptimizer.meters.cuda import CudaMeter, usable_cuda_bytes
from speech_oomptimizer.meters.dry import DryMeter
from speech_oomptimizer.meters.meter import Meter


def means_a_gpu(name: str | torch.device | None) -> bool:
    return torch.cuda.is_available() if name is None else str(name).startswith("cuda")


def choose_device(name: str | torch.device | None, *, dry_run: bool) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise OomptimizerError(f"The device is {name!r}. Use cpu, cuda or cuda:N.")
    # Autograd on fake CUDA tensors aborts the process where there is no driver.
    if device.type == "cpu" or dry_run:
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise OomptimizerError(
            f"The device is {device}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Use the device cpu, or estimate with a dry run."
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def build_meter(
    device: torch.device,
    limit: int | None,
    fraction: float,
    *,
    dry_run: bool,
    for_gpu: bool = False,
    sharers: int = 1,
) -> Meter:
    """Without a limit, all that is free counts. `sharers` processes divide a machine's memory."""
    if limit is None:
        is_cuda = device.type == "cuda"
        limit = usable_cuda_bytes(device) if is_cuda else usable_host_bytes() // sharers
    budget = max(1, int(limit * fraction))
    if dry_run:
        return DryMeter(device, budget, for_gpu=for_gpu)
    require_free_profiler()
    return CudaMeter(device, budget) if device.type == "cuda" else CpuMeter(device, budget)
