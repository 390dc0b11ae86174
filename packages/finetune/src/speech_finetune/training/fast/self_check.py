"""Checking on the user's own device that Triton's kernels compile, and agree with torch's."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from speech_finetune.model.architecture import Architecture
from speech_finetune.model.blocks import Blocks
from speech_finetune.model.conformer import build_conformer
from speech_finetune.model.fixed_layout import FixedLayout, Layout
from speech_finetune.model.packing import Packed

_LENGTHS, _PADDING = [75, 12], 9
_TOLERANCE = 0.1
"""Rounding to bfloat16 moves a gradient by up to a percent, and a fault by about its own size."""


def kernels_agree(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> bool:
    """Take one Conformer layer forward and backward, with the kernels and without.

    Args:
        architecture: The run's, so that the kernels compiled here are those that it needs.
        device: Where to run.
        dtype: That of the run's matrix products.
    """
    one_layer = replace(architecture, speech_layers=1).with_dropout(0.0)
    size = sum(_LENGTHS)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layer = build_conformer(one_layer, Blocks(one_layer.model_dim)).to(device)
        seqs, of_output = torch.randn(2, size, one_layer.model_dim).to(device)
    fixed = FixedLayout(torch.tensor(_LENGTHS, device=device), size + _PADDING, max(_LENGTHS))
    ours = _results(layer, pad(seqs, (0, 0, 0, _PADDING)), fixed, of_output, dtype)
    wanted = _results(layer, seqs, Packed(_LENGTHS, device), of_output, dtype)
    pairs = zip(ours, wanted, strict=True)
    return all((one - other).norm() <= _TOLERANCE * other.norm() for one, other in pairs)


def _results(
    layer: nn.Module, seqs: Tensor, layout: Layout, of_output: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    with torch.autocast(seqs.device.type, dtype, enabled=dtype != torch.float32):
        output = layer(seqs, layout)[: len(of_output)].float()
    # Some biases have no true gradient, and get only rounding errors.
    matrices = [parameter for parameter in layer.parameters() if parameter.dim() > 1]
    return [output.detach(), *torch.autograd.grad(output, matrices, of_output)]
