"""Runs on the fast path, and the same batches on the plain path."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from speech_finetune.training import run
from speech_finetune.training.fast import cuda_graph

from replaying import CpuCapturer
from support import load, metric, train

NO_CHANCE = {"model.dropout": 0.0, "spec_augment.enabled": False}


def train_fast(out, device, settings=None, **options):
    return train(out, {"fast": True, "trainer.accelerator": device} | (settings or {}), **options)


def train_plain(out, device, settings=None, **options):
    """With filled batches, as a fast run has when it is resumed with `fast=false`."""
    loaders = run.Loaders

    def filled(trainer, plan, profile, _, module):
        return loaders(trainer, plan, profile, plan.budget(plan.config.data.batch_size), module)

    settings = {"fast": False, "trainer.accelerator": device} | (settings or {})
    with patch.object(run, "Loaders", filled):
        return train(out, settings, **options)


@contextmanager
def graphs_on(device):
    """Yield a list of the capturers that runs ask for. A CPU gets one that imitates CUDA's."""
    real, capturers = cuda_graph.capturer_for, []

    def capturer_for(place):
        capturers.append(CpuCapturer() if device == "cpu" else real(place))
        return capturers[-1]

    with patch.object(cuda_graph, "capturer_for", capturer_for):
        yield capturers


def assert_same_figures(first, second, bound=1e-4):
    for name in "train_loss", "eval_loss", "grad_norm", "learning_rate":
        assert metric(first, name) == pytest.approx(metric(second, name), rel=bound), name


def distance(first, second):
    """Between the weights of two saved models."""
    ours, theirs = load(first).state_dict(), load(second).state_dict()
    return sum(float((ours[name] - theirs[name]).float().square().sum()) for name in ours) ** 0.5
