import functools
import shutil

import pytest
from hypothesis import HealthCheck, settings

import edgekit
from edgekit.runtimes.backends import BACKENDS
from support.checkpoints import save_checkpoint

settings.register_profile("edgekit", deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("edgekit")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """By family. They are shared, so a test that changes one takes `checkpoint`."""
    return functools.cache(lambda family: save_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def bundles(checkpoints, tmp_path_factory):
    @functools.cache
    def export(family, quant="int4", **options):
        return edgekit.export(checkpoints(family), tmp_path_factory.mktemp("bundle"), quant=quant, **options)

    return export


@pytest.fixture
def checkpoint(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("llama"), tmp_path / "checkpoint")


@pytest.fixture
def bundle(bundles, tmp_path):
    return shutil.copytree(bundles("llama"), tmp_path / "bundle")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def model(bundles):
    with edgekit.load(bundles("llama3"), backend="cpu") as loaded:
        yield loaded
