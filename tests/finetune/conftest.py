import pytest

from interpreter import ON_EACH_DEVICE, mend_interpreter
from support import rows_with_durations, train, write_manifest


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPEECH_FINETUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture(params=ON_EACH_DEVICE)
def device(request):
    """Where Triton's kernels run: on a GPU if there is one, and otherwise in its interpreter."""
    mend_interpreter()
    return request.param


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Shared between tests, so copy it before changing it."""
    return train(tmp_path_factory.mktemp("finished") / "run", {"trainer.max_steps": 4}).model.parent


@pytest.fixture(scope="session")
def aligned(tmp_path_factory):
    """A manifest that both versions can learn speech from."""
    return write_manifest(tmp_path_factory.mktemp("aligned") / "m.jsonl", rows_with_durations())
