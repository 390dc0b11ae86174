"""Small models with a width, and what is done to them in other processes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from speech_mup_shapes import (
    MuReadout,
    MuSharedReadout,
    get_base_shapes,
    init_like_base,
    init_normal,
    make_base_shapes,
    param_groups,
    set_base_shapes,
)

TOKENS = torch.arange(48).reshape(4, 12) * 7 % 50


class Net(nn.Module):
    def __init__(self, width, head=MuReadout, inner=None):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.conv = nn.Conv1d(width, width, 3)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, inner or 4 * width)
        self.down = nn.Linear(inner or 4 * width, width)
        self.head = MuSharedReadout(self.embed.weight) if head == "tied" else head(width, 50)

    def forward(self, tokens):
        states = self.norm(self.conv(self.embed(tokens).mT).mT)
        return self.head(self.down(self.up(states).relu()))

    def example_loss(self):
        return loss_of(self)


def loss_of(model):
    return cross_entropy(model(TOKENS).flatten(0, 1), TOKENS[:, 2:].flatten())


def shapes_of(**options):
    with torch.device("meta"):
        return make_base_shapes(Net(32, **options), Net(64, **options))


def wide(width=128, seed=0, **options):
    torch.manual_seed(seed)
    return set_base_shapes(Net(width, **options), shapes_of(**options))


def rates(model, groups):
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return {names[id(p)]: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}


def after_two_steps(model):
    optimizer = torch.optim.AdamW(param_groups(model, lr=0.01, weight_decay=0.1), foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return loss_of(model).item()


def on_two_ranks(rank, store, expected):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    models = [DistributedDataParallel(wide())]
    if hasattr(fsdp, "fully_shard"):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        fsdp.fully_shard((sharded := wide()).up, mesh=mesh)
        models.append(fsdp.fully_shard(sharded, mesh=mesh))
    for model in models:
        assert get_base_shapes(model) == shapes_of()
        assert after_two_steps(model) == pytest.approx(expected, abs=1e-5)
        init_normal(model, std=1.0)
        init_like_base(model, Net(32))
    dist.barrier()
