"""The reference clips in every format, and the ways in which people save a file."""

import csv
import gzip
import io
import json
import shutil
import zipfile

import lhotse
import numpy as np
import soundfile

from support import CLIPS

TEXTS = ["Bonjour, mon ami.", "NA", 'Il dit "non"; la gare', '"Le train']
SOURCES = ["Good morning.", "The dog", "He runs", "The train"]
NAMES = [clip.name for clip in CLIPS]
PAIRS = list(zip(NAMES, TEXTS, strict=True))


def plain(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def quoted(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def put(path, text, clips="."):
    (path.parent / clips).mkdir(parents=True, exist_ok=True)
    for clip in CLIPS:
        shutil.copy(clip, path.parent / clips)
    path.write_text(text, "utf-8")
    return path


def joined(path):
    """All clips in one recording's second channel. Returns each one's offset and duration."""
    clips = [soundfile.read(clip, dtype="int16")[0] for clip in CLIPS]
    samples = np.concatenate(clips)
    soundfile.write(path, np.stack([samples[::-1], samples], 1), 16000)
    soundfile.write(path.with_name("mono.flac"), samples, 16000)
    starts = np.cumsum([0, *map(len, clips)]).tolist()
    return [(start / 16000, len(clip) / 16000) for start, clip in zip(starts, clips, strict=False)]


def meta(folder):
    rows = [
        {"source": {"audio_local_path": name}, "target": {"lang": "fra", "text": text}}
        for name, text in PAIRS
    ]
    return put(folder / "meta.json", json_lines(rows)), {}


def nemo(folder):
    rows = [
        {"audio_filepath": name, "duration": round(soundfile.info(clip).duration, 1), "text": text}
        for clip, (name, text) in zip(CLIPS, PAIRS, strict=True)
    ]
    return put(folder / "nemo.json", json_lines(rows)), {"tgt_lang": "fr-CA"}


def canary_with_offsets(folder):
    rows = [
        {"audio_filepath": "mono.flac", "offset": offset, "duration": duration}
        | {"text": "wrong", "answer": text, "source_lang": "en", "target_lang": "fr"}
        for (offset, duration), text in zip(joined(folder / "all.wav"), TEXTS, strict=True)
    ]
    return put(folder / "canary.json", json_lines(rows)), {}


def lhotse_cuts(folder):
    cuts = [lhotse.Recording.from_file(clip).to_cut() for clip in CLIPS]
    for cut, text in zip(cuts, TEXTS, strict=True):
        cut.supervisions = [
            lhotse.SupervisionSegment(
                cut.id, cut.recording_id, 0, cut.duration, text=text, language="French"
            )
        ]
    cuts[2] = cuts[2].pad(duration=5, direction="both")
    lhotse.CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz", {}


def lhotse_supervisions_of_one_channel(folder):
    spans = joined(folder / "all.wav")
    recording = lhotse.Recording.from_file(folder / "all.wav")
    supervisions = [
        lhotse.SupervisionSegment(
            *(str(span), recording.id, *span, 1, "wrong", "en"),
            custom={"translated_text": {"deu": "falsch", "fra": text}},
        )
        for span, text in zip(spans, TEXTS, strict=True)
    ]
    whole = lhotse.MonoCut("all", 0, recording.duration, 1, supervisions, recording=recording)
    halves = whole.truncate(duration=spans[1][0]), whole.truncate(offset=spans[1][0])
    lhotse.CutSet.from_cuts(halves).to_file(folder / "cuts.jsonl")
    return folder / "cuts.jsonl", {"tgt_lang": "FRA"}


def common_voice(folder):
    header = ["client_id", "path", "sentence_id", "sentence", "up_votes", "locale", "segment"]
    rows = [["c", name, "s", text, 2, "fr", ""] for name, text in PAIRS]
    return put(folder / "test.tsv", plain([header, *rows]), "clips"), {}


def covost(folder):
    rows = [["path", "sentence", "translation", "client_id"]]
    rows += [[n, s, t.replace('"', '\\"'), "c"] for (n, t), s in zip(PAIRS, SOURCES, strict=True)]
    return put(folder / "covost_v2.sv-SE_fr.test.tsv", plain(rows), "clips"), {}


def covost_with_splits(folder):
    rows = [["path", "translation", "split"], ["gone.mp3", "wrong", "test"]]
    rows += [
        [*pair, split] for pair, split in zip(PAIRS, ["train", "train_covost"] * 2, strict=True)
    ]
    put(folder / "validated.tsv", plain([["path", "sentence"], *zip(NAMES, SOURCES, strict=True)]))
    return put(folder / "covost_v2.en_fr.tsv", plain(rows), "clips"), {"split": "train"}


def fleurs_table(path, raw, normalised):
    pairs = enumerate(zip(raw, normalised, strict=True))
    rows = [[n, NAMES[n], *texts, "c |", 16000, "MALE"] for n, texts in pairs]
    return put(path, plain(rows), "audio/dev")


def fleurs(folder):
    return fleurs_table(folder / "fr_fr" / "dev.tsv", ["Raw."] * 4, TEXTS), {}


def fleurs_across_languages(folder):
    fleurs_table(folder / "fr_fr" / "dev.tsv", TEXTS, ["mon ami"] * 4)
    return fleurs_table(folder / "en_us" / "dev.tsv", SOURCES, ["my friend"] * 4), {
        "tgt_lang": "fra"
    }


def m4t_evaluate(folder):
    (root := folder / "elsewhere").mkdir()
    with zipfile.ZipFile(root / "all.zip", "w") as archive:
        for clip in CLIPS:
            archive.write(clip, clip.name)
    content = (root / "all.zip").read_bytes()
    rows = [["id", "audio", "n_frames", "tgt_text"]] + [
        [0, f"all.zip:{content.index(clip.read_bytes())}:{clip.stat().st_size}", 9, text]
        for clip, text in zip(CLIPS, TEXTS, strict=True)
    ]
    return put(folder / "test.tsv", plain(rows)), {"tgt_lang": "fra", "audio_root": root}


def audio_folder(folder):
    put(folder / "metadata.csv", quoted([["file_name", "transcription"], *PAIRS]))
    return folder, {"src_lang": "fr"}


def audio_folder_with_splits(folder):
    put(folder / "train" / "metadata.csv", "file_name,text\n")
    rows = [{"file_name": name, "text": text, "language": "fre"} for name, text in PAIRS]
    put(folder / "validation" / "metadata.jsonl", json_lines(rows))
    return folder, {"split": "dev"}


def own_names(folder):
    rows = [["", "Aufnahme", "text", "Französisch"], *([0, n, "wrong", t] for n, t in PAIRS)]
    options = {"tgt_lang": "fra", "columns": {"audio": "aufnahme", "text": "Französisch"}}
    return put(folder / "data.txt", quoted(rows)), options


def without_header(folder):
    options = {"tgt_lang": "fra", "columns": {"audio": "1", "text": "2"}}
    return put(folder / "data.txt", quoted(PAIRS, delimiter="|")), options


FORMATS = [
    *(meta, nemo, canary_with_offsets, lhotse_cuts, lhotse_supervisions_of_one_channel),
    *(common_voice, covost, covost_with_splits, fleurs, fleurs_across_languages, m4t_evaluate),
    *(audio_folder, audio_folder_with_splits, own_names, without_header),
]

TABLE = [["audio", "text"], *PAIRS]
CSV = quoted(TABLE)
OBJECTS = [{"audio": name, "text": text} for name, text in PAIRS]
SAVED_FORMS = {
    "byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16": quoted(TABLE, delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "CRLF": CSV.replace("\n", "\r\n").encode(),
    "gzip": gzip.compress(CSV.encode()),
    "semicolons": ("sep=;\n" + quoted(TABLE, delimiter=";")).encode(),
    "all in quotes": quoted(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "case and spaces": CSV.replace("audio,text", " Audio , TEXT").replace("v,", "v , ").encode(),
    "blank lines": ("\n" + CSV.replace("\n", "\n\n , \n")).encode(),
    "title": ("Recordings, second batch\n\n" + CSV).encode(),
    "unclosed quote": plain(TABLE).encode(),
    "joined files": (quoted(TABLE[:3]) + "\ufeff" + quoted([TABLE[0], *TABLE[3:]])).encode(),
    "spare columns": quoted([*row, "", ""] for row in TABLE).encode(),
    "line break in a cell": CSV.replace("mon ami", "mon\nami").encode(),
    "backslashes": CSV.replace("clip", ".\\clip").encode(),
    "JSON array": json.dumps(OBJECTS, indent=1).encode("utf-16"),
}
