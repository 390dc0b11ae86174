"""Text output, by fairseq2's beam search."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from fairseq2.data.tokenizers import VocabularyInfo
from fairseq2.generation import SequenceGenerationError
from fairseq2.generation.beam_search import BeamSearchSeq2SeqGenerator
from fairseq2.models.seq2seq import Seq2SeqModel
from fairseq2.nn import BatchLayout, IncrementalState, IncrementalStateBag
from torch import Tensor

from speech_finetune.data.example import FRAMES_PER_SOURCE_ID
from speech_finetune.errors import FinetuneError
from speech_finetune.model.unity import SourceIds, UnitY
from speech_finetune.vocab.text import BOS_ID, EOS_ID, PAD_ID, UNK_ID

_PROMPT_LENGTH = 2


class Decoded(NamedTuple):
    ids: list[int]
    """Without the prompt and the final eos."""
    is_cut_off: bool


class _Beams(IncrementalState):
    """What each live hypothesis needs of its clip. The search reorders it with the key cache."""

    def __init__(self, encoded: Tensor, layout: BatchLayout, limits: Sequence[int]) -> None:
        self.encoded, self.layout, self.limits = encoded, layout, limits

    def reorder(self, new_order: Tensor) -> None:
        order = new_order.tolist()
        self.encoded = self.encoded.index_select(0, new_order)
        self.layout = BatchLayout.of(self.encoded, [self.layout.seq_lens[row] for row in order])
        self.limits = [self.limits[row] for row in order]

    def size_bytes(self) -> int:
        return self.encoded.nbytes

    def capacity_bytes(self) -> int:
        return self.size_bytes()


class _Search(Seq2SeqModel):
    """One batch, in the form that fairseq2's generators call."""

    def __init__(self, model: UnitY, beams: _Beams) -> None:
        super().__init__(model.architecture.max_frames, model.architecture.text_max_seq_len)
        self.model, self.beams = model, beams

    def forward(  # type: ignore[override]
        self,
        source: Tensor,
        source_layout: BatchLayout,
        ids: Tensor,
        layout: BatchLayout,
        *,
        state_bag: IncrementalStateBag,
    ) -> Tensor:
        beams = self.beams
        state_bag.set_state(self, beams)
        states = self.model.decode_text(ids, layout, beams.encoded, beams.layout, state_bag)
        logits: Tensor = self.model.final_proj(states)
        written = state_bag.step_nr + 1 - _PROMPT_LENGTH
        if full := [row for row, limit in enumerate(beams.limits) if written >= limit]:
            logits[full] = _only_eos(logits[full])
        return logits


def _only_eos(logits: Tensor) -> Tensor:
    """Keep eos as likely as it is, and give the rest to pad, which the search never picks."""
    forced = torch.full_like(logits, -torch.inf)
    forced[..., EOS_ID] = logits[..., EOS_ID]
    logits[..., EOS_ID] = -torch.inf
    forced[..., PAD_ID] = logits.logsumexp(dim=-1)
    return forced


@torch.inference_mode()
def decode(
    model: UnitY,
    features: Tensor,
    frames: list[int],
    prompts: Sequence[Sequence[int]],
    *,
    beam_size: int,
    max_ids: int | None = None,
    texts: SourceIds | None = None,
) -> list[Decoded]:
    """Each clip has a length limit of its own, since one for the batch would link their results."""
    architecture = model.architecture
    room = architecture.text_max_seq_len - _PROMPT_LENGTH - 1
    # 50 ids a second is far more than anyone says, even letter by letter.
    sizes = [*frames, *(FRAMES_PER_SOURCE_ID * n for n in (texts.lengths if texts else ()))]
    limits = [min(room, max_ids or size // 2 + 24) for size in sizes]
    encoded, layout = model.encode_padded(features, frames, texts)
    generator = BeamSearchSeq2SeqGenerator(
        _Search(model, _Beams(encoded, layout, limits)),
        VocabularyInfo(architecture.text_vocab_size, UNK_ID, BOS_ID, EOS_ID, PAD_ID),
        beam_size=beam_size,
        max_gen_len=(0, max(limits) + 1),
    )
    prompt_ids = torch.tensor(prompts, device=features.device)
    try:
        output = generator(encoded, layout, prompt_ids, BatchLayout.of(prompt_ids))
    except SequenceGenerationError as error:
        raise FinetuneError(
            "The model's output is not a number, so its weights are damaged. Use another copy."
        ) from error
    best = [hypotheses[0].seq[:-1].tolist() for hypotheses in output.hypotheses]
    return [Decoded(ids, len(ids) >= limit) for ids, limit in zip(best, limits, strict=True)]
