"""The shapes stay with a model, whatever is done to it."""

import copy
import io

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from speech_mup_shapes import (
    MupError,
    get_base_shapes,
    init_like_base,
    set_base_shapes,
)

from narrow import TOKENS, Net, after_two_steps, on_two_ranks, shapes_of, wide


def saved(content):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_meta(model):
    empty = copy.deepcopy(model).to("meta").to_empty(device="cpu")
    empty.load_state_dict(dict(model.state_dict()), assign=True)
    return empty


def through_a_checkpoint(model):
    """The new model is never given its shapes."""
    fresh = Net(128)
    fresh.load_state_dict(saved(model.state_dict()))
    return fresh


def compiled_first(model):
    fresh = torch.compile(Net(128), backend="aot_eager", fullgraph=True)
    set_base_shapes(fresh, shapes_of())._orig_mod.load_state_dict(model.state_dict())
    return fresh


def with_checkpointing(model):
    model.up = checkpoint_wrapper(model.up)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [copy.deepcopy, through_meta, through_a_checkpoint, compiled_first, with_checkpointing],
)
def test_a_changed_model_trains_the_same(change):
    model = change(wide())
    assert get_base_shapes(model) == shapes_of()
    assert after_two_steps(model) == pytest.approx(after_two_steps(wide()), abs=1e-5)


def test_it_can_be_exported():
    model = wide()
    torch.testing.assert_close(
        torch.export.export(model, (TOKENS,)).module()(TOKENS), model(TOKENS)
    )


def test_ddp_and_fsdp2_train_the_same(tmp_path):
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path / "store", after_two_steps(wide())), 2)


@pytest.mark.parametrize("keeps_metadata", [True, False])
@pytest.mark.parametrize("loads_first", [True, False])
def test_resuming_never_rescales(loads_first, keeps_metadata):
    trained, resumed = wide(), Net(128)
    state = saved(trained.state_dict() if keeps_metadata else dict(trained.state_dict()))
    if not loads_first:
        set_base_shapes(resumed, shapes_of())
    resumed.load_state_dict(state)
    set_base_shapes(resumed, shapes_of())
    torch.testing.assert_close(resumed.state_dict(), state, atol=0, rtol=0)
    with pytest.raises(MupError, match="from a checkpoint"):
        init_like_base(resumed, Net(32))


def test_a_checkpoint_without_the_readout_is_not_rescaled_either():
    body = {name: one for name, one in wide().state_dict().items() if "head" not in name}
    (model := Net(128)).load_state_dict(body, strict=False)
    assert torch.equal(set_base_shapes(model, shapes_of()).up.bias, body["up.bias"])


def test_rescaling_happens_once_and_waits_for_values():
    with torch.device("meta"):
        model = set_base_shapes(Net(128), shapes_of())
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    for layer in model.children():
        layer.reset_parameters()
    for _ in range(2):
        set_base_shapes(model, shapes_of())
        torch.testing.assert_close(model.state_dict(), wide().state_dict())


def test_a_checkpoint_with_another_base_or_a_later_format_is_refused():
    other, state = set_base_shapes(Net(128), Net(16)), wide().state_dict()
    with pytest.raises(MupError, match=r"head\.weight has the base shape \[None, 16\] already"):
        other.load_state_dict(state)
    with pytest.raises(MupError, match=r"head\.weight has the base shape \[None, 32\] already"):
        set_base_shapes(through_a_checkpoint(wide()), Net(16))
    state._metadata["head"]["mup"]["format_version"] = 2
    with pytest.raises(MupError, match="Upgrade"):
        Net(128).load_state_dict(state)


def test_shapes_from_a_checkpoint_serve_a_model_inside_another():
    def inside(model):
        return torch.nn.ModuleDict({"network": model})

    fresh = inside(Net(128))
    fresh.load_state_dict(saved(inside(wide()).state_dict()))
    assert get_base_shapes(fresh) == {f"network.{name}": one for name, one in shapes_of().items()}
