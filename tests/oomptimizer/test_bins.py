import gzip
import json

import numpy as np
import pytest

from speech_oomptimizer import estimate_bins
from speech_oomptimizer.cli.main import main

ROWS = [{"duration": seconds, "text": "é" * 3 * seconds} for seconds in range(1, 9)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CUTS = [
    {"duration": r["duration"], "supervisions": [{"text": "é"}, {"text": r["text"][1:]}]}
    for r in ROWS
]


@pytest.fixture
def bins(tmp_path, capsys):
    def run(content, *flags):
        (tmp_path / "m.json").write_bytes(content.encode() if isinstance(content, str) else content)
        code = main(["bins", str(tmp_path / "m.json"), "-b", "2", *map(str, flags)])
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def test_each_bucket_holds_the_same_duration():
    lengths = np.random.default_rng(0).lognormal(1.5, 0.6, 5000)
    bounds = estimate_bins(lengths, buckets=10)
    totals = np.bincount(np.searchsorted(bounds, lengths), weights=lengths)
    assert totals == pytest.approx([lengths.sum() / 10] * 10, rel=0.02)
    assert estimate_bins([3.0] * 100, buckets=10**12) == [3.0]


def test_an_outlier_gets_a_bucket_and_leaves_the_others_alone():
    lengths, outputs = [1, 2] * 50, [10, 20] * 50
    usual = estimate_bins(lengths, outputs, buckets=3)
    assert usual == [[1, 10], [2, 20]]
    assert estimate_bins([*lengths, 1], [*outputs, 900], buckets=3) == sorted([*usual, [1, 900]])


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.replace("\n", "\r"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode()),
        "\n" + json.dumps(ROWS, indent=2),
        "\n".join(json.dumps(row | {"duration": str(row["duration"])}) for row in ROWS),
        "\n".join(map(json.dumps, CUTS)),
    ],
    ids=["clean", "windows", "cr", "utf-16", "gzip", "array", "quoted", "lhotse"],
)
def test_a_manifest_reads_the_same_however_it_was_saved(bins, content):
    assert bins(content, "-q") == "[6.0,8.0]\n"
    assert bins(content, "-q", "-s", 2) == "[[6.0,15],[6.0,18],[8.0,24]]\n"


def test_nemos_flags_filter_and_the_rest_is_counted(bins):
    result = json.loads(bins(LINES, "--min_duration", 2, "-u", 4, "--num_examples", 6, "--json"))
    assert result == {"bucket_duration_bins": [3, 4], "examples": 3, "left_out": 3}
    assert bins(LINES).endswith("\tnum_buckets=2\n\tbucket_duration_bins=[6.0,8.0]\n")


@pytest.mark.parametrize("value", [7, "7", [0] * 7])
def test_the_output_may_be_a_field_of_its_own(bins, value):
    row = json.dumps({"duration": 1.23456, "units": value})
    assert bins(row, "--output-field", "units", "-q") == "[[1.235,7]]\n"


def test_a_tokenizer_counts_pieces(bins, tmp_path):
    spm = pytest.importorskip("sentencepiece", reason="needs the `tokenizer` extra")
    options = {"model_prefix": tmp_path / "words", "model_type": "word", "vocab_size": 5}
    spm.SentencePieceTrainer.train(sentence_iterator=iter(["good day"]), minloglevel=2, **options)
    row = json.dumps({"duration": 1, "text": "good good day"})
    assert bins(row, "-t", tmp_path / "words.model", "-q") == "[[1.0,3]]\n"
    assert "Give a SentencePiece" in bins(row, "-t", tmp_path / "m.json")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (LINES + "\n{oops\n", "line 10: not valid JSON"),
        (LINES + '{"text": "a"}', 'line 9: "duration" is missing'),
        (LINES + '{"duration": NaN}', 'line 9: "duration" is nan'),
        (LINES + '{"duration": true}', 'line 9: "duration" is True'),
        (LINES + '{"duration": 1}', 'line 9: "text" is missing'),
        (LINES + "5", "line 9: expected a JSON object"),
        ('[{"duration": 1, "text": ""}, {}]', 'item 2: "duration"'),
        (LINES.encode("latin-1"), "line 1: this is not UTF-8"),
        (gzip.compress(LINES.encode())[:-12], "it is damaged"),
        ("", "there are no rows"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_named(bins, content, complaint):
    message = bins(content, "-s", 2)
    assert "m.json" in message
    assert complaint in message
