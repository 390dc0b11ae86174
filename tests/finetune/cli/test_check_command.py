import json
import shutil

import pytest
import soundfile

import speech_finetune
from speech_finetune.cli.main import main

from saved import json_lines
from support import CLIPS, MANIFEST, card, changed_card, row, write_manifest, write_noise


def test_every_problem_is_reported_by_line_without_the_weights(tmp_path, capsys):
    (tmp_path / "text.wav").write_text("not audio")
    shutil.copy(CLIPS[0], tmp_path / "copy.wav")
    cases = [
        (None, row(units=[1])),
        ("missing audio", row("gone.wav")),
        ("unreadable", row("text.wav")),
        ("silent", row(write_noise(tmp_path / "silent.wav", 1, level=0))),
        ("too short", row(write_noise(tmp_path / "short.wav", 0.02))),
        ("too long", row(write_noise(tmp_path / "long.wav", 31))),
        ("no text", row(text="")),
        ("unknown language", row(lang="ewe")),
        ("units out of range", row(units=[40])),
        ("malformed", [7]),
        ("unknown characters", row(text="ŋɔ ŋ", lang="es", units=[1])),
        ("no units", row()),
        ("overlap", row("copy.wav", units=[1])),
    ]
    data = write_manifest(tmp_path / "m.jsonl", [one for _, one in cases])
    other = write_manifest(tmp_path / "other.jsonl", [row(CLIPS[3]), row(CLIPS[0])])
    model = changed_card(tmp_path, "v1", checkpoint="gone.pt")
    command = ["check", str(data), "--model", str(model), "--mode", "SPEECH_TO_SPEECH", str(other)]
    assert main([*command, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    found = [(one["line"], one["kind"]) for one in report["problems"]]
    assert found == [(line, kind) for line, (kind, _) in enumerate(cases, 1) if kind]
    assert "other.jsonl, line 2" in report["problems"][-1]["message"]
    assert report["examples"] == 4
    short, longer = (soundfile.info(CLIPS[n]).duration for n in (2, 0))
    assert report["seconds"] == pytest.approx(3 * short + longer, abs=0.02)
    assert report["hours_by_language"]["spa"] * 3600 == pytest.approx(short, abs=0.005)
    assert (report["lengths"], report["unknown_characters"]) == ({"1": 3, "2": 1}, {"ŋ": 2, "ɔ": 1})

    assert main(command) == 1
    printed = capsys.readouterr().out
    for words in "line 8: unknown language", "new_languages=ewe:", "4 usable", "###", "'ŋ' (2)":
        assert words in printed


def test_a_sound_file_passes_with_or_without_a_model(capsys):
    assert main(["check", str(MANIFEST)]) == 0
    assert "4 usable rows" in capsys.readouterr().out
    assert speech_finetune.check(MANIFEST, model=card("v2")).examples == 4


def test_without_a_model_any_real_language_will_do(tmp_path):
    data = write_manifest(tmp_path / "m.jsonl", [row(lang="ewe", text="ŋ"), row(lang="elvish")])
    assert [one.line for one in speech_finetune.check(data).problems] == [2]


def test_parts_of_one_recording_overlap_only_where_they_meet(tmp_path):
    def parts(name, offsets):
        shared = {"audio_filepath": str(CLIPS[1]), "duration": 0.5, "text": "x", "lang": "en"}
        (tmp_path / name).write_text(json_lines(shared | {"offset": one} for one in offsets))
        return tmp_path / name

    report = speech_finetune.check(parts("a", [0, 0.75, 1.5, 9]), parts("b", [0.5]))
    found = [(one.line, one.kind) for one in report.problems]
    assert found == [(2, "overlap"), (4, "outside the recording")]
