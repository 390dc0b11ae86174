"""`hatch run test:alone` runs these with the real nemo-automodel."""

import importlib.util
import sys

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from speech_precision import PrecisionError, resolve_trainer_cfg

needs_automodel = pytest.mark.skipif(
    importlib.util.find_spec("nemo_automodel") is None,
    reason="needs nemo-automodel, which conflicts with fairseq2",
)


class Parallel(DDPStrategy):
    """Holds its settings as NeMo's AutomodelParallelStrategy does."""

    def __init__(self, distributed_config=None, moe_config=None):
        super().__init__()
        self._distributed_config, self._moe_config = distributed_config, moe_config


def strategy(**settings):
    config = {"strategy": {"_target_": f"{__name__}.Parallel", **settings}}
    return resolve_trainer_cfg(config, allow=__name__)["strategy"]


@needs_automodel
@pytest.mark.parametrize("is_recursive", [True, False])
def test_mappings_become_automodels_dataclasses(is_recursive):
    policy = {
        "_target_": "torch.distributed.fsdp.MixedPrecisionPolicy",
        "param_dtype": "torch.bfloat16",
        "reduce_dtype": "float32",
    }
    built = strategy(
        _recursive_=is_recursive,
        distributed_config={"sequence_parallel": True, "mp_policy": policy},
        moe_config={"reshard_after_forward": True},
    )
    fsdp, moe = built._distributed_config, built._moe_config
    assert [type(one).__name__ for one in (fsdp, moe)] == ["FSDP2Config", "MoEParallelizerConfig"]
    assert all(type(one).__module__.startswith("nemo_automodel.") for one in (fsdp, moe))
    assert (fsdp.sequence_parallel, moe.reshard_after_forward) == (True, True)
    wanted = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert fsdp.mp_policy == wanted
    assert resolve_trainer_cfg({"strategy": built})["strategy"]._distributed_config is fsdp


@needs_automodel
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sequence_paralel": True}, r"distributed_config: FSDP2Config .*sequence_paralel"),
        ({"autocast_dtype": "load"}, "autocast_dtype is 'load'. Make it a dtype"),
    ],
)
def test_a_wrong_field_is_named(settings, message):
    with pytest.raises(PrecisionError, match=message):
        strategy(distributed_config=settings)


@pytest.mark.parametrize("key", ["distributed_config", "moe_config"])
def test_only_a_mapping_needs_the_package(key, monkeypatch):
    for name in [*(name for name in sys.modules if "nemo_automodel" in name), "nemo_automodel"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert getattr(strategy(**{key: None}), f"_{key}") is None
    with pytest.raises(PrecisionError, match=f"{key} needs nemo-automodel's .* Install"):
        strategy(**{key: {}})
