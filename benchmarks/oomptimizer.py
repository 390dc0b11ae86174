"""Compare speech-oomptimizer's search with plain doubling and bisection, on the same probes."""

import argparse
import time
from functools import partial

import torch

import speech_finetune
from speech_oomptimizer import parse_bytes, profile
from speech_oomptimizer.buckets import read_buckets
from speech_oomptimizer.example import FramedAudioModel
from speech_oomptimizer.probing.prober import with_probe
from speech_oomptimizer.probing.settings import Settings

MODELS = {
    "example": (partial(FramedAudioModel, scratch_mb_per_frame=0.1), range(1, 31), "2GiB"),
    "unity": (
        partial(speech_finetune.profiling_module, "nano"),
        [n / 5 for n in range(5, 35)],
        "200MiB",
    ),
}


def double_and_bisect(buckets, probe):
    """As NeMo searches: from 32, and then from twice the next longer bucket's answer."""
    answers, probes, size = {}, 0, 32
    for bucket in reversed(buckets):
        fits = fails = 0
        while not (fits and fails and fails - fits <= max(1, 0.05 * fails)):
            probes += 1
            fits, fails = (size, fails) if probe(bucket, size).fits else (fits, size)
            size = (fits + fails) // 2 if fails else 2 * size
        answers[bucket.input], size = fits, 2 * fits
    return answers, probes


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def compare(name, device):
    build, bins, limit = MODELS[name]
    options = {"memory_limit": limit, "progress": False}
    profile(build, bins[:1], device=device, max_batch_size=2, **options)  # Lazy imports.
    ours, our_seconds = timed(lambda: profile(build, bins, device=device, **options))
    settings = Settings(device, parse_bytes(limit), 0.9, False, "32-true", None, False)
    search = partial(double_and_bisect, read_buckets(bins, 12))
    (answers, probes), seconds = timed(lambda: with_probe(build, settings, search))
    gains = [
        ours.bucket_batch_size[ours.bucket_of(length)] / size for length, size in answers.items()
    ]
    print(f"{name}: {len(bins)} buckets in {limit} on {device}, sizes {ours.bucket_batch_size}")
    print(f"  predicting: {ours.probes} full-size, {ours.small_probes} small, {our_seconds:.1f} s")
    print(f"  bisecting:  {probes} full-size, {seconds:.1f} s ({seconds / our_seconds:.1f} times)")
    print(f"  our batches are {min(gains):.3f} to {max(gains):.3f} times as large")

    some = ours.bucket_duration_bins[::5]
    sizes = ours.bucket_batch_size[::5]
    dry = profile(
        build,
        some,
        dry_run=True,
        memory_limit="1TiB",
        max_batch_size=sizes,
        threshold=0,
        progress=False,
    )
    errors = [abs(a / b - 1) for a, b in zip(dry.peak_bytes, ours.peak_bytes[::5], strict=True)]
    print(f"  the dry run's peak is within {max(errors):.2%}, on every fifth bucket", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, help="default: both")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or cuda:0")
    arguments = parser.parse_args()
    for name in [arguments.model] if arguments.model else MODELS:
        compare(name, arguments.device)


if __name__ == "__main__":
    main()
