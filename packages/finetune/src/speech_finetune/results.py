"""What the Python API returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Losses are per token, with smoothing 0.2. What does not apply is None."""

    examples: int
    skipped: int
    text_loss: float | None
    unit_loss: float | None
    wer: float | None = None
    cer: float | None = None
    bleu: float | None = None
    chrf: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The losses are those on the evaluation data, or None if evaluation was turned off."""

    model: Path
    """The folder of the best model."""
    steps: int
    best_step: int
    initial_loss: float | None
    best_loss: float | None
    stopped_early: bool
    telemetry: Path | None
    """The folder for `speech_telemetry.summarize`, or None if telemetry was turned off."""
