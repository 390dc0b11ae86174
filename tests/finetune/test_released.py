"""Folders from an earlier release load, give the same losses, and resume."""

from pathlib import Path
from shutil import copytree

import pytest

from speech_finetune import evaluate

from support import CASES, card, train

RUN = Path(__file__).parent / "released" / "lora-run"
DATA = CASES / "tokenizer-respells/data.csv"
SETTINGS = {"model.new_characters": True, "model.new_languages": "pes:eng,yor:eng,ctp:eng"}
SETTINGS |= {"lora.rank": 1, "lora.targets": "q_proj", "optim.lr": 1e-2, "eval_steps": 1}
SETTINGS |= {"model.dropout": 0, "spec_augment.enabled": False, "trainer.max_steps": 4}


def test_its_adapters_find_their_base_and_give_the_same_loss():
    assert evaluate(RUN, DATA, loss_only=True).text_loss == pytest.approx(4.636088, abs=1e-4)


def test_a_run_on_normalised_targets_goes_on_with_them(tmp_path):
    result = train(
        copytree(RUN, tmp_path / "run"), SETTINGS, model=card("v2"), data=DATA, resume=True
    )
    assert (result.steps, result.best_loss) == (4, pytest.approx(4.066085, abs=1e-4))
