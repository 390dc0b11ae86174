"""Subwords spelled out as characters, for v2's unit model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from speech_finetune.vocab.text import UNK_ID, TextTokenizer, parse_sentencepiece

SPACE = "▁"


@dataclass(frozen=True)
class CharTokenizer:
    ids: Mapping[str, int]
    unknown_id: int
    """For a character that `ids` lacks. Meta and transformers choose differently."""
    model: bytes | None = None
    """The SentencePiece file behind `ids`. A transformers folder has none."""

    @classmethod
    def from_sentencepiece(cls, model: bytes) -> "CharTokenizer":
        processor = parse_sentencepiece(model)
        ids = {processor.id_to_piece(i): i for i in range(processor.get_piece_size())}
        return cls(ids, processor.unk_id(), model)

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=0) + 1

    def spell(self, target_ids: Sequence[int], text: TextTokenizer) -> tuple[list[int], list[int]]:
        """Return the character ids of a target, and how many belong to each decoder output.

        The outputs that predict the language and the final eos get none.
        """
        pieces = [None if i == UNK_ID else text.piece(i) for i in target_ids[2:-1]]
        char_ids: list[int] = []
        counts: list[int] = []
        previous = None
        for piece in pieces:
            # The released model marks an unknown piece with the *text* table's unk id.
            spelled = [self.ids.get(c, self.unknown_id) for c in piece] if piece else [UNK_ID]
            char_ids += spelled
            counts.append(len(spelled))
            if piece and _is_punctuation(previous) and piece[0] == SPACE and len(piece) > 1:
                # The pause after a punctuation mark belongs to the mark.
                counts[-2] += 1
                counts[-1] -= 1
            previous = piece
        return char_ids, [0, *counts, 0]


def _is_punctuation(piece: str | None) -> bool:
    return piece is not None and len(piece) == 1 and piece != SPACE and not piece.isalnum()
