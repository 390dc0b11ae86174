import pytest

from fast_runs import short_rows, write_small_model
from support import write_manifest


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A model folder for each version, and `data`, a manifest that both can learn speech from."""
    folder = tmp_path_factory.mktemp("small")
    for version in "v1", "v2":
        write_small_model(folder / version, version)
    write_manifest(folder / "data", short_rows(folder))
    return folder
