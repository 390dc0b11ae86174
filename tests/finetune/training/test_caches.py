"""Features and frozen outputs are computed once, as far as `data.cache_size` allows."""

import pytest

from speech_finetune.data import dataset
from speech_finetune.model.unity import UnitY

from support import assert_same_run, metric, train

ENCODER = {"model.freeze": "speech_encoder,speech_encoder_frontend"}
EPOCHS = {"data.batch_size": 2, "trainer.max_steps": 6, "eval_steps": 2}
TEXT_TO_SPEECH = EPOCHS | {"mode": "TEXT_TO_SPEECH"}


@pytest.fixture
def work(monkeypatch):
    """How many clips were decoded, and how many encoded."""
    counts, load_audio, embed_speech = [0, 0], dataset.load_audio, UnitY.embed_speech

    def counted_load(*arguments):
        counts[0] += 1
        return load_audio(*arguments)

    def counted_embedding(model, features, frames):
        counts[1] += len(frames)
        return embed_speech(model, features, frames)

    monkeypatch.setattr(dataset, "load_audio", counted_load)
    monkeypatch.setattr(UnitY, "embed_speech", counted_embedding)
    return counts


# Four clips, in three epochs and four evaluations.
@pytest.mark.parametrize(
    ("settings", "decoded", "encoded"),
    [
        (EPOCHS, 8, 28),
        (TEXT_TO_SPEECH, 8, 8),
        (TEXT_TO_SPEECH | {"spec_augment.enabled": True}, 8, 16),
        (EPOCHS | ENCODER | {"spec_augment.enabled": False}, 8, 8),
        (EPOCHS | {"model.freeze": "speech_encoder", "spec_augment.enabled": False}, 8, 28),
    ],
)
def test_a_cache_saves_work_and_changes_nothing(settings, decoded, encoded, work, tmp_path):
    train(tmp_path / "with", settings)
    assert work == [decoded, encoded]
    train(tmp_path / "without", settings | {"data.cache_size": 0})
    assert work == [decoded + 28, encoded + 28]
    for name in "train_loss", "eval_loss":
        wanted = metric(tmp_path / "without", name)
        assert metric(tmp_path / "with", name) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("size", ["2GiB", 3000])
def test_a_resumed_run_refills_its_cache_with_the_same_bits(size, work, tmp_path):
    settings = TEXT_TO_SPEECH | {"data.cache_size": size}
    train(tmp_path / "whole", settings)
    assert (8 < work[1] < 28) == (size == 3000)
    train(tmp_path / "parts", settings | {"trainer.max_steps": 3})
    train(tmp_path / "parts", settings | {"data.num_workers": 1}, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
