"""The fast path on real recordings, which are not part of the repository."""

import os
from pathlib import Path

import pytest

import speech_finetune

from fast_runs import assert_same_figures, graphs_on, train_fast, train_plain
from support import read_rows, write_manifest

DIGITS = Path(os.environ.get("SPOKEN_DIGITS", "not set")).absolute()
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DIGITS.is_dir(), reason="set SPOKEN_DIGITS to the corpus's folder"),
]


def test_a_few_steps_equal_the_plain_paths(device, tmp_path):
    rows = read_rows(DIGITS / "train.jsonl")[::23]
    for row in rows:
        row["source"]["audio_local_path"] = str(DIGITS / row["source"]["audio_local_path"])
    options = {"model": "nano", "data": write_manifest(tmp_path / "some.jsonl", rows)}
    settings = {"data.batch_size": 6, "trainer.max_steps": 4, "trainer.limit_val_batches": 0}
    settings |= {"optim.eps": 1e-5, "trainer.precision": "32-true"}
    with graphs_on(device):
        train_fast(tmp_path / "fast", device, settings, **options)
    train_plain(tmp_path / "plain", device, settings, **options)
    assert_same_figures(tmp_path / "fast", tmp_path / "plain", 1e-4 if device == "cpu" else 1e-2)


@pytest.mark.cuda
def test_nano_learns_the_digits(tmp_path):
    data = DIGITS / "train.jsonl", DIGITS / "dev.jsonl"
    speech_finetune.train("nano", *data, tmp_path, overrides={"fast": True})
    assert speech_finetune.evaluate(tmp_path, data[1]).wer <= 5
