"""Keeping padded positions out of every result."""

from fairseq2.models.transformer import SDPA, AttentionBiasCache
from fairseq2.nn import BatchLayout
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention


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


class PaddedSDPA(SDPA):
    """Attention over rows that are padded on the right.

    fairseq2's `TorchSDPA` builds its mask row by row, and can mask every key of a padded query.
    """

    def __init__(self, *, causal: bool, dropout: float) -> None:
        super().__init__()
        self.causal = causal
        self.dropout = dropout

    def forward(
        self,
        q: Tensor,
        q_layout: BatchLayout,
        k: Tensor,
        k_layout: BatchLayout,
        v: Tensor,
        bias_cache: AttentionBiasCache,
        *,
        needs_weights: bool = False,
    ) -> tuple[Tensor, None]:
        """All tensors are (batch, time, heads, head width)."""
        if self.causal and q.size(1) not in (1, k.size(1)):
            raise ValueError("With cached keys, decode one position at a time.")
        # A causal query never reaches the padding, which lies to its right.
        needs_mask = k_layout.padded and not self.causal
        output = scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=real_positions(k_layout)[:, None, None] if needs_mask else None,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal and q.size(1) > 1,
        )
        return output.transpose(1, 2), None
