import itertools

import pytest
import torch
from torch.nn.functional import linear

from speech_finetune.training.products import products_by_onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def uses_onednn(compute):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compute()
    return any(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


def layouts(rows, columns):
    wide = torch.randn(rows, 2 * columns)
    return wide[:, :columns].contiguous(), torch.randn(columns, rows).T, wide[:, ::2]


@pytest.mark.parametrize("sizes", [(700, 300, 64), (64, 300, 700), (3, 4, 5), (0, 4, 5)])
def test_products_are_torchs_in_every_layout(sizes):
    torch.manual_seed(0)
    rows, inner, columns = sizes
    biases = torch.randn(columns), torch.randn(rows, columns), torch.randn(1)

    def products(left, right):
        scaled = torch.addmm(biases[0], left, right, beta=0.5, alpha=2)
        return [left @ right, scaled, *(torch.addmm(bias, left, right) for bias in biases)]

    for pair in itertools.product(layouts(rows, inner), layouts(inner, columns)):
        with products_by_onednn():
            ours = products(*pair)
        torch.testing.assert_close(ours, products(*pair), atol=2e-4, rtol=0, check_stride=True)


def test_both_passes_use_onednn_until_the_block_ends():
    seqs, weight = torch.randn(500, 256), torch.randn(256, 256, requires_grad=True)
    with products_by_onednn():
        loss = linear(seqs, weight).sum()
        assert uses_onednn(lambda: linear(seqs, weight))
        assert uses_onednn(loss.backward)
        with torch.autocast("cpu", torch.bfloat16):
            assert linear(seqs, weight).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            seqs @ seqs
    assert not uses_onednn(lambda: linear(seqs, weight))
