"""The event from which the report is made. docs/formats.md describes it."""

from dataclasses import dataclass, field

FORMAT_VERSION = 1
FILE_NAME = "events.jsonl"
FOLDER_NAME = "telemetry"
EVENT_NAME = "speech_telemetry_progress"

PHASES = ("startup", "data", "compute", "validation", "test", "checkpoints", "other")


@dataclass
class Progress:
    """Totals since the run began, so that a lost line costs nothing but its `step_seconds`.

    A run is one call of `fit`, `validate` or `test`.
    """

    stage: str
    status: str = "unfinished"
    error: str = ""
    first_step: int = 0
    steps: int = 0
    samples: int = 0
    audio_seconds: float = 0.0
    padding_seconds: float = 0.0
    tokens: int = 0
    uncounted_batches: int = 0
    startup_seconds: float = 0.0
    data_seconds: float = 0.0
    compute_seconds: float = 0.0
    validation_seconds: float = 0.0
    test_seconds: float = 0.0
    checkpoints_seconds: float = 0.0
    other_seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)
    """Of the steps since the previous event."""
    rank_data_seconds: list[float] = field(default_factory=list)
    rank_forward_seconds: list[float] = field(default_factory=list)
    rank_host_bytes: list[int] = field(default_factory=list)
    rank_cuda_bytes: list[int] = field(default_factory=list)
