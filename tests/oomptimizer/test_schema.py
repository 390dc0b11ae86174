from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from speech_oomptimizer import FeatureFrames, MaskType, NeuralType, OomptimizerError
from speech_oomptimizer.buckets import read_buckets
from speech_oomptimizer.probing.batches import worst_batch
from speech_oomptimizer.probing.schema import read_schema

from probed import AUDIO, LABELS, LENGTHS, Small

MASK = {"type": NeuralType(("B", "T"), MaskType()), "seq_length": "output"}


def batch_of(*inputs, cls=tuple, bucket=1.1):
    schema = read_schema(Small(schema={"cls": cls, "inputs": list(inputs)}))
    return worst_batch(schema, read_buckets([bucket], 12)[0], rows=3)


def test_each_type_gives_its_tensor():
    constants = [{"type": "constant", "value": value} for value in (7, "batch")]
    audio, lengths, labels, mask, weights, seven, rows, dummy = batch_of(
        AUDIO, LENGTHS, LABELS, MASK, MASK | {"dtype": torch.float32}, *constants, {"type": "dummy"}
    )
    assert (audio.shape, audio.dtype, lengths.tolist()) == ((3, 1100), torch.float32, [1100] * 3)
    assert (labels.shape, labels.dtype, int(labels.max()) < 8) == ((3, 14), torch.int64, True)
    assert (mask.dtype, weights.dtype, int(mask.sum())) == (torch.bool, torch.float32, 42)
    assert (seven.tolist(), rows.tolist(), dummy.numel()) == ([7], [3], 0)


def test_a_side_counts_tokens_if_it_has_labels_and_otherwise_seconds():
    text, speech = batch_of(
        LABELS | {"seq_length": "input"}, AUDIO | {"seq_length": "output"}, bucket=[20, 1.5]
    )
    assert (text.shape, speech.shape) == ((3, 20), (3, 1500))


@pytest.mark.parametrize(("axes", "shape"), [("BTD", (3, 55, 40)), ("BDT", (3, 40, 55))])
def test_feature_frames_set_their_sides_rate(axes, shape):
    frames = {"type": NeuralType(tuple(axes), FeatureFrames(40, 50)), "seq_length": "input"}
    features, lengths = batch_of(frames, LENGTHS)
    assert (features.shape, lengths.tolist()) == (shape, [55] * 3)


def test_ids_can_be_excluded_and_forced():
    rules = {"excluded_token_ids": [*range(1, 7)], "forced_token_ids": {0: 3, -1: 4, 99: 5}}
    (labels,) = batch_of(LABELS | rules)
    assert (labels[:, 0].tolist(), labels[:, -1].tolist()) == ([3] * 3, [4] * 3)
    assert set(labels[:, 1:-1].flatten().tolist()) <= {0, 7}


@dataclass(frozen=True)
class Record:
    audio: torch.Tensor
    labels: torch.Tensor


class Pair(NamedTuple):
    audio: torch.Tensor
    labels: torch.Tensor


@pytest.mark.parametrize("cls", [Record, Pair])
def test_a_class_takes_entries_by_place_or_by_name(cls):
    for batch in (
        batch_of(AUDIO, LABELS, cls=cls),
        batch_of(LABELS | {"name": "labels"}, AUDIO | {"name": "audio"}, cls=cls),
    ):
        assert (type(batch), batch.audio.size(1), batch.labels.size(1)) == (cls, 1100, 14)


def test_nemos_objects_are_known_by_their_nearest_class():
    labels = type("LabelsType", (), {})
    predictions = type("PredictionsType", (labels,), {})
    kinds = predictions, type("MaskType", (predictions,), {})
    inputs = [LABELS | {"type": SimpleNamespace(elements_type=kind())} for kind in kinds]
    assert [tensor.dtype for tensor in batch_of(*inputs)] == [torch.int64, torch.bool]


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("audio", "Make it a dict"),
        ({"type": "dumy"}, "\"type\" is 'dumy'"),
        ({"type": MaskType(), "seq_length": "input"}, "NeuralType"),
        ({"type": AUDIO["type"]}, '"seq_length" is missing'),
        ({"type": AUDIO["type"], "seq_len": "input"}, "Did you mean 'seq_length'"),
        (LABELS | {"vocab_size": 0, "name": "text"}, r"\('text'\): \"vocab_size\" is 0"),
        (LABELS | {"forced_token_ids": [1]}, "positions to ids"),
        (LABELS | {"excluded_token_ids": 5}, "a list of ids"),
        (MASK | {"dtype": "float"}, "a torch dtype"),
        ({"type": "constant", "value": "rows"}, 'a whole number or "batch"'),
        (AUDIO | {"name": "audio"}, "no other entry has"),
    ],
)
def test_a_bad_entry_is_named(entry, complaint):
    with pytest.raises(
        OomptimizerError, match=rf"Small.oomptimizer_schema, inputs\[1\].*{complaint}"
    ):
        batch_of(AUDIO | {"name": "audio"}, entry)


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"inputs": [AUDIO]}, 'Make it {"cls"'),
        ({"cls": dict, "inputs": [AUDIO]}, 'needs a "name"'),
        ({"cls": Record, "inputs": [AUDIO]}, "Record does not take these inputs.*labels"),
        ({"cls": tuple, "inputs": [{"type": "dummy"}]}, "no entry grows"),
        (
            {"cls": tuple, "inputs": [AUDIO, AUDIO | {"type": NeuralType("BTD", FeatureFrames())}]},
            "two rates",
        ),
    ],
)
def test_a_bad_schema_is_explained(schema, complaint):
    with pytest.raises(OomptimizerError, match=complaint):
        read_schema(Small(schema=schema))


def test_a_missing_schema_is_told_from_a_faulty_property():
    class Faulty(torch.nn.Module):
        oomptimizer_schema = property(lambda self: self.tokenizer)

    with pytest.raises(OomptimizerError, match="Linear has no oomptimizer_schema"):
        read_schema(torch.nn.Linear(1, 1))
    with pytest.raises(AttributeError, match="tokenizer"):
        read_schema(Faulty())
