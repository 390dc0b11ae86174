"""examples/retro_mutransfer, which uses all four libraries."""

import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from speech_mup_shapes.cli.main import main
from speech_precision import MegatronO2Precision
from speech_telemetry import summarize

from train import read_config, train

EXAMPLE = Path(__file__).parents[2] / "examples/retro_mutransfer"
NARROW = "trainer.accelerator=cpu", "model.hidden_size=64", "model.ffn_hidden_size=256"


@pytest.mark.slow
def test_one_file_makes_the_shapes_and_trains_a_model_that_uses_its_neighbours(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "retro", ignore=shutil.ignore_patterns("run"))
    # Importing either of these would now fail.
    for name in "speech_finetune", "fairseq2":
        (folder / f"{name}.py").write_text("raise ImportError")
    options = {"cwd": folder, "text": True, "env": os.environ | {"PYTHONPATH": ""}}
    subprocess.check_call(
        [sys.executable, "-m", "speech_mup_shapes", "make", "config.yaml"], **options
    )
    command = [sys.executable, "train.py", "config.yaml", *NARROW, "trainer.max_steps=250"]
    printed = subprocess.check_output(command, **options)
    without_retrieval = math.log(8)
    assert float(re.search(r"held-out loss (\S+)", printed)[1]) < 0.8 * without_retrieval
    assert summarize(folder / "run/telemetry")["tokens"] == 250 * 16 * 32


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_follows_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in "RANK", "LOCAL_RANK", "GROUP_RANK":
        monkeypatch.setenv(name, "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    shape_file = f"model.shape_file={tmp_path}/retro.bsh"
    assert main(["make", "config.yaml", shape_file]) == 0
    settings = [
        *(shape_file, f"trainer.default_root_dir={tmp_path}", *NARROW, "trainer.max_steps=2"),
        *("trainer.precision=16", "model.megatron_amp_O2=true", "model.native_amp_init_scale=64"),
        *("cluster_type=BCP", "trainer.callbacks.progress_bar.refresh_rate=7"),
        *("model.memory_limit=8MiB", "model.data.seq_length=16", "model.data.rows=64"),
    ]
    trainer = train(read_config("config.yaml", *settings))
    assert type(trainer.precision_plugin) is MegatronO2Precision
    assert trainer.precision_plugin.scaler.get_scale() == 64
    assert trainer.lightning_module.model.embedding.weight.dtype == torch.float16
    assert type(trainer._accelerator_connector.cluster_environment) is TorchElasticEnvironment
    assert (type(bar := trainer.progress_bar_callback), bar.refresh_rate) == (TQDMProgressBar, 7)
    assert 1 < summarize(tmp_path / "telemetry")["samples"] / 2 < 16
