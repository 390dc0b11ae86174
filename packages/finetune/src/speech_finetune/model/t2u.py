"""v1's text-to-unit model: an encoder-decoder over the text decoder's states."""

from fairseq2.models.transformer import StandardTransformerEncoder
from fairseq2.nn import BatchLayout, IncrementalStateBag
from torch import Tensor, nn

from speech_finetune.model.architecture import Architecture
from speech_finetune.model.blocks import UNIT_FIRST_POSITION, Blocks
from speech_finetune.vocab import units


def build_t2u_encoder(architecture: Architecture, blocks: Blocks) -> StandardTransformerEncoder:
    return blocks.encoder(
        architecture.t2u_encoder_layers,
        architecture.t2u_encoder_heads,
        architecture.t2u_encoder_ffn_dim,
        architecture.t2u_dropout,
    )


class AutoregressiveT2U(nn.Module):
    def __init__(self, architecture: Architecture, blocks: Blocks) -> None:
        super().__init__()
        embedding = blocks.embedding(architecture.unit_vocab_size, units.PAD_ID)
        positions = blocks.positions(architecture.unit_max_seq_len, UNIT_FIRST_POSITION)
        self.encoder = build_t2u_encoder(architecture, blocks)
        self.decoder_frontend = blocks.frontend(embedding, positions, architecture.t2u_dropout)
        self.decoder = blocks.decoder(
            architecture.t2u_decoder_layers,
            architecture.t2u_decoder_heads,
            architecture.t2u_decoder_ffn_dim,
            architecture.t2u_dropout,
        )
        self.final_proj = blocks.projection(embedding, tied=architecture.tie_unit_projection)

    def forward(
        self, text_states: Tensor, text_layout: BatchLayout, ids: Tensor, layout: BatchLayout
    ) -> Tensor:
        """Return a state for each of `ids`. `final_proj` turns it into the next unit's logits."""
        return self.decode(ids, layout, self.encoder(text_states, text_layout), text_layout)

    def decode(
        self,
        ids: Tensor,
        layout: BatchLayout,
        encoded: Tensor,
        encoded_layout: BatchLayout,
        cache: IncrementalStateBag | None = None,
    ) -> Tensor:
        seqs, layout = self.decoder_frontend(ids, layout, state_bag=cache)
        return self.decoder(seqs, layout, encoded, encoded_layout, state_bag=cache)
