import time

import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in "EXP_NAME", "SLURM_JOB_NAME", "PERF_VERSION_TAG":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def warned(caplog):
    """Call it for every warning that has been logged so far, by any library."""
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= 30]


@pytest.fixture
def delay(monkeypatch):
    """`delay(100)` is a function that moves the clock on by 100 s, without any waiting."""
    real, skipped = time.perf_counter, [0]
    monkeypatch.setattr(time, "perf_counter", lambda: real() + skipped[0])
    return lambda seconds: lambda *_: skipped.__setitem__(0, skipped[0] + seconds)
