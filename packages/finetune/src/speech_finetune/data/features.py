"""Filterbanks."""

from functools import cache

import torch
from fairseq2.data.audio import WaveformToFbankConverter
from torch import Tensor

from speech_finetune.data.audio import SAMPLE_RATE, Samples
from speech_finetune.model.architecture import FBANK_BINS

_WINDOW, _HOP = 400, 160
FRAMES_PER_SECOND = SAMPLE_RATE // _HOP


@cache
def _converter() -> WaveformToFbankConverter:
    convert = WaveformToFbankConverter(FBANK_BINS, waveform_scale=2**15, channel_last=True)
    # The first call builds the FFT's tables. Given more frames, threads read them half built.
    convert({"waveform": torch.zeros(_WINDOW, 1), "sample_rate": SAMPLE_RATE})
    return convert


def frame_count(samples: Samples) -> int:
    return (len(samples) - _WINDOW) // _HOP + 1


def seconds_in(frames: int) -> float:
    """The length of a clip with so many frames, to within 5 ms."""
    return ((frames - 0.5) * _HOP + _WINDOW) / SAMPLE_RATE


def filterbank(samples: Samples) -> Tensor:
    """Return (frames, 80) in float32, with each bin standardised over the clip."""
    waveform = torch.from_numpy(samples).unsqueeze(1)
    return standardise(_converter()({"waveform": waveform, "sample_rate": SAMPLE_RATE})["fbank"])


def standardise(energies: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(energies, dim=0)
    # The converter's own standardisation gives NaN for a bin that never changes.
    return (energies - mean) / deviation.clamp(min=1e-5)
