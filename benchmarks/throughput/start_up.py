"""CPU time and peak memory of a one-step `train`, for manifests of growing size."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import numpy as np
import soundfile

FILES_IN_FOLDER = 1000
WORDS = [
    "uno",
    "dos",
    "tres",
    "cuatro",
    "cinco",
    "seis",
    "siete",
    "ocho",
    "nueve",
    "diez",
    "casa",
    "agua",
    "sol",
    "luna",
    "mar",
]
# The last line that it prints is the number of recordings that it has opened.
COUNTING_COMMAND = """
import av, itertools, sys
from speech_finetune.cli.main import main
opened, open_file = itertools.count(), av.open
av.open = lambda *arguments, **options: (next(opened), open_file(*arguments, **options))[1]
code = main()
print(next(opened))
sys.exit(code)
"""


def write_manifest(folder, count):
    """Each row has its own path, 15 words and 300 units. The clips are 0.1 s, to spare the disk."""
    random = Random(0)
    units = [json.dumps(random.choices(range(10_000), k=300)) for _ in range(100)]
    with (folder / "train.jsonl").open("w") as manifest:
        for number in range(count):
            audio = folder / str(number // FILES_IN_FOLDER) / f"{number}.wav"
            if number % FILES_IN_FOLDER == 0:
                audio.parent.mkdir()
                soundfile.write(first := audio, np.sin(np.arange(1600)) / 4, 16000)
            else:
                audio.hardlink_to(first)
            text = " ".join(random.choices(WORDS, k=15))
            target = {"lang": "spa", "text": text, "units": None}
            line = json.dumps({"source": {"audio_local_path": str(audio)}, "target": target})
            line = line.replace("null", random.choice(units))
            print(line, file=manifest)
    (folder / "eval.jsonl").write_text(line)


def start(folder):
    flags = ["--model", "nano", "--train", "train.jsonl", "--eval", "eval.jsonl", "--out", "run"]
    flags += ["--overwrite", "--mode", "SPEECH_TO_SPEECH", "trainer.max_steps=1"]
    flags += ["trainer.accelerator=cpu", "data.batch_size=5"]
    with subprocess.Popen(
        [sys.executable, "-c", COUNTING_COMMAND, "train", *flags],
        cwd=folder,
        env=os.environ | {"SPEECH_FINETUNE_CACHE": str(folder / "cache")},
        stdout=subprocess.PIPE,
    ) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run has failed.")
    return {
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
        "peak_rss_mib": usage.ru_maxrss >> 10,
        "recordings_opened": int(printed.split()[-1]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as name:
            write_manifest(Path(name), count)
            runs = {run: start(Path(name)) for run in ("first", "second")}
            print(json.dumps({"rows": count, **runs}), flush=True)


if __name__ == "__main__":
    main()
