"""What a run trains."""

from enum import Enum


class Mode(str, Enum):
    SPEECH_TO_TEXT = "SPEECH_TO_TEXT"
    TEXT_TO_SPEECH = "TEXT_TO_SPEECH"
    SPEECH_TO_SPEECH = "SPEECH_TO_SPEECH"

    @property
    def trains_text(self) -> bool:
        return self is not Mode.TEXT_TO_SPEECH

    @property
    def trains_units(self) -> bool:
        return self is not Mode.SPEECH_TO_TEXT
