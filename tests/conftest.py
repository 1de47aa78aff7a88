import contextlib
import functools
import gc
import os
import re
import shutil

import pytest
from hypothesis import HealthCheck, settings

import edgekit
from edgekit.planning import device_benchmark
from edgekit.runtimes import profiler
from edgekit.runtimes.backends import BACKENDS, CudaBackend, io_binding, memory
from edgekit.runtimes.backends.cuda import autotune
from support.checkpoints import HAS_TORCH, save_checkpoint
from support.families import FAMILIES
from support.setups import GPU_SETUPS, ON_TWIN, use_setup
from support.vision import VISION, save_vision_checkpoint

pytest_plugins = ["support.draft_fixtures"] * HAS_TORCH

if not HAS_TORCH:
    collect_ignore = [
        "compression",
        "drafts",
        "cuda",
        "engines",
        "test_architectures.py",
        "test_evaluation.py",
        "test_checkpoint_forms.py",
        "test_fine_tunes.py",
        "test_harness.py",
        "test_optimum.py",
        "test_real_model.py",
        "test_response_templates.py",
        "test_sampling.py",
        "test_text.py",
        "vision/test_vision_exports.py",
        "vision/test_vision_families.py",
    ]
settings.register_profile("edgekit", deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("edgekit")

GPU_TEST = re.compile(r"mark\.(cuda|twin)|\bNATIVE\b|def test_\w+\([^)]*\bbackend\b")
HOST_BACKENDS = [name for name in BACKENDS if not BACKENDS[name].uses_gpu]


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="Run the tests that need a GPU or its twin, and no others.")


def pytest_configure(config):
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that `auto` means the same on every machine


def has_gpu_tests(path):
    return bool(GPU_TEST.search(path.read_text(encoding="utf-8")))


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU need not have what the other tests import."""
    if config.getoption("--cuda") and collection_path.match("test_*.py") and not has_gpu_tests(collection_path):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    marked = {item.path for item in items if item.get_closest_marker("cuda") or item.get_closest_marker("twin")}
    if hidden := [path.name for path in marked if not has_gpu_tests(path)]:
        raise pytest.UsageError(f"--cuda would leave out {hidden}: extend GPU_TEST in conftest.py")

    def is_wanted(item):
        if item.get_closest_marker("twin"):
            return config.getoption("--cuda") and ON_TWIN
        return config.getoption("--cuda") == bool(item.get_closest_marker("cuda"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def brief_bandwidth_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "BANDWIDTH_TEST_BYTES", 2 << 20)
        yield


@pytest.fixture(autouse=True)
def brief_first_loads_on_the_twin(request, monkeypatch):
    """Its times mean nothing, and take long to get. So does checking the same kernels again for each tiny model."""
    if ON_TWIN and not request.node.get_closest_marker("checks"):
        monkeypatch.setattr(CudaBackend, "check_kernels", lambda backend: None)
        monkeypatch.setattr(CudaBackend, "run_sizes", (8,))
    if ON_TWIN and not request.node.get_closest_marker("tunes"):
        monkeypatch.setattr(CudaBackend, "tune", lambda backend: {})
        monkeypatch.setattr(autotune, "_WARM_UP_SECONDS", 0)
        monkeypatch.setattr(io_binding, "BANDWIDTH_TEST_BYTES", 1 << 20)
        monkeypatch.setattr(profiler, "_TREE_SIZES", (1, 8, 32))
        monkeypatch.setattr(profiler, "_MOST_REPEATS", 0)


@pytest.fixture
def quick_probes(monkeypatch):
    monkeypatch.setattr(
        device_benchmark,
        "PROBES",
        [probe._replace(layers=1, hidden=128, kv_heads=1) for probe in device_benchmark.PROBES],
    )
    for name, value in {"_VOCABULARY": 256, "_SWEEPS": 1, "_REPEATS": 1}.items():
        monkeypatch.setattr(device_benchmark, name, value)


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

    @functools.cache
    def save(family):
        return (save_vision_checkpoint if family in VISION else save_checkpoint)(
            tmp_path_factory.mktemp(family), family
        )

    return save


@pytest.fixture(scope="session")
def bundles(checkpoints, tmp_path_factory):
    @functools.cache
    def export(family, quant="int4", **options):
        if ON_TWIN:
            options.setdefault("warm_seconds", 0.01)
        return edgekit.export(checkpoints(family), tmp_path_factory.mktemp("bundle"), quant=quant, **options)

    return export


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A loaded model, by the name of its way of answering."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda name: stack.enter_context(FAMILIES[name].load(tmp_path_factory.mktemp(name))))


@pytest.fixture
def checkpoint(checkpoints, tmp_path):
    return shutil.copytree(checkpoints("llama"), tmp_path / "checkpoint")


@pytest.fixture
def bundle(bundles, tmp_path):
    return shutil.copytree(bundles("llama"), tmp_path / "bundle")


@pytest.fixture(params=[*HOST_BACKENDS, *GPU_SETUPS])
def backend(request, monkeypatch):
    return use_setup(request.param, monkeypatch)


@pytest.fixture(params=HOST_BACKENDS)
def host_backend(request):
    return request.param


@pytest.fixture
def finest(backend):
    """The highest precision that takes the backend's usual path."""
    return "fp16" if BACKENDS[backend].uses_gpu else "fp32"


@pytest.fixture
def model(bundles):
    with edgekit.load(bundles("llama3"), backend="cpu") as loaded:
        yield loaded
