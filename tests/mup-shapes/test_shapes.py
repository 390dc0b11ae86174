"""Making, storing and applying shapes, and agreeing with `mup`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from speech_mup_shapes import (
    MuConv1dReadout,
    MupError,
    MuReadout,
    attention_scale,
    get_base_shapes,
    init_like_base,
    init_normal,
    load_base_shapes,
    make_base_shapes,
    param_groups,
    save_base_shapes,
    set_base_shapes,
)

from narrow import TOKENS, Net, loss_of, rates, shapes_of, wide

MUPS_SHAPES = {
    **{name: [32] for name in ("conv.bias", "down.bias", "norm.bias", "norm.weight")},
    **{name: [None, 32] for name in ("embed.weight", "head.weight")},
    "conv.weight": [32, 32, None],
    "down.weight": [32, 128],
    "head.bias": [None],
    "up.bias": [128],
    "up.weight": [128, 32],
}


@pytest.fixture
def mup():
    return pytest.importorskip("mup", reason="needs mup, the reference")


def test_the_shapes_and_rates_are_those_that_mup_gives():
    assert shapes_of() == MUPS_SHAPES
    model = wide()
    given = rates(model, param_groups(model, lr=0.001, weight_decay=0.1))
    hidden = "conv.weight", "up.weight", "down.weight"
    assert given == {name: (0.00025, 0.4) if name in hidden else (0.001, 0.1) for name in given}


def test_each_library_reads_the_others_file(mup, tmp_path):
    ours, theirs = tmp_path / "ours.bsh", tmp_path / "theirs.bsh"
    make_base_shapes(Net(32), Net(64), ours)
    mup.make_base_shapes(Net(32, mup.MuReadout), Net(64, mup.MuReadout), str(theirs))
    assert ours.read_text().splitlines()[3:] == theirs.read_text().splitlines()[3:]
    assert get_base_shapes(set_base_shapes(Net(128), theirs)) == MUPS_SHAPES
    assert mup.set_base_shapes(Net(128, mup.MuReadout), str(ours)).head.width_mult() == 4


@pytest.mark.parametrize("inner", [512, 200])
@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_ten_steps_match_mup(mup, name, inner, tmp_path):
    save_base_shapes(MUPS_SHAPES, file := str(tmp_path / "base.bsh"))
    torch.manual_seed(0)
    theirs = mup.set_base_shapes(Net(128, mup.MuReadout, inner), file)
    torch.manual_seed(0)
    ours = set_base_shapes(Net(128, inner=inner), file)
    settings = {"lr": 0.001, "weight_decay": 0.1}
    for model, optimizer in (
        (theirs, getattr(mup, f"Mu{name}")(theirs.parameters(), **settings)),
        (ours, getattr(torch.optim, name)(param_groups(ours, name, **settings))),
    ):
        first = loss_of(model).item()
        for _ in range(10):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
        assert loss_of(model) < first
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


@given(
    st.dictionaries(
        st.one_of(st.text(min_size=1), st.sampled_from(["0", "no", "null", "1e3", "a: b"])),
        st.lists(st.one_of(st.none(), st.integers(1, 10**6)), max_size=4),
        min_size=1,
    )
)
def test_any_shapes_come_back_from_their_file(tmp_path_factory, shapes):
    save_base_shapes(shapes, path := tmp_path_factory.getbasetemp() / "any.bsh")
    assert load_base_shapes(path) == shapes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_edited_by_hand_reads_the_same(encoding, tmp_path):
    (tmp_path / "f").write_bytes(
        "a:\xa0['32', ~]\r\n\r\n0:\r\n- 8.0\r\n- None\r\n".encode(encoding)
    )
    assert load_base_shapes(tmp_path / "f") == {"a": [32, None], "0": [8, None]}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "lists no parameters"),
        ("a: [1]\nb: [1, -2]", "line 2: an axis of b is '-2'"),
        ("a: [1]\na: [2]", "line 2: a appears twice"),
        ("model: {width: 3}", "line 1: .*Is this a shape file"),
        ("a: [1\n", "line 2: not valid YAML"),
        ("a: !!python/object/apply:os.system [ls]", "an axis of a is 'ls'"),
    ],
)
def test_a_bad_file_is_refused_by_line(text, complaint, tmp_path):
    (tmp_path / "f.bsh").write_text(text)
    with pytest.raises(MupError, match=f"f.bsh.*{complaint}"):
        load_base_shapes(tmp_path / "f.bsh")


def test_a_prefix_from_ddp_comes_off_whole():
    wrapped = {f"module.{name}": shape for name, shape in MUPS_SHAPES.items()}
    assert get_base_shapes(set_base_shapes(Net(64), wrapped)) == MUPS_SHAPES


def test_a_tied_readout_has_a_bias_for_each_token_and_leaves_the_embedding_alone():
    torch.manual_seed(0)
    plain, model = Net(128, "tied"), wide(head="tied")
    assert "head.weight" not in get_base_shapes(model)
    assert torch.equal(model.embed.weight, plain.embed.weight)
    states = torch.randn(3, 128)
    torch.testing.assert_close(model.head(states), states @ model.embed.weight.T / 4)


def test_a_convolutional_readout_is_scaled_or_refused():
    def build(width, head):
        return nn.Sequential(nn.Conv1d(4, width, 3), head(width, 9, 1))

    with pytest.raises(MupError, match=r"1\.weight maps the width to a fixed size"):
        set_base_shapes(build(64, nn.Conv1d), build(16, nn.Conv1d))
    with pytest.raises(MupError, match=r"1\.weight maps the width to a fixed size"):
        set_base_shapes(build(64, nn.ConvTranspose1d), build(16, nn.ConvTranspose1d))
    head = set_base_shapes(build(64, MuConv1dReadout), build(16, MuConv1dReadout))[1]
    states = torch.randn(2, 64, 5)
    torch.testing.assert_close(head(states), torch.conv1d(states / 4, head.weight, head.bias))


def test_the_readouts_options():
    def build(width):
        return nn.Sequential(MuReadout(width, 3, readout_zero_init=True, output_mult=6.0))

    (head,) = set_base_shapes(build(8), build(4))
    assert not head(torch.ones(8)).any()
    nn.init.ones_(head.weight)
    assert head(torch.ones(8)).tolist() == [24] * 3


def test_attention_equals_the_standard_at_the_base_and_nemos_by_default():
    assert (attention_scale(16, 16), attention_scale(64, 16), attention_scale(32)) == (
        0.25,
        1 / 16,
        0.25,
    )


def test_own_groups_are_split_and_frozen_parameters_left_out():
    model = wide()
    model.down.requires_grad_(False)
    own = [
        {"params": model.up.parameters(), "lr": 8.0, "betas": (0.5, 0.5)},
        {"params": [model.conv.weight, model.down.weight], "weight_decay": 2.0},
    ]
    groups = param_groups(model, lr=1.0, weight_decay=0.1, groups=own, scale_decay=False)
    assert rates(model, groups) == {
        "up.bias": (8, 0.1),
        "up.weight": (2, 0.1),
        "conv.weight": (0.25, 2),
    }
    assert [group.get("betas") for group in groups] == [(0.5, 0.5), (0.5, 0.5), None]


def test_flashoptim_takes_the_groups():
    flashoptim = pytest.importorskip("flashoptim", reason="needs flashoptim")
    on_cpu = {"quantize": False, "master_weight_bits": None, "fused": False}
    models = wide(), wide()
    for model, kind, options in zip(
        models, (torch.optim.AdamW, flashoptim.FlashAdamW), ({}, on_cpu), strict=True
    ):
        optimizer = kind(param_groups(model, lr=0.01, weight_decay=0.1), lr=0.01, **options)
        model.up.weight.grad = torch.ones_like(model.up.weight)
        optimizer.step()
    torch.testing.assert_close(models[0].up.weight, models[1].up.weight)


def test_init_normal_shrinks_only_hidden_matrices():
    model = wide(256, head="tied")
    model.embed.padding_idx = 0
    init_normal(model, std=0.1)
    deviations = [model.embed.weight[1:].std().item(), model.up.weight.std().item()]
    assert deviations == pytest.approx([0.1, 0.1 / 8**0.5], rel=0.03)
    assert not torch.cat([model.embed.weight[0], model.up.bias, model.norm.weight - 1]).any()


def test_init_like_base_gives_what_rescaling_the_default_does_and_can_be_repeated():
    default = wide(256)
    model, base = set_base_shapes(Net(256), shapes_of(), rescale_params=False), Net(32)
    for _ in range(2):
        init_like_base(model, base)
        for name, wanted in default.named_parameters():
            if name != "head.bias":
                size = model.get_parameter(name).norm().item()
                assert size == pytest.approx(wanted.norm().item(), rel=0.25), name
    with pytest.raises(MupError, match=r"embed\.weight is \[50, 64\].*base width"):
        init_like_base(model, Net(64))


def deep(width, depth):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def tied_by_hand(width):
    model = Net(width, nn.Linear)
    model.head.weight = model.embed.weight
    return model


def grown_since():
    model = wide()
    model.adapter = nn.Linear(2, 2)
    return model


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: make_base_shapes(Net(32), Net(32)), r"identical.*embed\.weight"),
        (lambda: make_base_shapes(deep(8, 2), deep(16, 3)), r"only the delta model has 2\.weight"),
        (
            lambda: make_base_shapes(nn.Linear(2, 2), nn.Conv1d(4, 4, 1)),
            "weight has another number",
        ),
        (lambda: make_base_shapes(nn.LazyLinear(2), nn.LazyLinear(4)), "weight has no shape yet"),
        (lambda: set_base_shapes(Net(64, "tied"), MUPS_SHAPES), r"only the base has head\.weight"),
        (lambda: set_base_shapes(Net(64, nn.Linear), MUPS_SHAPES), r"head\.weight .* unscaled"),
        (lambda: set_base_shapes(tied_by_hand(64), tied_by_hand(32)), r"head\.weight .* unscaled"),
        (
            lambda: set_base_shapes(Net(64), MUPS_SHAPES | {"up.bias": [1, 2]}),
            r"up\.bias is \[256\]",
        ),
        (
            lambda: set_base_shapes(nn.Conv1d(4, 4, 4), nn.Conv1d(2, 2, 2)),
            "weight grows along more",
        ),
        (lambda: set_base_shapes(Net(64), MUPS_SHAPES, exempt=["haed"]), "no module haed"),
        (lambda: Net(64)(TOKENS), "MuReadout has no base shape"),
        (lambda: param_groups(grown_since(), lr=1), r"no base shape for adapter\.weight"),
        (lambda: param_groups(wide().parameters(), lr=1), "Pass the model itself"),
        (lambda: param_groups(wide(), "lion", lr=1), "Use adam"),
    ],
)
def test_mistakes_name_the_parameter(mistake, complaint):
    with pytest.raises(MupError, match=complaint):
        mistake()
