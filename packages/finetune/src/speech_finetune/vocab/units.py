"""Discrete speech units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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

    def encode_target(self, units: Sequence[int], language: str) -> list[int]:
        """The sequence that v1's autoregressive decoder learns."""
        ids = (FIRST_UNIT_ID + unit for unit in units)
        return [EOS_ID, self.language_ids[language], *ids, EOS_ID]
