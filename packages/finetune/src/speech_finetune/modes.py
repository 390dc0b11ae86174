"""What a run trains."""

from enum import Enum

from speech_finetune.errors import FinetuneError


class Mode(str, Enum):
    SPEECH_TO_TEXT = "SPEECH_TO_TEXT"
    TEXT_TO_SPEECH = "TEXT_TO_SPEECH"
    SPEECH_TO_SPEECH = "SPEECH_TO_SPEECH"
    TEXT_TO_TEXT = "TEXT_TO_TEXT"

    @property
    def trains_text(self) -> bool:
        return self is not Mode.TEXT_TO_SPEECH

    @property
    def trains_units(self) -> bool:
        return self in (Mode.TEXT_TO_SPEECH, Mode.SPEECH_TO_SPEECH)

    @property
    def needs_audio(self) -> bool:
        return self in (Mode.SPEECH_TO_TEXT, Mode.SPEECH_TO_SPEECH)


def mode_named(name: str) -> Mode:
    if name.upper() not in Mode.__members__:
        raise FinetuneError(f"mode is {name!r}. Use {', '.join(Mode.__members__)}.")
    return Mode(name.upper())
