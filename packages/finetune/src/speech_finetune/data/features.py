"""Filterbanks, and their augmentation."""

from dataclasses import dataclass

import numpy as np
import torch
from fairseq2.data.audio import WaveformToFbankConverter
from torch import Tensor

from speech_finetune.data.audio import SAMPLE_RATE, Samples
from speech_finetune.model.architecture import FBANK_BINS

_WINDOW, _HOP = 400, 160
FRAMES_PER_SECOND = SAMPLE_RATE // _HOP

_fbank = WaveformToFbankConverter(num_mel_bins=FBANK_BINS, waveform_scale=2**15, channel_last=True)


def frame_count(samples: Samples) -> int:
    return (len(samples) - _WINDOW) // _HOP + 1


def filterbank(samples: Samples) -> Tensor:
    """Return (frames, 80) in float32, with each bin standardised over the clip."""
    waveform = torch.from_numpy(samples).unsqueeze(1)
    energies = _fbank({"waveform": waveform, "sample_rate": SAMPLE_RATE})["fbank"]
    deviation, mean = torch.std_mean(energies, dim=0)
    # The converter's own standardisation gives NaN for a bin that never changes.
    return (energies - mean) / deviation.clamp(min=1e-5)


@dataclass
class SpecAugment:
    """Masks random bands and spans of a training clip. Each width is drawn up to its limit."""

    enabled: bool = True
    frequency_masks: int = 2
    frequency_width: int = 15
    """In bins, of 80."""
    time_masks: int = 2
    time_width: int = 70
    """In frames of 10 ms."""
    time_share: float = 0.2
    """The most of a clip that one mask may cover, which spares short clips."""

    def apply(self, features: Tensor, random: np.random.Generator) -> Tensor:
        if not self.enabled:
            return features
        masked = features.clone()
        time_width = min(self.time_width, int(self.time_share * len(features)))
        for axis, count, limit in (
            (0, self.time_masks, time_width),
            (1, self.frequency_masks, self.frequency_width),
        ):
            for width in random.integers(limit, size=count, endpoint=True).tolist():
                start = int(random.integers(features.size(axis) - width, endpoint=True))
                masked.narrow(axis, start, width).zero_()
        return masked
