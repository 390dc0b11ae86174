"""The speech encoder up to the adaptor."""

from typing import cast

import torch
from fairseq2.models.conformer import ConformerBlock, ConformerConvolution
from fairseq2.models.transformer import (
    SDPA,
    IdentityBias,
    RelativePositionalEncoding,
    RelativePositionSDPA,
    ShawRelativePositionSDPA,
    StandardTransformerEncoder,
)
from fairseq2.models.wav2vec2 import Wav2Vec2FbankFeatureExtractor, Wav2Vec2Frontend
from fairseq2.nn import BatchLayout, Linear
from torch import Tensor, nn
from torch.nn.functional import glu, linear, silu

from speech_finetune.model.architecture import FBANK_BINS, FRAMES_PER_POSITION, Architecture
from speech_finetune.model.blocks import Blocks
from speech_finetune.model.padding import convolve, real_positions


class BatchNormConvolution(nn.Module):
    """v1's convolution module. Unlike fairseq2's, it keeps padding out of the statistics."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1, bias=False)
        self.depthwise_conv = nn.Conv1d(
            width, width, kernel_size, padding="same", groups=width, bias=False
        )
        self.batch_norm = nn.BatchNorm1d(width)
        self.pointwise_conv2 = nn.Conv1d(width, width, 1, bias=False)

    def forward(self, seqs: Tensor, layout: BatchLayout) -> Tensor:
        seqs = glu(linear(seqs, self.pointwise_conv1.weight.squeeze(-1)))
        seqs = convolve(self.depthwise_conv, seqs, layout)
        frames = self._normalize(seqs.flatten(0, 1), layout)
        return linear(silu(frames), self.pointwise_conv2.weight.squeeze(-1)).view(seqs.shape)

    def _normalize(self, frames: Tensor, layout: BatchLayout) -> Tensor:
        if not (self.batch_norm.training and layout.padded):
            return cast(Tensor, self.batch_norm(frames))
        # Sorting finds the real frames without the wait for the GPU that a boolean index costs.
        order = torch.argsort(~real_positions(layout).flatten(), stable=True)
        real = order[: sum(layout.seq_lens)]
        normalized = self.batch_norm(frames.index_select(0, real))
        return torch.zeros_like(frames).index_copy(0, real, normalized)


def build_frontend(architecture: Architecture) -> Wav2Vec2Frontend:
    feature_dim = FBANK_BINS * FRAMES_PER_POSITION
    frontend = Wav2Vec2Frontend(
        architecture.model_dim,
        feature_dim,
        Wav2Vec2FbankFeatureExtractor(FBANK_BINS, FRAMES_PER_POSITION),
        pos_encoder=None,
        dropout_p=architecture.speech_dropout,
    )
    if frontend.model_dim_proj is None:
        # fairseq2 leaves the projection out at a width of 160; transformers keeps it.
        frontend.model_dim_proj = Linear(feature_dim, architecture.model_dim, bias=True)
    return frontend


def build_conformer(architecture: Architecture, blocks: Blocks) -> StandardTransformerEncoder:
    width, heads = architecture.model_dim, architecture.speech_heads
    kernel_size = architecture.speech_conv_kernel_size
    positions = None
    if architecture.version == "v1":
        positions = RelativePositionalEncoding(width, architecture.speech_max_seq_len)

    def build_layer() -> ConformerBlock:
        sdpa: SDPA
        if positions is not None:
            sdpa = RelativePositionSDPA(width, heads, positions, IdentityBias())
            conv = cast(ConformerConvolution, BatchNormConvolution(width, kernel_size))
        else:
            sdpa = ShawRelativePositionSDPA(
                width,
                heads,
                IdentityBias(),
                architecture.shaw_max_left,
                max_rhs_rel_pos=architecture.shaw_max_right,
            )
            conv = ConformerConvolution(
                width, kernel_size, causal_depthwise_conv=True, norm_type="layer_norm"
            )
        return ConformerBlock(
            ffn1_layer_norm=blocks.norm(),
            ffn1=blocks.feed_forward(architecture.speech_ffn_dim, nn.SiLU()),
            self_attn_layer_norm=blocks.norm(),
            self_attn=blocks.attention_with(heads, sdpa),
            conv_layer_norm=blocks.norm(),
            conv=conv,
            ffn2_layer_norm=blocks.norm(),
            ffn2=blocks.feed_forward(architecture.speech_ffn_dim, nn.SiLU()),
            layer_norm=blocks.norm(),
            dropout_p=architecture.speech_dropout,
        )

    return StandardTransformerEncoder([build_layer() for _ in range(architecture.speech_layers)])
