"""Discrete speech units."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

BOS_ID, PAD_ID, EOS_ID, UNK_ID = range(4)
FIRST_UNIT_ID = 4


@dataclass(frozen=True)
class UnitTokenizer:
    num_units: int
    language_ids: Mapping[str, int]
    """The languages that have speech output. Only v1 uses the ids."""

    @classmethod
    def with_languages(cls, num_units: int, languages: Sequence[str]) -> "UnitTokenizer":
        # Meta's table lists the languages twice, each time followed by a mask symbol.
        # The second list is the one in use.
        first = FIRST_UNIT_ID + num_units + len(languages) + 1
        return cls(num_units, {language: first + i for i, language in enumerate(languages)})

    @property
    def size(self) -> int:
        """The fewest rows that an embedding table needs."""
        return max([FIRST_UNIT_ID + self.num_units - 1, *self.language_ids.values()]) + 1

    def encode_target(self, units: Sequence[int], language: str) -> Sequence[int]:
        """The sequence that v1's autoregressive decoder learns."""
        ids = array("i", [EOS_ID, self.language_ids[language]])
        ids.frombytes((np.asarray(units, dtype=np.intc) + FIRST_UNIT_ID).tobytes())
        ids.append(EOS_ID)
        return ids
