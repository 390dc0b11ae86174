"""Subwords spelled out as characters, for v2's unit model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from speech_finetune.vocab.text import SPACE, UNK_ID, TextTokenizer, parse_sentencepiece


class Spelling(NamedTuple):
    """Of one target, or of several, one after another."""

    ids: NDArray[np.int64]
    per_token: NDArray[np.int64]
    """How many characters belong to each of the text decoder's outputs."""
    durations: NDArray[np.int64] | None = None
    """How many units belong to each character."""


def joined(spellings: Sequence[Spelling]) -> Spelling:
    parts = zip(*spellings, strict=True)
    return Spelling(*(None if part[0] is None else np.concatenate(part) for part in parts))  # type: ignore[arg-type]


def letters_of(text: str, tokenizer: TextTokenizer | None) -> str:
    """The characters that get durations. A tokenizer made from scratch would only mark spaces."""
    if tokenizer is None:
        return "".join(SPACE + word for word in text.replace(SPACE, " ").split())
    return "".join(tokenizer.surfaces(text))


def durations_by_id(durations: Sequence[int], text: str, tokenizer: TextTokenizer) -> Sequence[int]:
    """A run of unknown letters is spelled with one id, which gets the durations of them all."""
    starts: list[int] = []
    count = 0
    for index, surface in zip(tokenizer.encode(text), tokenizer.surfaces(text), strict=True):
        starts += [count] if index == UNK_ID else range(count, count + len(surface))
        count += len(surface)
    return np.add.reduceat(durations, starts).tolist() if count == len(durations) else durations


def durations_as_respelled(durations: Sequence[int], before: str, after: str) -> Sequence[int]:
    """Move durations that were made for the letters `before` to the letters `after`.

    Letters that replace others share their units evenly, so the sum stays the same.
    """
    if len(durations) != len(before) or not after:
        return durations
    moved = [0] * len(after)
    for kind, start, end, first, last in SequenceMatcher(None, before, after, False).get_opcodes():
        if kind == "equal":
            for place, duration in enumerate(durations[start:end], first):
                moved[place] += duration
        else:
            places = range(first, last) or [max(0, first - 1)]
            share, rest = divmod(sum(durations[start:end]), len(places))
            for number, place in enumerate(places):
                moved[place] += share + (number < rest)
    return moved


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

    def spell(self, target_ids: Sequence[int], text: TextTokenizer) -> Spelling:
        """The outputs that predict the language and the final eos get no characters."""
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
        return Spelling(np.array(char_ids, np.int64), np.array([0, *counts, 0], np.int64))


def _is_punctuation(piece: str | None) -> bool:
    return piece is not None and len(piece) == 1 and piece != SPACE and not piece.isalnum()
