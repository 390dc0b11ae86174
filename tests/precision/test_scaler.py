import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from speech_precision import HysteresisScaler, PrecisionError


def scales(scaler, overflows):
    """Take a real step for each entry, and return the scale after each."""
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer, seen = torch.optim.SGD([weight], lr=1), []
    for overflow in overflows:
        optimizer.zero_grad()
        scaler.scale(weight * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    assert weight.item() == -sum(not overflow for overflow in overflows)
    return seen


@pytest.mark.parametrize(
    ("hysteresis", "steps", "wanted"),
    [
        (1, "x.x", [8, 8, 4]),
        (2, "xxx", [16, 8, 4]),
        (2, "x..x", [16, 16, 16, 8]),  # Clean steps alone bring no lives back.
        (2, "x...xx", [16, 16, 16, 32, 32, 16]),  # Growth does.
        (2, "..x...", [16, 16, 16, 16, 16, 32]),  # A forgiven overflow still restarts the count.
        (1, "xxxxx", [8, 4, 2, 1, 1]),
    ],
)
def test_megatron_cores_rule(hysteresis, steps, wanted):
    scaler = HysteresisScaler(init_scale=16, growth_interval=3, hysteresis=hysteresis)
    assert scales(scaler, [step == "x" for step in steps]) == wanted


@given(
    st.lists(st.booleans(), max_size=10), st.lists(st.booleans(), max_size=10), st.integers(1, 4)
)
def test_saved_state_continues_the_same_sequence(before, after, hysteresis):
    def new():
        return HysteresisScaler(init_scale=16, growth_interval=2, hysteresis=hysteresis)

    first, second = new(), new()
    scales(first, before)
    second.load_state_dict(first.state_dict())
    assert scales(second, after) == scales(first, after)


def test_the_defaults_are_megatrons():
    assert HysteresisScaler().state_dict() == {
        "format_version": 1,
        "scale": 2**32,
        "growth_interval": 1000,
        "growth_factor": 2,
        "backoff_factor": 0.5,
        "hysteresis_tracker": 2,
        "_growth_tracker": 0,
    }


def test_torchs_state_loads_and_a_later_format_does_not():
    scaler = HysteresisScaler()
    scaler.load_state_dict(torch.amp.GradScaler("cpu", init_scale=64).state_dict())
    assert scales(scaler, [True, True]) == [64, 32]
    with pytest.raises(PrecisionError, match="Upgrade"):
        scaler.load_state_dict(scaler.state_dict() | {"format_version": 2})


def test_a_run_that_can_only_skip_says_so_once(announced):
    scaler = HysteresisScaler(init_scale=2, hysteresis=1)
    scales(scaler, [True])
    assert announced() == []
    scales(scaler, [True] * 3)
    assert ["updates are being skipped" in line for line in announced()] == [True]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hysteresis", 0),
        ("hysteresis", True),
        ("growth_interval", 1.5),
        ("init_scale", "2**32"),
        ("init_scale", 0.5),
        ("init_scale", float("nan")),
        ("growth_factor", 1),
        ("backoff_factor", 1),
        ("min_scale", 0),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(PrecisionError, match=f"^{name} is "):
        HysteresisScaler(**{name: value})
