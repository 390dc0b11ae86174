"""How much a batch holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchCounts:
    """One rank's batch. Leave at 0 what you do not know."""

    samples: int
    audio_seconds: float = 0.0
    """Without padding."""
    padding_seconds: float = 0.0
    """The padding of the audio."""
    tokens: int = 0
