"""Keeping LoRA's frozen matrices in the dtype that autocast would give them at every step."""

import torch
from fairseq2.nn import Linear
from torch import nn


def cast_frozen_projections(model: nn.Module, device: str) -> None:
    """Call this under the run's autocast, if it has one. No result changes.

    Half their memory is saved, and the copies that a backward pass would need. The float32 values
    are lost, so this is only for runs that save no frozen weight.
    """
    if torch.is_autocast_enabled(device):
        for part in model.modules():
            if isinstance(part, Linear) and not part.weight.requires_grad:
                part.weight.data = part.weight.data.to(torch.get_autocast_dtype(device))
