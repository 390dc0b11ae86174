"""What the Python API returns."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from speech_finetune.errors import abridged


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Losses are per token, with smoothing 0.2. What does not apply is None."""

    examples: int
    skipped: int
    text_loss: float | None
    unit_loss: float | None
    duration_loss: float | None = None
    wer: float | None = None
    cer: float | None = None
    bleu: float | None = None
    chrf: float | None = None
    normalized_wer: float | None = None
    """Without case and punctuation, like `normalized_cer`."""
    normalized_cer: float | None = None
    uer: float | None = None
    asr_wer: float | None = None
    asr_cer: float | None = None
    asr_bleu: float | None = None
    bleu_signature: str | None = None
    """How sacrebleu computed it, for a paper to cite. So is `chrf_signature`."""
    chrf_signature: str | None = None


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
    overlap: int = 0
    """How many evaluation rows have a recording or source text that is also trained on."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    file: str
    line: int
    kind: str
    message: str
    is_usable: bool
    """Whether the row counts among the examples all the same."""


@dataclass(frozen=True, kw_only=True)
class DataReport:
    """All but the problems are of the usable rows."""

    examples: int
    seconds: float
    hours_by_language: dict[str, float]
    """By the target's language."""
    lengths: dict[int, int]
    """How many clips have up to so many seconds, and more than the entry before."""
    unknown_characters: dict[str, int]
    """How often each character occurs that the tokenizer lacks."""
    changed_characters: dict[str, int]
    """How often each occurs in the targets that the tokenizer would turn into another."""
    problems: list[Problem]


def character_counts(unknown: Mapping[str, int], changed: Mapping[str, int]) -> Iterator[str]:
    """Yield a sentence for each of the two kinds of characters, if there are any."""
    for verb, counts in ("lacks", unknown), ("rewrites", changed):
        if listed := [f"{one!r} ({count})" for one, count in Counter(counts).most_common()]:
            yield (
                f"Characters that the tokenizer {verb}: {abridged(listed, 100)}. To write them, "
                "train with model.new_characters=true on texts that have them."
            )


@dataclass(frozen=True, kw_only=True)
class Prepared:
    manifest: Path
    rows: int
    with_units: int
    with_durations: int | None
    """None for a v1 model, which needs none."""
    problems: list[Problem]
    """The rows that lack either. They are in the manifest all the same."""
    fitted: Path | None
    """The folder of what was fitted, for `extractor` when other files are prepared."""
