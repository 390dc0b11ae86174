import csv
import re
from pathlib import Path

import pytest

from speech_finetune.cli.main import main
from speech_finetune.demo import corpus

from support import metric


@pytest.mark.slow
def test_the_demo_learns_to_translate_new_phrases(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("demo-run").mkdir()
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"WER +(\S+) +(\S+)", printed).groups())
    assert before > 90
    assert after < 10
    assert printed.count(" -> ") == 6
    assert not any(Path("demo-run").iterdir())
    untrained = float(re.search(r"text loss +(\S+)", printed)[1])
    assert untrained == pytest.approx(metric(Path("demo-run-2"), "eval_loss")[0], abs=0.3)


def test_the_demo_leaves_a_used_folder_alone(tmp_path, capsys):
    (tmp_path / "data").write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert (tmp_path / "data").read_text() == "mine"


def test_the_corpus_is_small_and_no_phrase_is_in_two_splits():
    assert corpus.RECORDING.stat().st_size + corpus.INDEX.stat().st_size < 2_000_000
    with corpus.INDEX.open() as file:
        pairs = {(row["english"], row["split"]) for row in csv.DictReader(file, delimiter="\t")}
    assert len(pairs) == len(dict(pairs)) == 150
