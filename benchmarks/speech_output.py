"""Speech to speech from scratch, on real recordings: python benchmarks/speech_output.py DIGITS

DIGITS has train.jsonl and dev.jsonl in Meta's layout, whose target texts are Spanish digit names.
espeak-ng speaks those names, wav2vec 2.0 and a fitted k-means turn them into units, and nano and
nano_v2 learn them. A clip counts as right if its units are nearer to its own digit's than to any
other's, by edit distance.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import jiwer

import speech_finetune

SPEEDS = 140, 160, 180
EXTRACTOR = {"extractor": "facebook/wav2vec2-base-960h", "layer": 6, "fit_kmeans": 50}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def with_spoken_targets(manifest, folder):
    """Each name is spoken at three speeds, which the rows take in turn."""
    rows = read_rows(manifest)
    for number, row in enumerate(rows):
        name, speed = row["target"]["text"], SPEEDS[number % len(SPEEDS)]
        if not (clip := folder / f"{name}-{speed}.wav").exists():
            subprocess.run(
                ["espeak-ng", "-v", "es", "-s", str(speed), "-w", clip, name], check=True
            )
        row["target"]["audio_local_path"] = str(clip)
    (folder / manifest.name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / manifest.name


def distance(first, second):
    edits = jiwer.process_words(*(" ".join(map(str, units)) for units in (first, second)))
    return edits.substitutions + edits.deletions + edits.insertions


def share_nearest(hypotheses, manifest):
    """A tie counts as wrong."""
    known = {(row["target"]["text"], tuple(row["target"]["units"])) for row in read_rows(manifest)}
    right, rows = 0, read_rows(hypotheses)
    for row in rows:
        distances = [(distance(units, row.get("units", [])), name) for name, units in known]
        least = min(distances)[0]
        right += {name for own, name in distances if own == least} == {row["reference"]}
    return right / len(rows)


def measure(model, digits, folder, overrides):
    start = time.perf_counter()
    data = [with_spoken_targets(digits / f"{split}.jsonl", folder) for split in ("train", "dev")]
    train, dev = (folder / f"{model}-{path.name}" for path in data)
    first = speech_finetune.prepare(model, data[0], train, audio_root=digits, **EXTRACTOR)
    speech_finetune.prepare(model, data[1], dev, audio_root=digits, extractor=first.fitted)
    prepared = time.perf_counter()
    run = speech_finetune.train(
        model, train, dev, folder / model, mode="SPEECH_TO_SPEECH", overrides=overrides
    )
    trained, hypotheses = time.perf_counter(), folder / f"{model}-hypotheses.jsonl"
    scores = speech_finetune.evaluate(run.model, dev, hypotheses=hypotheses)
    print(
        f"{model}: {share_nearest(hypotheses, train):.1%} nearest to the right digit, "
        f"UER {scores.uer:.2f}, WER {scores.wer:.2f}; {prepared - start:.0f} s to prepare, "
        f"{trained - prepared:.0f} s to train",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--models", nargs="+", default=["nano", "nano_v2"])
    parser.add_argument("--out", type=Path, help="a new folder, to keep the files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.out or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for model in arguments.models:
            measure(model, arguments.digits, folder, arguments.overrides)


if __name__ == "__main__":
    main()
