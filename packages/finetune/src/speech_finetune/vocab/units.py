"""Discrete speech units."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

BOS_ID, PAD_ID, EOS_ID, UNK_ID = range(4)
FIRST_UNIT_ID = 4
METAS_UNIT_COUNT = 10000
UNIT_SET = re.compile(r"[1-9][0-9]{0,4}-\w{1,40}")
"""The name of units other than Meta's: their number, and what tells them from others as many."""


@dataclass(frozen=True)
class UnitTokenizer:
    num_units: int
    language_ids: Mapping[str, int]
    """The languages that have speech output. Only v1 uses the ids."""
    unit_set: str = ""
    """Empty for the units that came with the model."""

    @classmethod
    def with_languages(
        cls, num_units: int, languages: Sequence[str], unit_set: str = ""
    ) -> "UnitTokenizer":
        # Meta's table lists the languages twice, each time followed by a mask symbol.
        # The second list is the one in use.
        first = FIRST_UNIT_ID + num_units + len(languages) + 1
        ids = {language: first + i for i, language in enumerate(languages)}
        return cls(num_units, ids, unit_set)

    @property
    def size(self) -> int:
        """The fewest rows that an embedding table needs."""
        return max([FIRST_UNIT_ID + self.num_units - 1, *self.language_ids.values()]) + 1

    @property
    def are_metas(self) -> bool:
        return self.num_units == METAS_UNIT_COUNT and not self.unit_set

    def encode(self, units: Sequence[int]) -> "array[int]":
        """What v2 learns."""
        return array("i", (np.asarray(units, dtype=np.intc) + FIRST_UNIT_ID).tobytes())

    def prompt(self, language: str) -> list[int]:
        return [EOS_ID, self.language_ids[language]]

    def encode_target(self, units: Sequence[int], language: str) -> Sequence[int]:
        """The sequence that v1's autoregressive decoder learns."""
        return array("i", self.prompt(language)) + self.encode(units) + array("i", [EOS_ID])

    def decode(self, ids: Iterable[int]) -> list[int]:
        """Without control symbols and tags."""
        units = (index - FIRST_UNIT_ID for index in ids)
        return [unit for unit in units if 0 <= unit < self.num_units]


def count_of(unit_set: str) -> int:
    return int(unit_set.partition("-")[0]) if unit_set else METAS_UNIT_COUNT


def without_repeats(units: Iterable[int]) -> list[int]:
    return [unit for unit, _ in groupby(units)]
