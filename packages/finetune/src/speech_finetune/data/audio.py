"""Any recording, as 16 kHz mono."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

SAMPLE_RATE = 16000
# Two positions: BatchNorm cannot train on a single one.
MIN_SECONDS = 0.055
# About three steps of 16-bit audio, so that dithered silence counts as silence.
SILENCE = 1e-4
# Manifests round their times. A span that ends this near to the file's end runs to that end.
_SECONDS_SHORT, _SECONDS_OVER = 0.051, 0.5
_MOST_BYTES_IN_RANGE = 1 << 28

Samples = NDArray[np.float32]


class Span(NamedTuple):
    """The part of a file that is one clip."""

    start: float = 0.0
    seconds: float | None = None
    channels: tuple[int, ...] = ()
    """Empty for all."""
    byte_range: tuple[int, int] | None = None
    """The offset and size of an audio file inside an archive."""


WHOLE = Span()


class UnusableAudioError(Exception):
    """The message completes "The recording ...". `kind` is for counting."""

    def __init__(self, kind: str, explanation: str) -> None:
        super().__init__(explanation)
        self.kind = kind


@contextmanager
def opened(path: Path, span: Span = WHOLE) -> Iterator[soundfile.SoundFile]:
    try:
        content: bytes | io.BytesIO = os.fsencode(path)
        if span.byte_range:
            with path.open("rb") as archive:
                archive.seek(span.byte_range[0])
                content = io.BytesIO(archive.read(min(span.byte_range[1], _MOST_BYTES_IN_RANGE)))
        with soundfile.SoundFile(content) as file:
            yield file
    except (soundfile.SoundFileError, TypeError, OSError) as error:
        reason = getattr(error, "error_string", str(error)).strip().rstrip(".")
        raise UnusableAudioError(
            "unreadable", f"cannot be decoded ({reason}). Convert it to WAV, FLAC, MP3 or Ogg."
        ) from error


def require_numbers(samples: Samples) -> None:
    if not np.isfinite(samples).all():
        raise UnusableAudioError("unreadable", "has samples that are not numbers. Export it again.")


def _seek(file: soundfile.SoundFile, span: Span) -> int:
    """Go to the span's start, and return its number of samples."""
    rate, length = file.samplerate, file.frames / file.samplerate
    end = length if span.seconds is None else span.start + span.seconds
    if span.start > length or end > length + _SECONDS_OVER:
        raise UnusableAudioError(
            "outside the recording",
            f"ends at {length:.2f} s, but the row needs it up to {max(span.start, end):.2f} s. "
            "Correct the offset and the duration, which are in seconds.",
        )
    if span.channels and max(span.channels) >= file.channels:
        raise UnusableAudioError(
            "outside the recording", f"has only {file.channels} channel(s). Correct the row."
        )
    if first := round(span.start * rate):
        file.seek(first)
    count: int = file.frames - first
    return count if end > length - _SECONDS_SHORT else round((end - span.start) * rate)


def load_audio(path: Path, max_seconds: float, span: Span = WHOLE) -> Samples:
    with opened(path, span) as file:
        rate = file.samplerate
        limit = int(max_seconds * rate)
        # A header's length can be an estimate, so only decoding tells.
        channels = file.read(min(_seek(file, span), limit + 1), dtype="float32", always_2d=True)
    if len(channels) > limit:
        raise UnusableAudioError("too long", f"is longer than {max_seconds:g} s. Split it.")
    if span.channels:
        channels = channels[:, list(span.channels)]
    require_numbers(channels)

    mono = channels.mean(axis=1)
    samples: Samples = mono if rate == SAMPLE_RATE else soxr.resample(mono, rate, SAMPLE_RATE)
    if len(samples) < MIN_SECONDS * SAMPLE_RATE:
        raise UnusableAudioError(
            "too short", f"is shorter than {MIN_SECONDS * 1000:.0f} ms. Replace or remove it."
        )
    if np.ptp(mono) < SILENCE:
        if np.ptp(channels[:, 0]) >= SILENCE:
            raise UnusableAudioError("silent", "has channels that cancel out. Keep only one.")
        raise UnusableAudioError("silent", "is silent. Replace or remove it.")
    return samples
