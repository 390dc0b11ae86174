import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import assert_close, assert_same_weights, card, encode_padded, load


@pytest.fixture(scope="module", params=["v1", "v2"])
def model(request):
    return load(card(request.param))


@given(frames=st.lists(st.integers(4, 70), min_size=2, max_size=3))
@torch.no_grad()
def test_a_clip_is_encoded_alike_whatever_shares_its_batch(model, frames):
    # Noise in the padding shows any read of it, where zeros might hide one.
    features = torch.randn(len(frames), max(frames), 80, generator=torch.manual_seed(0))
    together, layout = encode_padded(model, features, frames)
    for place, count in enumerate(frames):
        alone, _ = encode_padded(model, features[place : place + 1, :count].contiguous(), [count])
        assert_close(together[place, : layout.seq_lens[place]], alone[0], 2e-5)


def test_padding_reaches_neither_statistics_nor_gradients_in_training(model):
    features, frames = torch.randn(2, 260, 80, generator=torch.manual_seed(0)), [60, 37]
    trained, gradients = [], []
    for width in 60, 260:
        one = copy.deepcopy(model)
        one.speech_encoder.inner.train()
        encoded, layout = encode_padded(one, features[:, :width].contiguous(), frames)
        sum(encoded[place, :n, 0].sum() for place, n in enumerate(layout.seq_lens)).backward()
        trained.append(one)
        gradients.append([parameter.grad for parameter in one.speech_encoder.parameters()])
    assert_same_weights(*trained, bound=1e-6)
    assert_close(*gradients)
