"""Compiles each kernel for the compute capability that is given, which takes no GPU.

The product's own code launches them, so the arguments are those of a real run. A second
argument, `all`, adds the other dtypes, widths and options.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from speech_finetune.model.fixed_layout import FixedLayout
from speech_finetune.model.kernels.attention import WIDEST_HEAD, Relative, attend
from speech_finetune.model.kernels.cross_entropy import cross_entropy
from speech_finetune.model.kernels.depthwise import depthwise_conv
from speech_finetune.model.kernels.dropout import seeded_dropout
from speech_precision.flash_step import Trained, adam_step

LAYOUT, SEED = FixedLayout(torch.tensor([40]), 64, 40), torch.tensor([1])
launch = JITFunction.run


def only_compile(self, *arguments, **options):
    kernel = launch(self, *arguments, **options | {"warmup": True})
    print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared}), flush=True)


def attention(dtype, width, kinds=range(3)):
    q = torch.zeros(64, 16, width, dtype=dtype, requires_grad=True)
    shaw, table = q.new_zeros(64, 16, 80), q.new_zeros(79, 16, width).requires_grad_()
    options = [
        {"relative": Relative(), "causal": True, "dropout": 0.1, "seed": SEED},
        {"relative": Relative(shaw, None, 64, 8)},
        {"relative": Relative(q, table)},
        {"relative": Relative(), "dropout": 0.1, "seed": SEED},
        {"relative": Relative()},
        {"relative": Relative(), "causal": True},
        {"relative": Relative(q, table.detach())},
    ]
    for kind in kinds:
        attend(q, q, q, LAYOUT, LAYOUT, **options[kind]).sum().backward()


def others(dtype):
    seqs = torch.zeros(64, 1024, dtype=dtype, requires_grad=True)
    taps = torch.zeros(1024, 1, 31, requires_grad=True)
    seeded_dropout(depthwise_conv(seqs, taps, LAYOUT, 30), SEED, 0.1).sum().backward()
    states, table = torch.zeros(2, 8, dtype=dtype), torch.zeros(256102, 8, dtype=dtype)
    for wanted, factor in (True, None), (True, torch.ones(())), (False, None):
        labels = torch.tensor([1, 2])
        cross_entropy(states, table, (wanted, wanted), factor, labels=labels, spread=0.2)
    weight = torch.zeros(4096, dtype=dtype)
    state = {"step": torch.tensor(0), "error_bits": torch.zeros(4096, dtype=torch.int16)}
    for name, kind in ("exp_avg", torch.int8), ("exp_avg_sq", torch.uint8):
        state[name] = SimpleNamespace(quantized=weight.to(kind), scales=weight[:128].half())
    settings = {"lr": 0.1, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0.1}
    flags = torch.ones(()), torch.zeros(())
    adam_step([Trained(weight, weight, state)], settings, *flags, limit=1.0, is_decoupled=True)


if __name__ == "__main__":
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
    driver.set_active(card)
    JITFunction.run = only_compile
    others(torch.bfloat16)
    attention(torch.bfloat16, 64)
    if sys.argv[2:] == ["all"]:
        others(torch.float16)
        attention(torch.bfloat16, 64, range(3, 7))
        for dtype, width in (torch.float16, 64), (torch.float32, 64), (torch.float32, 8):
            attention(dtype, width)
        for width in 16, WIDEST_HEAD:
            attention(torch.bfloat16, width)
