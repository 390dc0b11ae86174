"""Train on one GPU at full size, with speech-finetune and with transformers, and compare them.

Weights are random. Each case prints one JSON line as soon as it ends.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from useful_work import flops_per_audio_second

HERE = Path(__file__).parent
CONTEXT_GIB = 0.5
"""What CUDA itself takes of a card."""


class Case(NamedTuple):
    size: str = "large"
    mode: str = "SPEECH_TO_TEXT"
    config: str | None = None
    settings: tuple = ()
    card_gib: int | None = None
    peers: tuple = ((5, 7000, False),)
    """Clips, frames and activation checkpointing. The fastest that fits counts."""
    steps: int | None = None


LONG = ("data.batch_size", 64), ("data.max_batch_frames", 16000)
PEFT = (64, 4000, False), (64, 7000, False), (64, 16000, True), (64, 28000, True)
CASES = {
    "five-clips": Case(),
    "160-seconds": Case(settings=LONG, peers=((64, 16000, False),)),
    "lora": Case(config="16gb", card_gib=16, peers=PEFT),
    "medium": Case("medium"),
    "medium-speech": Case("medium", "SPEECH_TO_SPEECH"),
    "medium-units": Case("medium", "TEXT_TO_SPEECH"),
    # transformers cannot train v2's text-to-unit model on given durations.
    "large-speech": Case(mode="SPEECH_TO_SPEECH", peers=()),
    "large-units": Case(mode="TEXT_TO_SPEECH", peers=()),
    "plain-path": Case(settings=(("fast", False),), peers=()),
    "all-weights-in-16gb": Case(config="24gb", card_gib=16, peers=(), steps=200),
    "24gb": Case(config="24gb", card_gib=24, peers=()),
    "80gb": Case(config="80gb", card_gib=79, peers=()),
}


class Bench:
    def __init__(self, arguments, folder):
        self._arguments, self._folder = arguments, folder

    def compare(self, case):
        folder, lora = self._corpus(case.size), case.config == "16gb"
        job = {"mode": case.mode, "memory_gib": case.card_gib and case.card_gib - CONTEXT_GIB}
        job["steps"] = case.steps or self._arguments.steps
        settings = dict(case.settings)
        if case.card_gib:
            settings["data.memory_limit"] = f"{job['memory_gib']}GiB"
        ours = self._run("ours", folder, **job, data="usual", config=case.config, settings=settings)
        peers = [
            self._run("peer", folder, **job, lora=lora, **choice) | choice
            for values in case.peers
            for choice in [dict(zip(("clips", "frames", "checkpointing"), values, strict=True))]
        ]
        about = json.loads((folder / "about.json").read_text())
        for one in filter(_speed, [ours, *peers]):
            flops = flops_per_audio_second(about, case.mode, lora=lora)
            one["useful_tflop_per_s"] = _speed(one) * flops / 1e12
        best = max(peers, key=_speed, default={})
        ratio = _speed(ours) / _speed(best) if _speed(ours) and _speed(best) else None
        return {"speed_ratio": ratio, "ours": ours, "transformers": best}

    def plan(self):
        """Each recipe's estimate for five clips, beside a run on such clips."""
        words = ["plan", "--model", self._arguments.large, "--memory", "80GiB", "--json"]
        printed = subprocess.check_output([sys.executable, "-m", "speech_finetune", *words])
        results = {}
        for recipe in json.loads(printed)["recipes"]:
            checkpointing = "checkpointing" in recipe["recipe"]
            settings = {"data.batch_size": 5, "model.activation_checkpointing": checkpointing}
            job = {"mode": None, "memory_gib": None, "steps": 2, "config": recipe["config"]}
            ours = self._run("ours", self._corpus("large"), **job, data="equal", settings=settings)
            estimate = recipe["peak_bytes"] / 2**30
            ratio = estimate / ours["peak_gib"] if "peak_gib" in ours else None
            results[recipe["config"]] = {"plan_ratio": ratio, "estimate_gib": estimate, **ours}
        return results

    def _corpus(self, size):
        folder = self._folder / size
        if not folder.exists():
            words = [folder, getattr(self._arguments, size), str(self._arguments.clips)]
            subprocess.run([sys.executable, HERE / "corpus.py", *words], check=True)
        return folder

    def _run(self, side, folder, **job):
        """In a new process. A job that fails, as for lack of memory, says so and stops no other."""
        arguments, result = self._arguments, self._folder / "result.json"
        result.unlink(missing_ok=True)
        job |= {"folder": str(folder), "result": str(result)}
        job |= {"device": arguments.device, "warm": arguments.warm}
        command = [sys.executable, HERE / f"{side}.py", json.dumps(job)]
        try:
            status = subprocess.run(command, stdout=sys.stderr, timeout=arguments.limit).returncode
        except subprocess.TimeoutExpired:
            return {"failed": f"not done in {arguments.limit} s"}
        return json.loads(result.read_text()) if result.exists() else {"failed": f"status {status}"}


def _speed(figures):
    return figures.get("audio_s_per_s", 0)


def main():
    names = [*CASES, "plan"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(names)}")
    parser.add_argument("--large", default="seamlessM4T_v2_large", metavar="MODEL")
    parser.add_argument("--medium", default="seamlessM4T_medium", metavar="MODEL")
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark itself out")
    parser.add_argument("--clips", type=int, default=3000, help="in the corpus")
    parser.add_argument("--warm", type=int, default=6, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=30, help="timed steps")
    parser.add_argument("--limit", type=int, default=600, help="seconds for each job")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"there is no case {min(unknown)}. Use {', '.join(names)}.")
    if arguments.device == "cuda":
        import torch

        if not torch.cuda.device_count():
            parser.error("there is no GPU. To try the benchmark out, see docs/performance.md.")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments, Path(folder))
        for name in arguments.cases or names:
            result = bench.plan() if name == "plan" else bench.compare(CASES[name])
            rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 2))
            print(json.dumps({"case": name, **rounded}), flush=True)


if __name__ == "__main__":
    main()
