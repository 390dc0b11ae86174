import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("conda", [{}, {"CONDA_PREFIX": "/no/such/environment"}], ids=str)
def test_fairseq2_finds_libsndfile(conda):
    code = "import os, speech_finetune._native; print(os.environ.get('CONDA_PREFIX'))"
    environment = {k: v for k, v in os.environ.items() if k != "CONDA_PREFIX"} | conda
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == str(conda.get("CONDA_PREFIX"))
