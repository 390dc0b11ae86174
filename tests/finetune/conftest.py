import pytest
from hypothesis import settings

from support import train

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Shared between tests, so copy it before changing it."""
    return train(tmp_path_factory.mktemp("finished") / "run", {"trainer.max_steps": 4}).model.parent
