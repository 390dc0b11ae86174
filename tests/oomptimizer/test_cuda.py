"""The CUDA meter."""

from functools import partial

import pytest
import torch

from speech_oomptimizer import Distributed, DoesNotFitError, OomptimizerError
from speech_oomptimizer.example import FramedAudioModel

from probed import MIB, five_percent_more, profile

pytestmark = pytest.mark.cuda
BUILD = partial(FramedAudioModel, scratch_mb_per_frame=0.5)


def trains_within(budget, rows, seconds):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(budget / torch.cuda.mem_get_info()[1])
    model = BUILD().cuda()
    batch = {
        "audio": torch.randn(rows, int(seconds * 16000), device="cuda"),
        "audio_lens": torch.full((rows,), int(seconds * 16000), device="cuda"),
        "tokens": torch.zeros(rows, 1, dtype=torch.long, device="cuda"),
    }
    try:
        for _ in range(2):
            model.training_step(batch, 0)["loss"].backward()
    except torch.cuda.OutOfMemoryError:
        return False
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return True


def test_each_answer_trains_within_the_budget_and_is_not_far_below_it():
    result = profile(BUILD, [2, 8], device="cuda", memory_limit="2GiB")
    for seconds, size in zip(result.bucket_duration_bins, result.bucket_batch_size, strict=True):
        assert trains_within(result.budget_bytes, size, seconds)
        assert not trains_within(result.budget_bytes, five_percent_more(size + size // 20), seconds)


def test_the_callers_model_and_the_gpu_are_left_as_they_were():
    model = BUILD().cuda()
    weights, generator = model.embed.weight.clone(), torch.cuda.get_rng_state()
    profile(model, device="cuda", memory_limit="512MiB", precision="16-mixed")
    assert torch.equal(model.embed.weight, weights)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    assert torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda").is_cuda


def test_limits_that_cannot_be_met_are_explained():
    with pytest.raises(DoesNotFitError):
        profile(BUILD, [100], device="cuda", memory_limit="256MiB")
    with pytest.raises(OomptimizerError, match="has only"):
        profile(BUILD, device="cuda", memory_limit="100TiB")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_ranks_run_on_nccl(strategy):
    ranks = Distributed(nproc_per_node=min(2, torch.cuda.device_count()), strategy=strategy)
    result = profile(BUILD, [5], device="cuda", memory_limit="1GiB", distributed=ranks)
    assert 0.7 < result.peak_bytes[0] / result.budget_bytes <= 1
