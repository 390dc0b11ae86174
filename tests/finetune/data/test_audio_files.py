"""Recordings as phones, browsers, pipes and `cat` leave them."""

import io
import sqlite3
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile

import speech_finetune
from speech_finetune.data.audio import Span, UnusableAudioError, load_audio, read_blocks
from speech_finetune.data.decoding import packets, seek_table

from support import row, write_manifest

SECONDS = 24
WITHOUT_RANDOM_NOISE = {"aac_pns": "0"}
# Each has its container, its codec and rate, and whether its writer could go back to the header.
KINDS = {
    "piped.mp3": ("mp3", "libmp3lame", 16000, False, {"abr": "1", "b": "32000"}),
    "whole.mp3": ("mp3", "libmp3lame", 16000, True, {}),
    "phone.m4a": ("ipod", "aac", 16000, True, WITHOUT_RANDOM_NOISE),
    "raw.aac": ("adts", "aac", 16000, False, WITHOUT_RANDOM_NOISE),
    "browser.webm": ("webm", "libopus", 48000, False, {"compression_level": "0"}),
    "voice.opus": ("ogg", "libopus", 48000, True, {"compression_level": "0"}),
    "piped.flac": ("flac", "flac", 16000, False, {}),
    "piped.wav": ("wav", "pcm_s16le", 16000, False, {}),
}
JOINED = {
    "joined.mp3": ["whole.mp3", "whole.mp3"],
    "joined.ogg": ["vorbis.ogg", "voice.opus", "vorbis.ogg"],
    "joined.flac": ["whole.flac", "whole.flac"],
    "joined.wav": ["whole.wav", "ima.wav", "whole.wav"],
}
NAMES = [*KINDS, "vorbis.ogg", "gsm.wav", "ima.wav", "ms.wav", *JOINED]


def sweep(rate, seconds=SECONDS):
    """No two stretches are alike, and the bit rate that it needs keeps changing."""
    times = np.arange(rate * seconds) / rate
    hiss = np.random.default_rng(0).normal(0, 0.02, len(times)) * (np.sin(times) > 0)
    return (0.3 * np.sin(2 * np.pi * (200 + 10 * times) * times) + hiss).astype("float32")


def encoded(container, codec, rate, can_seek, options):
    content = io.BytesIO()
    with av.open(
        content if can_seek else SimpleNamespace(write=content.write), "w", container
    ) as file:
        stream = file.add_stream(codec, rate, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(sweep(rate)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return content.getvalue()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for name, kind in KINDS.items():
        (folder / name).write_bytes(encoded(*kind))
    subtypes = {"gsm.wav": "GSM610", "ima.wav": "IMA_ADPCM", "ms.wav": "MS_ADPCM"}
    subtypes |= dict.fromkeys(["vorbis.ogg", "whole.flac", "whole.wav"])
    for name, subtype in subtypes.items():
        soundfile.write(folder / name, sweep(16000), 16000, subtype)
    for name, parts in JOINED.items():
        (folder / name).write_bytes(b"".join((folder / part).read_bytes() for part in parts))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_all_of_a_file_is_read_and_nothing_is_printed(name, files, capfd):
    samples = load_audio(files / name, 100)
    assert len(samples) / 16000 == pytest.approx(SECONDS * len(JOINED.get(name, "1")), abs=0.15)
    assert samples[-16000:].std() == pytest.approx(sweep(16000).std(), rel=0.1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", NAMES)
def test_a_segment_is_its_stretch_of_the_whole_and_costs_the_same_anywhere(
    name, files, monkeypatch
):
    blocks = list(read_blocks(files / name))
    rate, whole = blocks[0].rate, np.concatenate([block.samples for block in blocks])
    next(read_blocks(files / name, Span(6)))
    seek_table._stored_or_built.cache_clear()  # As in another process.
    decoded, as_floats = [], packets._as_floats
    monkeypatch.setattr(packets, "_as_floats", lambda f: decoded.append(f.samples) or as_floats(f))
    for start in np.linspace(6, len(whole) / rate - 2.5, 7):
        first, found = round(start * rate), []
        decoded.clear()
        for block in read_blocks(files / name, Span(start)):
            found.append(block.samples[max(0, first - block.offset) :])
            if block.offset + len(block.samples) > first + rate:
                break
        np.testing.assert_allclose(np.concatenate(found)[:rate], whole[first:][:rate], atol=1e-4)
        assert sum(decoded) < 8 * rate


@pytest.mark.parametrize(
    ("name", "subtype", "channels"),
    [
        *(("a.wav", f"PCM_{bits}", 2) for bits in ("U8", 16, 24, 32)),
        *(("a.wav", subtype, 2) for subtype in ("FLOAT", "DOUBLE", "ULAW", "ALAW")),
        *(("a.wav", f"{kind}_ADPCM", 2) for kind in ("IMA", "MS")),
        *(("a.flac", f"PCM_{bits}", 2) for bits in ("S8", 16, 24)),
        *[("a.wav", "G721_32", 1), ("a.wav", "PCM_16", 16), ("a.flac", "PCM_16", 8)],
    ],
)
def test_wav_and_flac_give_libsndfiles_samples(name, subtype, channels, tmp_path):
    written = np.outer(sweep(16000, 8), np.linspace(1, 0.5, channels))
    soundfile.write(tmp_path / name, written, 16000, subtype)
    wanted = soundfile.read(tmp_path / name, dtype="float32", always_2d=True)[0].mean(axis=1)
    np.testing.assert_array_equal(load_audio(tmp_path / name, 30), wanted)
    part = load_audio(tmp_path / name, 30, Span(6.25, 1.5))
    np.testing.assert_array_equal(part, wanted[100_000:124_000])


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 3), (44100, 2)])
def test_short_vorbis_is_trimmed_to_the_sample(rate, channels, tmp_path):
    for seconds in 0.1, 0.73, 1, 1.9, 6:
        written = np.outer(sweep(rate, 6)[: int(rate * seconds)], np.ones(channels))
        soundfile.write(path := tmp_path / "a.ogg", written, rate)
        found = np.concatenate([block.samples for block in read_blocks(path)])
        np.testing.assert_allclose(
            found[:, 0], soundfile.read(path, always_2d=True)[0][:, 0], atol=1e-5
        )


def test_a_recording_whose_header_was_never_finished_is_read_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", sweep(16000, 8), 16000)
    wanted, content = load_audio(path, 30), bytearray(path.read_bytes())
    content[4:8], content[40:44] = (36).to_bytes(4, "little"), bytes(4)
    path.write_bytes(content)
    np.testing.assert_array_equal(load_audio(path, 30), wanted)
    np.testing.assert_array_equal(load_audio(path, 30, Span(6, 1)), wanted[96_000:112_000])


def test_a_seek_table_is_not_used_for_a_file_that_has_changed(files, tmp_path):
    for name in "whole.mp3", "piped.mp3":
        (path := tmp_path / "a.mp3").write_bytes((files / name).read_bytes())
        wanted = load_audio(path, 30)[160_000:176_000]
        np.testing.assert_allclose(load_audio(path, 30, Span(10, 1)), wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["whole.mp3", "whole.flac", "piped.wav"])
def test_a_segment_past_the_end_is_told_the_real_length(name, files):
    with pytest.raises(UnusableAudioError, match=r"ends at 24\.00 s, but .* 502\.00 s"):
        load_audio(files / name, 30, Span(500, 2))


def test_empty_and_damaged_files_are_called_so(files, tmp_path):
    flac = (files / "whole.flac").read_bytes()
    playlist = f"ffconcat version 1.0\nfile {tmp_path.name}.flac\n".encode()
    (tmp_path / f"{tmp_path.name}.flac").write_bytes(flac)
    for content, message in (
        (b"", "is empty"),
        (flac[: len(flac) // 2], r"only \d+ of its 384000 samples"),
        (b"no audio at all", "cannot be decoded"),
        (playlist, "cannot be decoded"),
    ):
        (tmp_path / "a.flac").write_bytes(content)
        with pytest.raises(UnusableAudioError, match=message):
            load_audio(tmp_path / "a.flac", 30)


def test_lengths_that_libsndfile_measured_are_not_trusted(files, tmp_path, monkeypatch):
    monkeypatch.setenv("SPEECH_FINETUNE_CACHE", str(tmp_path))
    status = (path := files / "piped.mp3").stat()
    parts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with sqlite3.connect(tmp_path / "audio-checks-1.sqlite") as database:
        database.execute("CREATE TABLE clips (path, max_seconds, stamp, measure)")
        stamp = f"{parts} {soundfile.__libsndfile_version__}"
        database.execute("INSERT INTO clips VALUES (?, 30.0, ?, '100')", (bytes(path), stamp))
    report = speech_finetune.check(write_manifest(tmp_path / "m.jsonl", [row(path)]))
    assert report.seconds == pytest.approx(SECONDS, abs=0.15)
