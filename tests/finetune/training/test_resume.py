"""Stopping and going on, in this process and in real ones."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from speech_finetune import FinetuneError
from speech_telemetry import summarize

from support import (
    COMMAND,
    MANIFEST,
    assert_same_weights,
    card,
    load,
    metric,
    reference_rows,
    train,
    write_manifest,
)

SETTINGS = {"data.batch_size": 1, "optim.lr": 1e-3, "optim.warmup_steps": 3, "patience": 0}


def arguments(out, settings, version="v1"):
    flags = ["--model", card(version), "--train", MANIFEST, "--eval", MANIFEST, "--out", out]
    settings = {"trainer.accelerator": "cpu", "trainer.log_every_n_steps": 1} | settings
    return ["train", *flags, *(f"{key}={value}" for key, value in settings.items())]


def assert_same_run(first, second):
    for name in "train_loss", "learning_rate":
        assert metric(first, name) == metric(second, name)
    # A run also evaluates where it ends.
    assert metric(first, "eval_loss").items() <= metric(second, "eval_loss").items()
    assert_same_weights(load(first), load(second))


@pytest.mark.parametrize("stop", [1, 3, 4, 5])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_longer_limit_continues_exactly(stop, accumulation, tmp_path):
    settings = SETTINGS | {"eval_steps": 3, "trainer.accumulate_grad_batches": accumulation}
    train(tmp_path / "whole", settings | {"trainer.max_steps": 10})
    train(tmp_path / "parts", settings | {"trainer.max_steps": stop})
    train(tmp_path / "parts", settings | {"trainer.max_steps": 10}, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_more_epochs_continue_exactly(tmp_path):
    settings = SETTINGS | {"eval_steps": 3, "trainer.max_steps": -1}
    train(tmp_path / "whole", settings | {"trainer.max_epochs": 3})
    for epochs in 1, 3:
        train(tmp_path / "parts", settings | {"trainer.max_epochs": epochs}, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_loader_workers_start_from_the_checkpoint_under_a_linear_schedule(tmp_path):
    settings = SETTINGS | {"optim.schedule": "linear", "trainer.max_steps": 7}
    train(tmp_path / "whole", settings)
    assert train(tmp_path / "parts", settings | {"trainer.max_time": {"seconds": 0}}).steps < 7
    train(tmp_path / "parts", settings | {"data.num_workers": 1}, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_resuming_a_finished_run_changes_nothing(finished_run, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "moved")
    assert train(out, {"trainer.max_steps": 4}, resume=True).steps == 4
    assert_same_run(finished_run, out)


def test_other_data_or_settings_cannot_resume(finished_run, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "run")
    data = write_manifest(tmp_path / "m.jsonl", reference_rows()[:3])
    with pytest.raises(FinetuneError, match=r"(?s)optim.lr was 0.001.*training data was 4 clips"):
        train(out, {"optim.lr": 0.5}, data=data, resume=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_stopped_process_resumes_exactly(number, tmp_path):
    out, settings = tmp_path / "stopped", SETTINGS | {"eval_steps": 5}
    endless = settings | {"trainer.max_steps": 10_000}
    if number == signal.SIGKILL:
        endless["checkpoint_minutes"] = 0
    with subprocess.Popen([*COMMAND, *arguments(out, endless)], stderr=subprocess.PIPE) as process:
        try:
            while process.poll() is None and not (
                (out / "metrics.csv").exists() and 5 in metric(out, "eval_loss")
            ):
                time.sleep(0.02)
            process.send_signal(number)
            _, messages = process.communicate(timeout=120)
        finally:
            process.kill()
    assert b"Traceback" not in messages
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert b"--resume" in messages
    assert (out / "checkpoint.ckpt").exists()

    epochs = max(metric(out, "train_loss")) // 4 + 2
    settings |= {"trainer.max_steps": -1, "trainer.max_epochs": epochs}
    assert train(out, settings, resume=True).steps == 4 * epochs
    train(tmp_path / "whole", settings)
    assert_same_run(tmp_path / "whole", out)


@pytest.mark.parametrize(("precision", "bound"), [("32-true", 1e-4), ("bf16-flash", 0.02)])
def test_two_ranks_under_torchrun_equal_one_that_accumulates(precision, bound, tmp_path):
    """With three clips, one rank runs out of batches; and only one clip has units."""
    rows = reference_rows()[:3]
    rows[1]["target"]["units"] = rows[2]["target"]["units"] = None
    data = write_manifest(tmp_path / "m.jsonl", rows)
    # A frozen encoder has no BatchNorm statistics that could differ between ranks.
    settings = SETTINGS | {"trainer.max_steps": 4, "eval_steps": 2, "mode": "SPEECH_TO_SPEECH"}
    settings |= {"model.freeze": "speech_encoder", "trainer.precision": precision}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    words = [data if word == MANIFEST else word for word in arguments(tmp_path / "two", settings)]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--no-python", *COMMAND, *words],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Trained for 4 steps") == 1
    train(tmp_path / "one", settings | {"trainer.accumulate_grad_batches": 2}, data=data)
    for name in "train_loss", "grad_norm", "eval_loss":
        one = metric(tmp_path / "one", name)
        assert metric(tmp_path / "two", name) == pytest.approx(one, rel=bound)
    counts = [summarize(tmp_path / run) for run in ("one", "two")]
    assert [(one["steps"], one["samples"]) for one in counts] == [(4, 6), (4, 6)]
