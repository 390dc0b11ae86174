"""The largest safe batch for each length bucket, for any Lightning model."""

from speech_oomptimizer.api import profile
from speech_oomptimizer.data.bins import estimate_bins
from speech_oomptimizer.data.sampler import BucketBatchSampler
from speech_oomptimizer.errors import DoesNotFitError, OomptimizerError
from speech_oomptimizer.neural_types import (
    AudioSignal,
    FeatureFrames,
    LabelsType,
    LengthsType,
    MaskType,
    NeuralType,
)
from speech_oomptimizer.ranks.layout import Distributed
from speech_oomptimizer.result import Profile
from speech_oomptimizer.sizes import parse_bytes

__all__ = [
    "AudioSignal",
    "BucketBatchSampler",
    "Distributed",
    "DoesNotFitError",
    "FeatureFrames",
    "LabelsType",
    "LengthsType",
    "MaskType",
    "NeuralType",
    "OomptimizerError",
    "Profile",
    "estimate_bins",
    "parse_bytes",
    "profile",
]
