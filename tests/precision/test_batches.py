import copy
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass, field, make_dataclass
from types import MappingProxyType

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from speech_precision import FlashPrecision, HalfPrecisionForAudio, PrecisionError, cast_batch

from toy_models import Slope, fit

AUDIO_NAMES = ["audio", "source_audio", "audio_signal", "Audios"]
NAMES = [*AUDIO_NAMES, "features", "text", "aud", "io"]
DTYPES = [torch.float32, torch.float64, torch.float16, torch.int64, torch.bool, torch.complex64]
MAPPINGS = [dict, OrderedDict, UserDict, MappingProxyType, lambda items: defaultdict(list, items)]
SEQUENCES = [list, tuple, deque]
RECORDS = [
    lambda fields: namedtuple("Named", fields)(**fields),
    lambda fields: make_dataclass("Plain", fields)(**fields),
    lambda fields: make_dataclass("Frozen", fields, frozen=True, slots=True)(**fields),
]

plans = st.recursive(
    st.sampled_from([*DTYPES, None, "text", 0.1]),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(SEQUENCES), st.lists(inner, max_size=3)),
        st.tuples(st.sampled_from(RECORDS), st.dictionaries(st.sampled_from(NAMES), inner)),
        st.tuples(
            st.sampled_from(MAPPINGS),
            st.dictionaries(st.sampled_from([*NAMES, 0, 1.5, None, (1, 2)]), inner),
        ),
    ),
    max_leaves=12,
)


def build(plan, leaves, path=()):
    """Make a batch, and note each leaf with the keys that lead to it."""
    if not isinstance(plan, tuple):
        leaf = (torch.arange(3) / 7).to(plan) if isinstance(plan, torch.dtype) else plan
        leaves.append((path, leaf, copy.deepcopy(leaf)))
        return leaf
    kind, parts = plan
    if kind in SEQUENCES:
        return kind(build(part, leaves, (*path, (False, i))) for i, part in enumerate(parts))
    is_field = kind in RECORDS
    return kind({key: build(part, leaves, (*path, (is_field, key))) for key, part in parts.items()})


def follow(batch, path):
    types = []
    for is_field, key in path:
        types.append((type(batch), getattr(batch, "__len__", int)()))
        batch = getattr(batch, key) if is_field else batch[key]
    return batch, types


@settings(max_examples=300)
@given(plans, st.sampled_from(["bf16-true", "fp16-true", "bf16-flash", "fp16-flash"]))
def test_audio_is_untouched_and_other_floats_are_cast(plan, precision):
    plugin = (FlashPrecision if "flash" in precision else HalfPrecisionForAudio)(precision)
    dtype = torch.bfloat16 if "bf16" in precision else torch.float16
    leaves = []
    batch = build(plan, leaves)
    result = plugin.convert_input(batch)
    for path, leaf, before in leaves:
        (mine, types_before), (theirs, types_after) = follow(batch, path), follow(result, path)
        assert mine is leaf
        assert types_after == types_before
        if not isinstance(leaf, torch.Tensor):
            assert theirs is leaf
            continue
        is_spared = any(key in AUDIO_NAMES for _, key in path) or not leaf.is_floating_point()
        torch.testing.assert_close(leaf, before, atol=0, rtol=0)
        torch.testing.assert_close(
            theirs, before if is_spared else before.to(dtype), atol=0, rtol=0
        )


def test_a_batch_without_names_is_cast_whole():
    signal, lengths = cast_batch((torch.ones(2), torch.ones(2).long()), torch.bfloat16)
    assert (signal.dtype, lengths.dtype) == (torch.bfloat16, torch.int64)


@pytest.mark.parametrize("words", ["wav", ["WAV", "pcm"]])
def test_the_words_that_mark_audio_can_be_replaced(words):
    batch = {"wavs": torch.ones(1), "audio_features": torch.ones(1), "a": torch.ones(1)}
    result = FlashPrecision("bf16-flash", audio_words=words).convert_input(batch)
    assert [key for key, value in result.items() if value.dtype == torch.float32] == ["wavs"]


@pytest.mark.parametrize("words", ["", [""], [3], 3])
def test_words_that_would_mark_everything_or_nothing_are_refused(words):
    with pytest.raises(PrecisionError, match="audio_words"):
        FlashPrecision(audio_words=words)


def test_a_dataclass_is_not_initialised_again():
    @dataclass
    class Doubling:
        value: torch.Tensor
        derived: torch.Tensor = field(init=False)

        def __post_init__(self):
            self.value = self.derived = self.value * 2

    result = cast_batch(Doubling(torch.ones(1)), torch.float16)
    assert (result.value.item(), result.derived.dtype) == (2, torch.float16)


def test_a_mapping_that_wraps_a_dict_is_not_written_through():
    class Wrapper(MutableMapping):
        def __init__(self):
            self.inner = {"features": torch.ones(1)}

        __getitem__ = property(lambda self: self.inner.__getitem__)
        __setitem__ = property(lambda self: self.inner.__setitem__)
        __delitem__ = property(lambda self: self.inner.__delitem__)
        __iter__ = property(lambda self: self.inner.__iter__)
        __len__ = property(lambda self: self.inner.__len__)

    batch = Wrapper()
    assert cast_batch(batch, torch.float16)["features"].dtype == torch.float16
    assert batch["features"].dtype == torch.float32


def test_torchs_own_tuples_keep_their_type():
    for batch in pack_sequence([torch.ones(2, 1)]), torch.ones(2, 2).max(0):
        result = cast_batch(batch, torch.float16)
        assert (type(result), result[0].dtype) == (type(batch), torch.float16)


def test_a_frozen_dataclass_passes_through_a_trainer():
    @dataclass(frozen=True)
    class Batch:
        audio: torch.Tensor
        gain: torch.Tensor

        def to(self, device, **options):
            return Batch(self.audio.to(device), self.gain.to(device))

    class Receiver(Slope):
        def training_step(self, batch):
            self.dtypes = batch.audio.dtype, batch.gain.dtype
            return super().training_step(batch.gain)

    module = Receiver(lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    fit(module, [Batch(torch.ones(4), torch.ones(4))], precision="bf16-flash")
    assert module.dtypes == (torch.float32, torch.bfloat16)
