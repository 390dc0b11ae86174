"""docs/guide.md, with a tiny model in place of the released one."""

import re
import shlex
import shutil
from pathlib import Path

from speech_finetune.cli.main import main

from support import CLIPS, REFERENCE

GUIDE = (Path(__file__).parents[3] / "docs" / "guide.md").read_text("utf-8")
STAND_INS = {
    "facebook/seamless-m4t-v2-large": str(REFERENCE / "v2" / "hf"),
    "model.new_languages=ewe:yor": "model.new_languages=ewe:fra",
}
# Two rows must be learned by heart, on whatever this machine has.
QUICK = """trainer.max_steps=80 eval_steps=80 optim.lr=1e-2 optim.warmup_steps=0 model.dropout=0
    spec_augment.enabled=false trainer.accelerator=cpu data.memory_limit=1GiB"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_the_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("clips").mkdir()
    for number, clip in enumerate([*CLIPS[::2], *CLIPS[1::2]], 1):
        shutil.copy(clip, f"clips/00{number}.wav")
    [table] = blocks("csv")
    for split in "train", "dev":
        Path(f"{split}.csv").write_text(table, "utf-8")
    Path("test.csv").write_text(table.replace("001", "003").replace("002", "004"), "utf-8")

    printed = {}
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        program, *words = (STAND_INS.get(word, word) for word in shlex.split(line))
        assert program == "speech-finetune"
        assert main(words + QUICK.split() * (words[0] == "train")) == 0, capsys.readouterr()
        printed[words[0]] = capsys.readouterr().out
    assert "chrF++" in printed["evaluate"]
    [program] = blocks("python")
    exec(program, {})
    assert capsys.readouterr().out == printed["translate"] == "ŋdi na mi\n"
