"""The types that an `oomptimizer_schema` is written with. They are called as NeMo's are."""

from dataclasses import dataclass
from typing import Any

from speech_oomptimizer.errors import require_positive, require_whole


@dataclass(frozen=True)
class AudioSignal:
    """Samples, (batch, time). The rate is the model's `sample_rate`; `freq` is not used."""

    freq: int | None = None


@dataclass(frozen=True)
class FeatureFrames:
    """Filterbanks or other frames: (batch, time, bins), or as the axes ("B", "D", "T") say."""

    bins: int = 80
    frames_per_second: float = 100

    def __post_init__(self) -> None:
        require_whole("FeatureFrames' bins", self.bins)
        require_positive("FeatureFrames' frames_per_second", self.frames_per_second)


@dataclass(frozen=True)
class LengthsType:
    """Each row's length, (batch,)."""


@dataclass(frozen=True)
class LabelsType:
    """Token ids, (batch, time)."""


@dataclass(frozen=True)
class MaskType:
    """True everywhere, (batch, time)."""


@dataclass(frozen=True)
class NeuralType:
    axes: Any = None
    elements_type: Any = None
    optional: bool = False
