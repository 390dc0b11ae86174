"""DDP and FSDP2 on the fast path, with compiled layers, against one plain process."""

import pytest
import torch

from fast_runs import NO_CHANCE, assert_same_figures, distance, train_plain
from support import arguments, metric, on_two_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles for the GPU"),
]

# Three batches make two updates, so one rank has a filler.
COMMON = NO_CHANCE | {"data.batch_size": 2, "trainer.max_steps": 3, "optim.lr": 1e-3}
COMMON |= {"optim.warmup_steps": 0, "optim.eps": 1e-5, "eval_steps": 2}
CASES = {
    "speech": {"mode": "SPEECH_TO_SPEECH", "model.activation_checkpointing": True},
    "lora": {"lora.rank": 2},
}
RUNS = [(strategy, case) for strategy in ("ddp", "fsdp2") for case in CASES]


@pytest.fixture(scope="module")
def two(small, tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("two"), []
    for strategy, case in RUNS:
        settings = COMMON | CASES[case] | {"trainer.strategy": strategy}
        settings |= {"fast": True, "model.compile": True}
        words = arguments(folder / f"{strategy}-{case}", settings, data=small / "data")
        words[words.index("--model") + 1] = small / "v2"
        runs.append([*map(str, words)])
    assert on_two_ranks(runs).stderr.count("with Triton kernels, compiled layers") == len(RUNS)
    return folder


@pytest.mark.parametrize(("strategy", "case"), RUNS)
def test_two_ranks_equal_one_that_accumulates(strategy, case, two, small, tmp_path):
    settings = COMMON | CASES[case] | {"trainer.accumulate_grad_batches": 2}
    train_plain(tmp_path, "cpu", settings, model=small / "v2", data=small / "data")
    out = two / f"{strategy}-{case}"
    assert len(metric(out, "train_loss")) == 3
    assert_same_figures(out, tmp_path)
    assert distance(out, tmp_path) < 0.003 * distance(tmp_path, small / "v2")
