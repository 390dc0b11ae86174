"""Synthesise the demo's corpus with espeak-ng: python scripts/make_demo_corpus.py

English phrases get Spanish targets, which reorder the words and make the colour agree with the
noun. The held-out phrases are new combinations, so a model cannot pass by memorising.
"""

import io
import itertools
import random
import subprocess

import numpy as np
import soundfile
import soxr

from speech_finetune.data.audio import SAMPLE_RATE
from speech_finetune.demo.corpus import INDEX, RECORDING
from speech_finetune.files import atomic_path, write_text

NUMBERS = {"two": "dos", "three": "tres", "four": "cuatro", "five": "cinco", "six": "seis"}
COLOURS = {
    "red": ("rojos", "rojas"),
    "white": ("blancos", "blancas"),
    "black": ("negros", "negras"),
    "green": ("verdes", "verdes"),
    "blue": ("azules", "azules"),
}
MASCULINE = {"cats": "gatos", "dogs": "perros", "books": "libros"}
FEMININE = {"houses": "casas", "chairs": "sillas", "flowers": "flores"}
VOICES = ["en-us", "en-us+f3", "en-gb+m3", "en-gb+f2"]
PHRASES_IN_SPLIT = {"train": 120, "dev": 10, "held_out": 20}


def phrases() -> list[tuple[str, str]]:
    nouns = MASCULINE | FEMININE
    return [
        (
            f"{number} {colour} {noun}",
            f"{NUMBERS[number]} {nouns[noun]} {COLOURS[colour][noun in FEMININE]}",
        )
        for number, colour, noun in itertools.product(NUMBERS, COLOURS, nouns)
    ]


def speak(text: str, voice: str, chance: random.Random) -> np.ndarray:
    speed, pitch = str(chance.randint(170, 210)), str(chance.randint(35, 65))
    command = ["espeak-ng", "-v", voice, "-s", speed, "-p", pitch, "-z", "--stdout", text]
    wav = subprocess.run(command, check=True, capture_output=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    # The silence keeps the codec from smearing one clip into the next.
    return np.pad(0.7 * soxr.resample(np.trim_zeros(samples), rate, SAMPLE_RATE), 480)


def main() -> None:
    chance = random.Random(0)
    shuffled = chance.sample(phrases(), len(phrases()))
    clips, lines = [], ["split\tsamples\tenglish\tspanish"]
    splits = [split for split, count in PHRASES_IN_SPLIT.items() for _ in range(count)]
    for split, (english, spanish) in zip(splits, shuffled, strict=True):
        for voice in VOICES:
            clips.append(speak(english, voice, chance))
            lines.append(f"{split}\t{len(clips[-1])}\t{english}\t{spanish}")
    # One file, since each Ogg file has a header about as large as a second of speech.
    with (
        atomic_path(RECORDING) as scratch,
        soundfile.SoundFile(
            scratch, "w", SAMPLE_RATE, 1, "OPUS", format="OGG", compression_level=0.96
        ) as file,
    ):
        for clip in clips:
            file.write(clip)
    write_text(INDEX, "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
