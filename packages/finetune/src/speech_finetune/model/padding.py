"""Keeping padded positions out of every result."""

from fairseq2.nn import BatchLayout
from torch import Tensor
from torch.nn import Module


def real_positions(layout: BatchLayout) -> Tensor:
    """(batch, width), true inside each row's length."""
    return layout.position_indices >= 0


def zero_padding(seqs: Tensor, layout: BatchLayout) -> Tensor:
    if not layout.padded:
        return seqs
    return seqs.masked_fill(~real_positions(layout).unsqueeze(-1), 0.0)


def convolve(conv: Module, seqs: Tensor, layout: BatchLayout) -> Tensor:
    """Apply a 1D convolution to (batch, time, channels). Each row sees zeros past its end."""
    output: Tensor = conv(zero_padding(seqs, layout).transpose(1, 2))
    return output.transpose(1, 2)
