"""The model of examples/retro_mutransfer."""

import json
import sys
from pathlib import Path

import pytest
import torch

from speech_mup_shapes import set_base_shapes
from speech_mup_shapes.cli.main import main

from retro import Retro

EXAMPLE = Path(__file__).parents[2] / "examples/retro_mutransfer"
CHUNK = 4


@pytest.mark.parametrize("length", [3, 12, 14, 15])
def test_no_output_sees_a_future_token_or_chunk(length):
    def build(width):
        layers = {"enc_num_layers": 2, "dec_num_layers": 3, "dec_cross_attention": (1, 2)}
        return Retro(width, width, chunk_size=CHUNK, **layers).double()

    def changed_outputs(tokens, neighbours):
        return (model(tokens, neighbours) != logits).any(-1).nonzero().tolist()

    torch.manual_seed(0)
    model = set_base_shapes(build(32), build(16))
    tokens, neighbours = torch.randint(63, (2, length)), torch.randint(63, (2, 4, 2, 2 * CHUNK))
    logits = model(tokens, neighbours)
    for place in range(length):
        other = tokens.clone()
        other[1, place] += 1
        assert changed_outputs(other, neighbours) == [[1, later] for later in range(place, length)]
    for chunk in range(4):
        other = neighbours.clone()
        other[1, chunk, -1, -1] += 1
        first = (chunk + 1) * CHUNK - 1
        assert changed_outputs(tokens, other) == [[1, later] for later in range(first, length)]


@pytest.mark.parametrize(
    ("flags", "first_offender"),
    [
        ("", None),
        ("--no-mup model.base_hidden_size=null", "decoder.0.attention.query"),
        ("model.base_hidden_size=null", "decoder.0.attention (attention logits)"),
    ],
    ids=["muP", "standard", "wrong attention scale"],
)
@pytest.mark.slow
def test_the_coordinate_check(flags, first_offender, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLE)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    code = main(["check", "config.yaml", "--json", f"--plot={tmp_path}/a.png", *flags.split()])
    result = json.loads(capsys.readouterr().out)
    assert (result["widths"], code) == ([64, 128, 256, 512], bool(first_offender))
    assert next(iter(result["offenders"]), None) == first_offender
    assert sum("attention logits" in name for name in result["slopes"]) == 5
