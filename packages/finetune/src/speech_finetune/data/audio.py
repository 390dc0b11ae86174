"""Any recording, as 16 kHz mono."""

import os
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

SAMPLE_RATE = 16000
# Two positions: BatchNorm cannot train on a single one.
MIN_SECONDS = 0.055
# About three steps of 16-bit audio, so that dithered silence counts as silence.
_SILENCE = 1e-4

Samples = NDArray[np.float32]


class UnusableAudioError(Exception):
    """The message completes "The recording ...". `kind` is for counting."""

    def __init__(self, kind: str, explanation: str) -> None:
        super().__init__(explanation)
        self.kind = kind


def load_audio(path: Path, max_seconds: float) -> Samples:
    try:
        with soundfile.SoundFile(os.fsencode(path)) as file:
            rate = file.samplerate
            limit = int(max_seconds * rate)
            # A header's length can be an estimate, so only decoding tells.
            channels = file.read(min(file.frames, limit + 1), dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:
        reason = getattr(error, "error_string", str(error)).strip().rstrip(".")
        raise UnusableAudioError(
            "unreadable", f"cannot be decoded ({reason}). Convert it to WAV, FLAC, MP3 or Ogg."
        ) from error
    if len(channels) > limit:
        raise UnusableAudioError("too long", f"is longer than {max_seconds:g} s. Split it.")
    if not np.isfinite(channels).all():
        raise UnusableAudioError("unreadable", "has samples that are not numbers. Export it again.")

    mono = channels.mean(axis=1)
    samples: Samples = mono if rate == SAMPLE_RATE else soxr.resample(mono, rate, SAMPLE_RATE)
    if len(samples) < MIN_SECONDS * SAMPLE_RATE:
        raise UnusableAudioError(
            "too short", f"is shorter than {MIN_SECONDS * 1000:.0f} ms. Replace or remove it."
        )
    if np.ptp(mono) < _SILENCE:
        if np.ptp(channels[:, 0]) >= _SILENCE:
            raise UnusableAudioError("silent", "has channels that cancel out. Keep only one.")
        raise UnusableAudioError("silent", "is silent. Replace or remove it.")
    return samples
