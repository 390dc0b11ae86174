import math

import pytest
import torch
from torch import nn

from speech_mup_shapes import CoordinateCheck, MupError, coordinate_check, set_base_shapes

from narrow import Net, loss_of, shapes_of

WIDTHS = 32, 64, 128, 256


@pytest.mark.parametrize(("algorithm", "lr"), [("adam", 1e-3), ("sgd", 1e-2)])
@pytest.mark.parametrize("options", [{}, {"head": "tied"}])
def test_mup_passes(options, algorithm, lr):
    def build(width):
        return set_base_shapes(Net(width, **options), shapes_of(**options))

    before = torch.get_rng_state()
    result = coordinate_check(build, loss_of, WIDTHS, algorithm=algorithm, lr=lr)
    assert result.passed, result
    assert list(result.slopes) == ["embed", "conv", "norm", "up", "down", "head", "(model)"]
    assert torch.equal(before, torch.get_rng_state())


def test_the_standard_parametrization_fails_from_the_first_hidden_layer_on():
    result = coordinate_check(lambda width: Net(width, nn.Linear), loss_of, WIDTHS)
    assert result.offenders[0] == "conv"
    assert "conv" in str(result)


def test_an_exempt_readout_that_nobody_scales_is_caught():
    def build(width):
        return set_base_shapes(Net(width, nn.Linear), shapes_of(), exempt=["head"])

    assert "head" in coordinate_check(build, loss_of, WIDTHS).offenders


def test_logits_are_seen_inside_torchs_own_attention_despite_masks_and_dropout():
    def build(width):
        return nn.TransformerEncoderLayer(width, 2, width, dropout=0.5, batch_first=True)

    def loss(layer):
        causal = nn.Transformer.generate_square_subsequent_mask(6)
        return layer(torch.randn(2, 6, layer.linear1.in_features), causal)[..., 0].mean()

    result = coordinate_check(build, loss, WIDTHS, lr=1e-5, seeds=1)
    assert 0 < result.changes["self_attn (attention logits)"][0] < 0.01


def test_a_layer_that_diverges_offends_and_can_be_drawn(tmp_path):
    result = CoordinateCheck([1, 2], {"flat": [1, 1], "$nan$": [1, math.nan], "x": [1, 2]}, 0.1)
    assert result.slopes == pytest.approx({"flat": 0, "$nan$": math.inf, "x": 1})
    result.plot(tmp_path / "plot.svg")
    assert "failed" in (tmp_path / "plot.svg").read_text()


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(MupError, match="at least two"):
        coordinate_check(Net, loss_of, [64, 64])
    with pytest.raises(MupError, match="No activation changed"):
        coordinate_check(Net, lambda model: model.up.weight.sum(), [8, 16])
    with pytest.raises(MupError, match="same size"):
        coordinate_check(lambda width: Net(8, nn.Linear), loss_of, [8, 16])
