import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speech_finetune.data.audio import UnusableAudioError, load_audio
from speech_finetune.data.features import _converter, filterbank, frame_count


def tone(hertz, rate):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (44100, 2), (48000, 1)])
def test_any_format_rate_and_channel_count(suffix, rate, channels, tmp_path):
    path = tmp_path / f"né à.{suffix}"
    soundfile.write(path, np.stack([tone(440, rate)] * channels, axis=1), rate)
    samples = load_audio(path, 30)
    assert samples.shape == (16000,)
    error = np.std(samples - tone(440, 16000)) / np.std(tone(440, 16000))
    assert error < (0.1 if suffix in ("mp3", "ogg") else 0.01)


def test_every_channel_is_heard(tmp_path):
    channels = np.zeros((16000, 6))
    channels[:, 4] = tone(440, 16000)
    soundfile.write(tmp_path / "a.wav", channels, 16000)
    np.testing.assert_allclose(load_audio(tmp_path / "a.wav", 30), channels[:, 4] / 6, atol=1e-4)


@pytest.mark.parametrize(("gain", "noise"), [(-1, 0), (-1, 0.002), (-0.7, 0.05)])
def test_channels_in_antiphase_give_the_louder_one(gain, noise, tmp_path):
    hiss = np.random.default_rng(0).normal(0, noise, (16000, 2))
    channels = (np.outer(tone(440, 16000), [1.01, gain]) + hiss).astype("float32")
    soundfile.write(tmp_path / "a.wav", channels, 16000, "FLOAT")
    np.testing.assert_array_equal(load_audio(tmp_path / "a.wav", 30), channels[:, 0])


def test_what_16_khz_cannot_hold_is_removed_rather_than_folded(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(440, 48000) + tone(12000, 48000), 48000)
    samples = load_audio(tmp_path / "a.wav", 30)
    np.testing.assert_allclose(samples[800:-800], tone(440, 16000)[800:-800], atol=1e-3)


@pytest.mark.parametrize(
    ("samples", "kind"),
    [
        (np.zeros(16000), "silent"),
        (np.full(16000, 0.2), "silent"),
        (np.append(tone(440, 16000), 3e38), "unreadable"),
        (np.zeros(0), "empty"),
        (tone(440, 16000)[:300], "too short"),
        (np.tile(tone(440, 16000), 3), "too long"),
        (np.append(tone(440, 16000), np.nan), "unreadable"),
    ],
    ids=range(7),
)
def test_unusable_audio(samples, kind, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    with pytest.raises(UnusableAudioError) as raised:
        load_audio(tmp_path / "a.wav", 2)
    assert raised.value.kind == kind


@given(length=st.integers(880, 4000), is_periodic=st.booleans())
def test_frames_are_counted_right_and_are_finite(length, is_periodic):
    # At 100 Hz every frame is the same, so no bin has any deviation.
    period = tone(100, 16000)[:160]
    samples = np.resize(period, length) if is_periodic else np.random.default_rng(0).random(length)
    features = filterbank(samples.astype("float32"))
    assert features.shape == (frame_count(samples), 80)
    assert features.isfinite().all()


def test_the_first_clip_of_a_process_gets_the_same_features_as_later():
    """fairseq2's threads spoil it about once in 200 tries, if left to themselves."""
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)
    filterbank(samples)
    later = filterbank(samples)
    for _ in range(3000):
        _converter.cache_clear()
        assert filterbank(samples).equal(later)
