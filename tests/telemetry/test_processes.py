import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from speech_telemetry import summarize

from watched import SIZES, events, seconds_in, spans


def launch(launcher, program, folder):
    """Returns the exit codes, and all that was printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command, environments = [Path(__file__).with_name("programs.py"), program, folder], [{}]
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address, *command]
    elif launcher == "slurm":
        job = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "NODEID": "0", "JOB_NAME": "job"}
        tasks = [job | {"PROCID": rank, "LOCALID": rank} for rank in "01"]
        environments = [{f"SLURM_{name}": value for name, value in t.items()} for t in tasks]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    log = folder / "log"
    with log.open("a") as file:
        options = {"stdout": file, "stderr": file, "cwd": folder}
        processes = [
            subprocess.Popen([sys.executable, *command], env=shared | own, **options)
            for own in environments
        ]
    try:
        return {process.wait(timeout=240) for process in processes}, log.read_text()
    finally:
        for process in processes:
            process.kill()  # Under SLURM, Lightning ignores SIGTERM.


@pytest.mark.parametrize("launcher", ["lightning", "torchrun", "slurm"])
@pytest.mark.slow
def test_two_ranks_are_summed_exactly(launcher, tmp_path):
    codes, printed = launch(launcher, "two_ranks", tmp_path)
    assert codes == {0}, printed
    assert "Telemetry:" not in printed
    report, sizes = summarize(tmp_path), 2 * [*SIZES, *(size + 1 for size in SIZES)]
    assert (report["steps"], report["samples"], report["tokens"]) == (6, sum(sizes), 3 * sum(sizes))
    assert report["audio_seconds"] == pytest.approx(seconds_in(sizes))
    assert [run["stage"] for run in report["runs"]] == ["fit", "validate"]
    assert report["slowest_rank"] == 1
    assert any("Rank 1 keeps" in line and "data loader" in line for line in report["advice"])

    config = events(tmp_path, "update_training_telemetry_config")[0]
    name = "job" if launcher == "slurm" else "speech-run"
    assert (config["perf_tag"], config["micro_batch_size"]) == (f"{name}_0.0.0_bf8_se1_ws2", 4)
    assert [e["num_train_samples"] for e in events(tmp_path, "training_metrics_update")] == [
        52,
        76,
        114,
    ]
    assert len(spans(tmp_path, "checkpoint_save_sync")) == 3


@pytest.mark.slow
def test_faults_on_one_rank_or_on_all_hang_nothing(tmp_path):
    codes, printed = launch("torchrun", "faulty_ranks", tmp_path)
    assert codes == {0}, printed
    assert printed.count("Telemetry:") == 2
    runs = [(run["status"], run["steps"], run["samples"]) for run in summarize(tmp_path)["runs"]]
    assert runs == [("failed", 4, 18), ("finished", 7, 50)]


def test_a_killed_run_is_read_without_torch(tmp_path):
    assert launch("lightning", "killed", tmp_path)[0] == {-signal.SIGKILL}
    command = [sys.executable, "-X", "importtime", "-m", "speech_telemetry", "report", tmp_path]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert (report["steps"], report["samples"]) == (4, 9)
    assert report["runs"][0]["status"] == "unfinished"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "speech_telemetry" in imported
    assert imported.isdisjoint({"torch", "lightning", "nv_one_logger", "matplotlib"})
