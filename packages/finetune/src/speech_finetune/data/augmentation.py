"""Random changes to a training clip's filterbank."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from speech_finetune.data.features import standardise


@dataclass
class SpecAugment:
    """Each amount is drawn anew, up to its limit. Times are in frames of 10 ms."""

    enabled: bool = True
    frequency_masks: int = 2
    frequency_width: int = 15
    """In bins, of 80."""
    time_masks: int = 2
    time_width: int = 70
    time_warp: int = 0
    time_trim: int = 0
    time_share: float = 0.2
    """The most of a clip that one mask, warp or trim may take, which spares short clips."""

    def apply(self, features: Tensor, random: np.random.Generator) -> Tensor:
        if not self.enabled:
            return features
        most = int(self.time_share * len(features))
        features = _trim(features, min(self.time_trim, most), random)
        masked = _warp(features, min(self.time_warp, most), random).clone()
        for axis, count, limit in (
            (0, self.time_masks, min(self.time_width, most, len(masked))),
            (1, self.frequency_masks, self.frequency_width),
        ):
            for width in random.integers(limit, size=count, endpoint=True).tolist():
                start = int(random.integers(masked.size(axis) - width, endpoint=True))
                masked.narrow(axis, start, width).zero_()
        return masked


def _trim(features: Tensor, limit: int, random: np.random.Generator) -> Tensor:
    """As if the clip had been cut tighter, which also moves the statistics that standardise it."""
    # BatchNorm needs two positions, which is four frames.
    limit = min(limit, (len(features) - 4) // 2)
    if limit < 1:
        return features
    start, end = random.integers(limit, size=2, endpoint=True).tolist()
    return standardise(features[start : len(features) - end])


def _warp(features: Tensor, limit: int, random: np.random.Generator) -> Tensor:
    """Move a point in time, so that one side is spoken faster and the other slower."""
    last = len(features) - 1
    limit = min(limit, last // 3)
    if limit < 1:
        return features
    point = random.uniform(limit, last - limit)
    origin = point + random.uniform(-limit, limit)
    times = torch.from_numpy(np.interp(np.arange(last + 1), [0, point, last], [0, origin, last]))
    before = times.long().clamp(max=last - 1)
    return torch.lerp(features[before], features[before + 1], (times - before).float()[:, None])
