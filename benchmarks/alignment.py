"""How well the fitted aligner finds words: python benchmarks/alignment.py DIGITS

DIGITS has train.jsonl and dev.jsonl in Meta's layout, with one spoken English word in each source.
Five recordings at a time are joined, so the true boundaries are known. A boundary is found at the
middle of the space before a word.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from speech_output import EXTRACTOR, read_rows

import speech_finetune

WORDS = 5
SECONDS_PER_UNIT = 0.02


def join_words(manifest, folder):
    sources = [row["source"] for row in read_rows(manifest)]
    random.Random(0).shuffle(sources)
    lines = []
    for start in range(0, len(sources) - WORDS + 1, WORDS):
        group, path = sources[start : start + WORDS], folder / f"{manifest.stem}-{start}.wav"
        clips = [soundfile.read(manifest.parent / one["audio_local_path"]) for one in group]
        soundfile.write(path, np.concatenate([samples for samples, _ in clips]), clips[0][1])
        row = {
            "source": {"lang": "eng", "audio_local_path": path.name},
            "target": {"lang": "eng", "text": " ".join(one["text"] for one in group)},
            "joins": np.cumsum([len(samples) / rate for samples, rate in clips[:-1]]).tolist(),
        }
        lines.append(json.dumps(row) + "\n")
    (folder / manifest.name).write_text("".join(lines))
    return folder / manifest.name


def errors(row, durations):
    middles = (np.cumsum(durations) - np.array(durations) / 2) * SECONDS_PER_UNIT
    spaces = [place for place, letter in enumerate(row["target"]["text"], 1) if letter == " "]
    return np.abs(middles[spaces] - row["joins"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path)
    digits = parser.parse_args().digits
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        train, dev = (join_words(digits / f"{split}.jsonl", folder) for split in ("train", "dev"))
        fitted = speech_finetune.prepare("nano_v2", train, folder / "a.jsonl", **EXTRACTOR).fitted
        done = speech_finetune.prepare("nano_v2", dev, folder / "b.jsonl", extractor=fitted)
        rows = read_rows(done.manifest)
    found = [row["target"]["durations"] for row in rows]
    even = [[sum(one) / len(one)] * len(one) for one in found]
    for name, durations in ("fitted aligner", found), ("evenly spread", even):
        own = 1000 * np.concatenate(list(map(errors, rows, durations)))
        print(f"{name}: median {np.median(own):.0f} ms, mean {own.mean():.0f} ms, of {len(own)}")


if __name__ == "__main__":
    main()
