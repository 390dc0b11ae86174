"""The length adaptor, which shortens the Conformer's output for the text decoder."""

from fairseq2.models.transformer import AttentionBiasCache
from fairseq2.nn import BatchLayout, Linear
from torch import Tensor, nn
from torch.nn.functional import glu, pad, relu

from speech_finetune.model.architecture import Architecture
from speech_finetune.model.blocks import Blocks
from speech_finetune.model.conformer import build_conformer
from speech_finetune.model.padding import convolve


class AdaptorLayer(nn.Module):
    """A Transformer layer whose input and residual are each pooled by a strided convolution."""

    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        self.kernel_size = architecture.adaptor_kernel_size
        self.stride = architecture.adaptor_stride
        self.residual_layer_norm = blocks.norm()
        self.residual_conv = self._pooling(blocks.width)
        self.self_attn_layer_norm = blocks.norm()
        self.self_attn_conv = self._pooling(blocks.width)
        self.self_attn = blocks.attention(architecture.speech_heads, architecture.adaptor_dropout)
        self.ffn_layer_norm = blocks.norm()
        self.ffn = blocks.feed_forward(architecture.speech_ffn_dim)
        self.dropout = nn.Dropout(architecture.adaptor_dropout)

    def _pooling(self, width: int) -> nn.Conv1d:
        return nn.Conv1d(width, 2 * width, self.kernel_size, self.stride, self.kernel_size // 2)

    def _pooled_length(self, length: int) -> int:
        return (length - self.kernel_size % 2) // self.stride + 1

    def _pool(self, conv: nn.Conv1d, seqs: Tensor, layout: BatchLayout) -> Tensor:
        length = seqs.size(1)
        if length < self.kernel_size:
            # On so short an input, torch's bfloat16 kernel for CPUs returns garbage gradients.
            seqs = pad(seqs, (0, 0, 0, self.kernel_size - length))
            layout = BatchLayout.of(seqs, list(layout.seq_lens))
        return glu(convolve(conv, seqs, layout)[:, : self._pooled_length(length)])

    def forward(self, seqs: Tensor, layout: BatchLayout) -> tuple[Tensor, BatchLayout]:
        residual = self._pool(self.residual_conv, self.residual_layer_norm(seqs), layout)
        pooled = self._pool(self.self_attn_conv, self.self_attn_layer_norm(seqs), layout)
        layout = BatchLayout.of(pooled, [self._pooled_length(n) for n in layout.seq_lens])
        attended = self.self_attn(pooled, layout, pooled, layout, pooled, AttentionBiasCache())
        seqs = residual + self.dropout(attended)
        return seqs + self.dropout(self.ffn(self.ffn_layer_norm(seqs))), layout


class AdaptedEncoder(nn.Module):
    """The Conformer (`inner`), followed by the adaptor."""

    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        self.inner = build_conformer(architecture, blocks)
        self.inner_layer_norm = blocks.norm()
        self.proj1 = Linear(blocks.width, architecture.adaptor_projection_dim, bias=True)
        self.proj2 = Linear(architecture.adaptor_projection_dim, blocks.width, bias=True)
        self.adaptor_layers = nn.ModuleList(
            AdaptorLayer(architecture, blocks) for _ in range(architecture.adaptor_layers)
        )
        self.layer_norm = blocks.norm()

    def forward(self, seqs: Tensor, layout: BatchLayout) -> tuple[Tensor, BatchLayout]:
        seqs = self.inner_layer_norm(self.inner(seqs, layout))
        seqs = seqs + 0.5 * self.proj2(relu(self.proj1(seqs)))
        for layer in self.adaptor_layers:
            seqs, layout = layer(seqs, layout)
        return self.layer_norm(seqs), layout
