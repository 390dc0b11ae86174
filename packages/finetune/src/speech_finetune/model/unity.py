"""The whole model."""

import copy
from typing import NamedTuple

import torch
from fairseq2.nn import BatchLayout, IncrementalStateBag
from torch import Tensor, nn

from speech_finetune.model.adaptor import AdaptedEncoder
from speech_finetune.model.architecture import FRAMES_PER_POSITION, Architecture
from speech_finetune.model.blocks import Blocks
from speech_finetune.model.conformer import build_frontend
from speech_finetune.model.dropout import Dropout
from speech_finetune.model.nar_t2u import NonAutoregressiveT2U
from speech_finetune.model.packing import Packed
from speech_finetune.model.t2u import AutoregressiveT2U
from speech_finetune.vocab import text

SPEECH_ENCODER_PARTS = ("speech_encoder_frontend", "speech_encoder")
TEXT_ENCODER_PARTS = ("text_encoder_frontend", "text_encoder")
TEXT_DECODER_PARTS = ("text_decoder_frontend", "text_decoder", "final_proj")
SPEECH_TO_TEXT_PARTS = (*SPEECH_ENCODER_PARTS, *TEXT_DECODER_PARTS)
T2U_PART = "t2u_model"


class SourceIds(NamedTuple):
    ids: Tensor
    """Packed."""
    lengths: list[int]


class UnitY(nn.Module):
    """A layout says how a tensor holds its sequences: packed, or padded on the right."""

    t2u_model: AutoregressiveT2U | NonAutoregressiveT2U

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        blocks = Blocks(architecture.model_dim, architecture.width_multiplier)
        embedding = blocks.embedding(architecture.text_vocab_size, text.PAD_ID)
        positions = blocks.positions(
            architecture.text_max_seq_len, architecture.text_first_position
        )
        dropout = architecture.text_dropout

        self.speech_encoder_frontend = build_frontend(architecture)
        self.speech_encoder = AdaptedEncoder(architecture, blocks)
        if architecture.has_text_encoder:
            source_embedding = (
                embedding if architecture.tie_text_encoder else copy.deepcopy(embedding)
            )
            self.text_encoder_frontend = blocks.frontend(source_embedding, positions, dropout)
            self.text_encoder = blocks.encoder(
                architecture.text_encoder_layers,
                architecture.text_encoder_heads,
                architecture.text_encoder_ffn_dim,
                dropout,
            )
        self.text_decoder_frontend = blocks.frontend(embedding, positions, dropout)
        self.text_decoder = blocks.decoder(
            architecture.text_decoder_layers,
            architecture.text_decoder_heads,
            architecture.text_decoder_ffn_dim,
            dropout,
        )
        self.final_proj = blocks.projection(embedding, tied=architecture.tie_text_projection)
        if architecture.has_t2u:
            t2u = AutoregressiveT2U if architecture.version == "v1" else NonAutoregressiveT2U
            self.t2u_model = t2u(architecture, blocks)
        for part in self.modules():
            if type(part) is nn.Dropout:
                part.__class__ = Dropout

    def embed_speech(self, features: Tensor, frames: list[int]) -> tuple[Tensor, Packed]:
        """From filterbanks of (batch, frames, 80) to the Conformer's input."""
        layout = Packed([count // FRAMES_PER_POSITION for count in frames], features.device)
        whole = features[:, : layout.max_seq_len * FRAMES_PER_POSITION]
        stacked = whole.reshape(len(frames), layout.max_seq_len, -1)
        seqs, _ = self.speech_encoder_frontend(layout.pack(stacked), layout)
        return seqs, layout

    def encode_packed(self, features: Tensor, frames: list[int]) -> tuple[Tensor, Packed]:
        seqs, layout = self.speech_encoder(*self.embed_speech(features, frames))
        return seqs, layout

    def encode_sources(
        self, features: Tensor, frames: list[int], texts: SourceIds | None = None
    ) -> tuple[Tensor, Packed]:
        """The recordings, and after them the texts."""
        if texts is None:
            return self.encode_packed(features, frames)
        layout = Packed(texts.lengths, texts.ids.device)
        seqs = self.encode_text(texts.ids, layout)
        if not frames:
            return seqs, layout
        speech, first = self.encode_packed(features, frames)
        lengths = [*first.seq_lens, *texts.lengths]
        return torch.cat([speech, seqs.to(speech.dtype)]), Packed(lengths, seqs.device)

    def encode_text(self, ids: Tensor, layout: BatchLayout) -> Tensor:
        seqs, layout = self.text_encoder_frontend(ids, layout)
        return self.text_encoder(seqs, layout)

    def decode_text(
        self,
        ids: Tensor,
        layout: BatchLayout,
        encoded: Tensor,
        encoded_layout: BatchLayout,
        cache: IncrementalStateBag | None = None,
    ) -> Tensor:
        """Return a state for each of `ids`. `final_proj` turns it into the next id's logits."""
        seqs, layout = self.text_decoder_frontend(ids, layout, state_bag=cache)
        return self.text_decoder(seqs, layout, encoded, encoded_layout, state_bag=cache)

    def stacks(self) -> list[nn.ModuleList]:
        """The layers of each encoder and decoder."""
        return [part for part in self.modules() if isinstance(part, nn.ModuleList)]

    def layers(self) -> list[nn.Module]:
        """The repeated parts, which are recomputed, compiled and sharded one by one."""
        return [layer for stack in self.stacks() for layer in stack]

    def path(self, *, with_speech: bool = True, with_text: bool = False, with_t2u: bool) -> "UnitY":
        """The text decoder, and those encoders that are needed. They share this model's weights.

        Moving the result to a GPU leaves the other parts behind.
        """
        parts = SPEECH_ENCODER_PARTS * with_speech + TEXT_ENCODER_PARTS * with_text
        parts += TEXT_DECODER_PARTS + (T2U_PART,) * with_t2u
        path = copy.copy(self)
        path._modules = {name: self._modules[name] for name in parts}
        return path
