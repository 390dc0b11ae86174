"""Timing the steps of one job, in that job's own process."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch


def read_job():
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    job.folder = Path(job.folder)
    return job


class Meter:
    """Passes over `job.warm` steps, times `job.steps`, writes `job.result` and ends the process."""

    def __init__(self, job):
        self._job, self._born, self._seen, self._audio = job, time.perf_counter(), 0, 0.0
        self._on_gpu = job.device == "cuda"
        if job.memory_gib and self._on_gpu:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, job.memory_gib * 2**30 / total))

    def _now(self):
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def after_step(self, audio_seconds):
        self._seen += 1
        if self._seen == self._job.warm:
            self._start, self._audio = self._now(), 0.0
        else:
            self._audio += audio_seconds
        if self._seen == self._job.warm + self._job.steps:
            self._finish(self._now() - self._start)

    def _finish(self, seconds):
        figures = {
            "audio_s_per_s": self._audio / seconds,
            "ms_per_step": 1000 * seconds / self._job.steps,
            "audio_s_per_step": self._audio / self._job.steps,
            "start_up_s": self._start - self._born,
        }
        if self._on_gpu:
            figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
            figures["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
        Path(self._job.result).write_text(json.dumps(figures))
        os._exit(0)  # Or the run would go on, and save a model.
