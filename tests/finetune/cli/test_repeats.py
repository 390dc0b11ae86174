"""No flag's value is dropped in silence."""

import json

import pytest
import yaml

from speech_finetune import evaluate, prepare
from speech_finetune.cli.main import main

from support import MANIFEST, card, metric, read_rows, reference_rows, write_manifest


@pytest.fixture
def halves(tmp_path):
    rows = reference_rows()
    return [str(write_manifest(tmp_path / f"{n}.jsonl", rows[n : n + 2])) for n in (0, 2)]


def test_every_file_is_used_and_overlap_has_the_last_word(halves, tmp_path, capsys):
    whole, (first, second) = evaluate(card("v1"), MANIFEST, loss_only=True), halves
    model = ["--model", str(card("v1"))]
    assert (
        main(["evaluate", *model, "--data", first, "--data", second, "--loss-only", "--json"]) == 0
    )
    scores = json.loads(capsys.readouterr().out)
    assert (scores["examples"], scores["text_loss"]) == (4, pytest.approx(whole.text_loss))

    (tmp_path / "a.yaml").write_text("seed: 1\npatience: 7")
    (tmp_path / "b.yaml").write_text("seed: 2")
    flags = ["--train", first, "--eval", first, "--eval", second, "--out", str(tmp_path / "run")]
    flags += ["--config", str(tmp_path / "a.yaml"), "--config", str(tmp_path / "b.yaml")]
    assert main(["train", *model, *flags, "trainer.max_steps=1", "trainer.accelerator=cpu"]) == 0
    assert metric(tmp_path / "run", "eval_loss")[0] == pytest.approx(whole.text_loss)
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (config["seed"], config["patience"]) == (2, 7)
    last = capsys.readouterr().out.splitlines()[-1]
    assert "2 evaluation row(s) are also in the training data" in last


def test_prepare_joins_its_files(halves, tmp_path):
    assert prepare(card("v1"), halves, tmp_path / "out.jsonl").rows == 4
    texts = [one["target"]["text"] for one in read_rows(tmp_path / "out.jsonl")]
    assert texts == [one["target"]["text"] for one in reference_rows()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model a --model b", "--model is given twice"),
        ("--tgt-lang eng --tgt-lang fra", "--tgt-lang is given twice"),
        ("--column text=a --column text=b", "--column text is both"),
    ],
)
def test_a_flag_for_one_value_refuses_two(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["check", "data.csv", *flags.split()])
    assert message in capsys.readouterr().err


def test_a_list_that_is_set_twice_is_refused(tmp_path, capsys):
    flags = f"--model nano --train a --eval a --out {tmp_path} model.freeze=a model.freeze=b"
    assert main(["train", *flags.split()]) == 1
    assert "Give it once, with commas" in capsys.readouterr().err
