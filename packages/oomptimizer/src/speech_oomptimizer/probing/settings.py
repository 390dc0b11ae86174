"""How the run that is being sized will train."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision

Model = LightningModule | Callable[[], LightningModule]


@dataclass(frozen=True)
class Settings:
    device: torch.device
    memory_limit: int | None
    memory_fraction: float
    dry_run: bool
    precision: str | Precision
    gradient_clip_val: float | None
    simulate_ddp: bool
    for_gpu: bool = False
    """True also where a dry run on the CPU stands in for one."""
    strategy: str | None = None
    """Set in a process that is one rank of several."""
    world_size: int = 1
    ranks_on_node: int = 1
