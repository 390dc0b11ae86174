"""Both ways of attending to a packed batch, against fairseq2's attention on each clip alone."""

import pytest
import torch
from fairseq2.models.transformer import (
    AttentionBiasCache,
    IdentityBias,
    RelativePositionalEncoding,
    RelativePositionSDPA,
    ShawRelativePositionSDPA,
)
from fairseq2.nn import BatchLayout
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from speech_finetune.model import tiles
from speech_finetune.model.attention import PlainAttention, RelativeAttention, ShawAttention
from speech_finetune.model.packing import Packed

from support import assert_close

HEADS, WIDTH = 2, 8


def plain(attention, q, _, k, __, v, ___):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return [scaled_dot_product_attention(q, k, v, is_causal=attention.causal).transpose(1, 2)]


def build(kind):
    if kind == "v1":
        positions = RelativePositionalEncoding(HEADS * WIDTH, 512)
        ours = RelativeAttention(HEADS * WIDTH, HEADS, positions, IdentityBias())
        return ours, RelativePositionSDPA.forward
    if kind == "v2":
        ours = ShawAttention(HEADS * WIDTH, HEADS, IdentityBias(), 64, max_rhs_rel_pos=8)
        return ours, ShawRelativePositionSDPA.forward
    return PlainAttention(causal=kind == "causal", dropout=0.0), plain


def assert_equals_each_clip_alone(kind, lengths, *, in_tiles, device="cpu", bound=1e-4):
    torch.manual_seed(0)
    ours, theirs = build(kind)
    ours.to(device).tiles_on_cpu = in_tiles
    key_lengths = [n // 3 + 20 for n in lengths] if kind == "cross" else lengths
    splits = lengths, key_lengths, key_lengths
    q, k, v = (torch.randn(sum(n), HEADS, WIDTH, device=device).requires_grad_() for n in splits)
    layouts = [Packed(n, q.device) for n in splits]
    together, _ = ours(q, layouts[0], k, layouts[1], v, None)
    alone = []
    for clip in zip(*(t.split(n) for t, n in zip((q, k, v), splits, strict=True)), strict=True):
        a, b, c = (tensor[None] for tensor in clip)
        output = theirs(ours, a, BatchLayout.of(a), b, BatchLayout.of(b), c, AttentionBiasCache())
        alone.append(output[0][0])
    assert_close(together, torch.cat(alone), bound)
    inputs, direction = [q, k, v, *ours.parameters()], torch.randn_like(together)
    gradients = [torch.autograd.grad(o, inputs, direction) for o in (together, torch.cat(alone))]
    assert_close(*gradients, bound)


KINDS = pytest.mark.parametrize("kind", ["v1", "v2", "self", "causal", "cross"])


@KINDS
@pytest.mark.parametrize("in_tiles", [True, False])
@settings(max_examples=8)
@given(lengths=st.lists(st.integers(1, 300), min_size=1, max_size=3))
@example(lengths=[1])
@example(lengths=[257, 1, 128])
def test_outputs_and_gradients(kind, in_tiles, lengths):
    assert_equals_each_clip_alone(kind, lengths, in_tiles=in_tiles)


@KINDS
@pytest.mark.cuda
def test_a_gpus_fused_kernels(kind):
    assert_equals_each_clip_alone(kind, [257, 1, 99], in_tiles=False, device="cuda", bound=2e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_has_its_rate_and_the_backward_pass_sees_the_same_mask(causal):
    torch.manual_seed(0)
    q, k = (torch.randn(200, 1, 200, requires_grad=True) for _ in range(2))
    # These values make the output the weights themselves.
    v = torch.eye(200)[:, None].requires_grad_()
    output = tiles.attend([q, k, v], [200, 200], causal, 0.25, 7)[:, 0]
    weights = tiles.attend([q, k, v], [200, 200], causal, 0.0, 7)[:, 0]
    kept = output.detach() > 0
    assert kept.sum() / (weights > 0).sum() == pytest.approx(0.75, abs=0.01)
    assert not torch.equal(kept, tiles.attend([q, k, v], [200, 200], causal, 0.25, 8)[:, 0] > 0)
    wanted = (weights * kept / 0.75) @ v[:, 0].detach()
    assert_close(output, wanted, 1e-6)
    direction = torch.randn_like(output)
    *ours, of_v = torch.autograd.grad(output, [q, k, v], direction)
    assert_close(ours, torch.autograd.grad(wanted, [q, k], direction), 1e-5)
    assert_close(of_v[:, 0], wanted.T @ direction, 1e-5)
