"""v2's text-to-unit model: subword states are stretched to characters, and those to units."""

from typing import NamedTuple

import torch
from fairseq2.models.transformer import AttentionBiasCache
from fairseq2.nn import BatchLayout, Linear, SinusoidalPositionEncoder
from torch import Tensor, nn
from torch.nn.functional import relu

from speech_finetune.model.architecture import Architecture
from speech_finetune.model.blocks import UNIT_FIRST_POSITION, Blocks
from speech_finetune.model.padding import convolve, real_positions
from speech_finetune.model.scaling import scale_input
from speech_finetune.model.t2u import build_t2u_encoder
from speech_finetune.vocab import units


class UnitStates(NamedTuple):
    states: Tensor
    """(batch, units, width)"""
    layout: BatchLayout
    log_durations: Tensor
    """(batch, characters): the prediction of log(duration + 1)."""
    durations: Tensor
    """(batch, characters): the units per character that were used, 0 at padding."""


def stretch(seqs: Tensor, repeats: Tensor) -> tuple[Tensor, BatchLayout]:
    """Repeat each position of (batch, time, width) as often as (batch, time) says."""
    ends = repeats.cumsum(dim=1)
    lengths = ends[:, -1].tolist()
    steps = torch.arange(max(lengths), device=seqs.device).repeat(len(lengths), 1)
    origins = torch.searchsorted(ends, steps, right=True).clamp(max=seqs.size(1) - 1)
    stretched = seqs.take_along_dim(origins.unsqueeze(-1), dim=1)
    return stretched, BatchLayout.of(stretched, lengths)


class DurationPredictor(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        hidden, kernel_size = architecture.duration_hidden_dim, architecture.duration_kernel_size
        self.conv1 = nn.Sequential(
            nn.Conv1d(architecture.model_dim, hidden, kernel_size, padding="same"), nn.ReLU()
        )
        self.ln1 = nn.LayerNorm(hidden)
        self.conv2 = nn.Sequential(
            nn.Conv1d(hidden, hidden, kernel_size, padding="same"), nn.ReLU()
        )
        self.ln2 = nn.LayerNorm(hidden)
        self.proj = Linear(hidden, 1, bias=True)
        scale_input(self.proj, 1 / architecture.width_multiplier)
        self.dropout = nn.Dropout(architecture.duration_dropout)

    def forward(self, seqs: Tensor, layout: BatchLayout) -> Tensor:
        for conv, norm in (self.conv1, self.ln1), (self.conv2, self.ln2):
            seqs = self.dropout(norm(convolve(conv, seqs, layout)))
        return self.proj(seqs).squeeze(-1)


class Upsampler(nn.Module):
    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        self.pos_emb_alpha = nn.Parameter(torch.ones(1))
        self.pos_emb_alpha_char = nn.Parameter(torch.ones(1))
        # No unit is ever embedded; the table is here because the projection is tied to it.
        self.embed = blocks.embedding(architecture.unit_vocab_size, units.PAD_ID)
        self.embed_char = blocks.embedding(architecture.char_vocab_size, units.PAD_ID)
        self.unit_positions = blocks.positions(architecture.unit_max_seq_len, UNIT_FIRST_POSITION)
        self.char_positions = blocks.positions(architecture.char_max_seq_len, UNIT_FIRST_POSITION)
        self.variance_adaptor = nn.ModuleDict(
            {"duration_predictor": DurationPredictor(architecture)}
        )
        self.dropout = nn.Dropout(architecture.t2u_dropout)
        self.scale = blocks.embedding_scale

    def forward(
        self, seqs: Tensor, char_ids: Tensor, chars_per_token: Tensor, durations: Tensor | None
    ) -> UnitStates:
        chars, layout = stretch(seqs, chars_per_token)
        chars = chars + self.pos_emb_alpha_char * _table(self.char_positions, chars, layout)
        chars = chars + self.scale * self.embed_char(char_ids)
        log_durations = self.variance_adaptor["duration_predictor"](chars, layout)
        if durations is None:
            durations = log_durations.float().expm1().round().long().clamp(min=1)
        durations = durations * real_positions(layout)
        seqs, layout = stretch(chars, durations)
        seqs = seqs + self.pos_emb_alpha * _table(self.unit_positions, seqs, layout)
        return UnitStates(self.dropout(seqs), layout, log_durations, durations)


def _table(positions: SinusoidalPositionEncoder, seqs: Tensor, layout: BatchLayout) -> Tensor:
    return positions(torch.zeros_like(seqs), layout)


class UnitDecoderLayer(nn.Module):
    """Self-attention and two convolutions, each normalised after its residual."""

    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        inner, kernel_size = architecture.t2u_conv_dim, architecture.t2u_conv_kernel_size
        self.self_attn = blocks.attention(architecture.t2u_decoder_heads, architecture.t2u_dropout)
        self.self_attn_dropout = nn.Dropout(architecture.t2u_dropout)
        self.self_attn_layer_norm = blocks.norm()
        self.conv1d = nn.ModuleDict(
            {
                "conv1": nn.Conv1d(blocks.width, inner, kernel_size, padding="same"),
                "conv2": nn.Conv1d(inner, blocks.width, kernel_size, padding="same"),
            }
        )
        self.conv1d_dropout = nn.Dropout(architecture.t2u_conv_dropout)
        self.conv1d_layer_norm = blocks.norm()

    def forward(self, seqs: Tensor, layout: BatchLayout) -> Tensor:
        attended = self.self_attn(seqs, layout, seqs, layout, seqs, AttentionBiasCache())
        seqs = self.self_attn_layer_norm(seqs + self.self_attn_dropout(attended))
        inner = relu(convolve(self.conv1d["conv1"], seqs, layout))
        convolved = convolve(self.conv1d["conv2"], inner, layout)
        return self.conv1d_layer_norm(seqs + self.conv1d_dropout(convolved))


class UnitDecoder(nn.Module):
    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            UnitDecoderLayer(architecture, blocks) for _ in range(architecture.t2u_decoder_layers)
        )
        self.layer_norm = blocks.norm()

    def forward(self, seqs: Tensor, layout: BatchLayout) -> Tensor:
        for layer in self.layers:
            seqs = layer(seqs, layout)
        return self.layer_norm(seqs)


class NonAutoregressiveT2U(nn.Module):
    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        self.encoder = build_t2u_encoder(architecture, blocks)
        self.decoder_frontend = Upsampler(architecture, blocks)
        self.decoder = UnitDecoder(architecture, blocks)
        self.final_proj = blocks.projection(
            self.decoder_frontend.embed, tied=architecture.tie_unit_projection
        )

    def forward(
        self,
        text_states: Tensor,
        text_layout: BatchLayout,
        char_ids: Tensor,
        chars_per_token: Tensor,
        durations: Tensor | None = None,
    ) -> UnitStates:
        """Return a state for each unit. `final_proj` turns it into that unit's logits.

        `char_ids` and `chars_per_token` are the padded results of `CharTokenizer.spell`.
        Without `durations`, the predicted ones are used.
        """
        encoded = self.encoder(text_states, text_layout)
        stretched: UnitStates = self.decoder_frontend(encoded, char_ids, chars_per_token, durations)
        return stretched._replace(states=self.decoder(stretched.states, stretched.layout))
