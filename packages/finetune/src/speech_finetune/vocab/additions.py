"""New languages and characters. They take the ids after the table's last, so none moves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from speech_finetune.vocab.pieces import keeping, with_characters
from speech_finetune.vocab.text import TextTokenizer


@dataclass(frozen=True)
class Additions:
    characters: str = ""
    languages: Mapping[str, str] = field(default_factory=dict)
    """Each new language, with the one that it starts from."""
    kept: str = ""
    """The characters that the tokenizer's normalisation is to leave as they are."""

    def __len__(self) -> int:
        """The number of new rows."""
        return len(self.characters) + len(self.languages)

    def extend(self, text: TextTokenizer, rows: int) -> TextTokenizer:
        """`rows` is the size of the model's table."""
        text = keeping(text, self.kept)
        model = with_characters(text, rows, self.characters) if self.characters else text.model
        first = rows + len(self.characters)
        tags = {language: first + place for place, language in enumerate(self.languages)}
        return TextTokenizer(model, text.language_ids | tags)
