"""Time `speech_finetune.train` on a prepared workload, and print one JSON line."""

import json
import resource
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch

import speech_finetune
from speech_finetune.training.module import FinetuneModule


def measure(workload, mode, folder):
    """As in the baseline: one untimed step, then whole epochs, with no evaluation or checkpoint."""
    recipe = workload["training"]
    settings = {
        "seed": workload["seed"],
        "data.batch_size": recipe["batch_size"],
        "data.max_batch_frames": recipe["max_src_tokens"],
        "data.num_workers": recipe["loader_workers"],
        **{f"optim.{name}": recipe[name] for name in ("lr", "warmup_steps", "label_smoothing")},
        "trainer.accelerator": "cpu",
        "trainer.limit_val_batches": 0,
        "trainer.enable_checkpointing": False,
    }

    def train(data, epochs):
        paths = folder / "model", folder / data, folder / "warm-up.jsonl", folder / "run"
        overrides = settings | {"trainer.max_epochs": epochs}
        return speech_finetune.train(*paths, mode=mode, overrides=overrides, overwrite=True)

    train("warm-up.jsonl", 1)
    clock = []
    FinetuneModule.on_train_start = FinetuneModule.on_train_epoch_end = lambda _: clock.append(
        time.process_time()
    )
    epochs = 2 if mode == "TEXT_TO_SPEECH" else 1
    steps = train("train.jsonl", epochs).steps // epochs
    audio = sum(clip["seconds"] for clip in workload["clips"])
    speeds = [audio / (end - start) for start, end in pairwise(clock)]
    return {
        "audio_s_per_cpu_s": speeds[0],
        "later_audio_s_per_cpu_s": speeds[1] if epochs > 1 else None,
        "steps": steps,
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


if __name__ == "__main__":
    file, mode, folder = sys.argv[1:]
    torch.set_num_threads(1)
    print(json.dumps(measure(json.loads(Path(file).read_text()), mode, Path(folder))))
