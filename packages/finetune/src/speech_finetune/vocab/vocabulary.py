"""A model's tokenizers, together."""

from dataclasses import dataclass

from speech_finetune.vocab.chars import CharTokenizer
from speech_finetune.vocab.text import TextTokenizer
from speech_finetune.vocab.units import UnitTokenizer


@dataclass(frozen=True)
class Vocabulary:
    text: TextTokenizer
    units: UnitTokenizer | None
    """None for a model without a text-to-unit part."""
    chars: CharTokenizer | None
    """Only v2's text-to-unit part reads characters."""
    base_text: TextTokenizer | None = None
    """If a run has changed how `text` spells: the tokenizer for which `prepare` made durations."""
