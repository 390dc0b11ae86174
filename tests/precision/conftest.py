import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def announced(caplog):
    """Call it for the lines that the package has logged so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "speech_precision"]
