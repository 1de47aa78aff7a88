"""Machines on which something is wrong, as the twin fakes them."""

import ctypes
import gc
import grp
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import edgekit
from edgekit.profiles import board, host
from edgekit.profiles.cache import cache_folder
from edgekit.runtimes.backends import memory
from edgekit.runtimes.backends.cuda import driver, gpu, reservation
from edgekit.runtimes.backends.cuda.compiler import Compiler
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.ir.graph import TARGET
from support.checkpoints import save_checkpoint
from support.cuda import open_cuda
from support.machines import fake_root

pytestmark = pytest.mark.twin


@pytest.fixture
def folder(bundles):
    return bundles("llama")


@pytest.fixture(autouse=True)
def twin(folder):
    """Fails a test that leaves memory, a stream, a graph, a module or a context behind."""
    gc.collect()
    library = ctypes.CDLL("libcuda.so.1")
    before = library.twin_live_objects()
    yield library
    assert library.twin_live_objects() == before


@pytest.fixture(autouse=True)
def unranked():
    """Once `auto` knows how slow the twin is, it no longer tries it."""
    shutil.rmtree(cache_folder() / "rankings", ignore_errors=True)


def answer(model):
    return model.generate("Hi", max_tokens=4).token_ids


def pretend(folder, monkeypatch, kernel_release):
    root = fake_root(folder, {"proc/sys/kernel/osrelease": kernel_release})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "find_board", lambda: board.find_board(root))
    monkeypatch.setattr(driver, "is_wsl", lambda: host.is_wsl(root))


def assert_refused(folder, caplog, error, message):
    """By name it is an error. `auto` goes on to the CPU, and says why."""
    with pytest.raises(error, match=message) as refusal:
        edgekit.load(folder, backend="cuda")
    with edgekit.load(folder) as model:
        assert model.backend == "cpu"
    assert f"Using the cpu backend. {refusal.value}" in caplog.text
    return str(refusal.value)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TWIN_CAPABILITY", 75, r"capability 7\.5.*needs 8\.0.*ort-cuda"),
        ("TWIN_CAPABILITY", 150, "too old for this GPU, which is sm_150"),
        ("TWIN_DRIVER", 11040, r"runs CUDA 11\.4.*driver 525"),
        ("TWIN_DRIVER", 12060, r"cuda-bindings is for CUDA 13.*runs CUDA 12\.6.*pip install 'cuda-bindings==12"),
        ("TWIN_NVRTC", 14, r"NVRTC is for CUDA 14.*nvidia-cuda-nvrtc==13"),
        ("TWIN_INIT_STATUS", 803, "does not match its kernel module"),
        ("TWIN_INIT_STATUS", 999, "cannot start.*nvidia_uvm"),
    ],
)
def test_gpus_and_libraries_that_do_not_fit(folder, monkeypatch, caplog, variable, value, message):
    monkeypatch.setenv(variable, str(value))
    assert_refused(folder, caplog, edgekit.BackendError, message)


@pytest.mark.parametrize("status", [100, 801])
@pytest.mark.parametrize(
    ("release", "groups", "message"),
    [
        ("5.15.148-tegra", [44], r"video and render groups.*log in again.*`sudo usermod -aG render \$USER`"),
        ("5.15.148-tegra", [44, 104], r"--runtime nvidia.*`sudo reboot`"),
        ("6.6.87.2-microsoft-standard-WSL2", [], r"update it in Windows.*`wsl.exe --shutdown`"),
    ],
)
def test_a_jetson_and_wsl_have_their_own_remedies(
    folder, tmp_path, monkeypatch, caplog, status, release, groups, message
):
    pretend(tmp_path, monkeypatch, release)
    known = [grp.struct_group((name, "x", number, [])) for name, number in [("video", 44), ("render", 104), ("a", 1)]]
    for module, name, value in [(grp, "getgrall", known), (os, "getgroups", groups), (os, "geteuid", 1000)]:
        monkeypatch.setattr(module, name, lambda value=value: value)
    monkeypatch.setenv("TWIN_INIT_STATUS", str(status))
    assert "nvidia_uvm" not in assert_refused(folder, caplog, edgekit.BackendError, message)


def test_a_jetson_that_fails_to_allocate_free_memory_says_what_helps(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TWIN_MEMORY", "100000")
    monkeypatch.setenv("TWIN_REPORTED_FREE", str(8 << 30))
    with pytest.raises(edgekit.ResourceError, match=r"cuMemAlloc\. Close other programs"):
        edgekit.load(folder, backend="cuda")
    pretend(tmp_path, monkeypatch, "5.15.148-tegra")
    with pytest.raises(edgekit.ResourceError, match=r"while memory seems free.*NvMap.*drop_caches.*reboot"):
        edgekit.load(folder, backend="cuda")


def test_a_failure_is_forgotten_with_a_new_driver(bundles, monkeypatch, caplog):
    folder = bundles("llama", head_quant="int4")  # weights that `auto` offers to TensorRT
    monkeypatch.setenv("TWIN_DRIVER", "11040")
    edgekit.load(folder).close()
    edgekit.load(folder).close()
    assert "tries it again" in caplog.text
    caplog.clear()
    monkeypatch.setenv("TWIN_DRIVER", "12060")
    edgekit.load(folder).close()
    assert "runs CUDA 12.6" in caplog.text and "11.4" not in caplog.text


@pytest.mark.parametrize("module", ["driver", "nvrtc"])
def test_a_gpu_without_the_extra(folder, monkeypatch, caplog, module):
    monkeypatch.setitem(sys.modules, f"cuda.bindings.{module}", None)
    assert_refused(folder, caplog, edgekit.BackendError, r"(cuda-bindings|NVRTC)\. Run `.* -m pip install")


def test_models_that_the_kernels_do_not_take(bundles, tmp_path, caplog):
    assert_refused(bundles("llama", "fp32"), caplog, edgekit.BackendError, "--quant fp16")
    odd = edgekit.export(save_checkpoint(tmp_path / "in", "mistral", head_dim=20), tmp_path / "out", warm_seconds=0)
    with pytest.raises(edgekit.BackendError, match=r"multiples of 8.*has 20"):
        edgekit.load(odd, backend="cuda")


def test_a_gpu_that_is_not_there(folder, monkeypatch):
    with pytest.raises(edgekit.InputError, match="no GPU 1: the driver finds 1"):
        edgekit.load(folder, gpu=1)
    monkeypatch.setenv("TWIN_INIT_STATUS", "100")
    with pytest.raises(edgekit.BackendError, match="finds no GPU"):
        edgekit.load(folder, backend="cuda")


def test_too_little_memory_gets_a_breakdown_and_a_context_that_fits(folder, monkeypatch, caplog):
    with open_cuda(folder) as backend, backend.device as device:
        without_cache = (8 << 30) - device.free_bytes() - backend.step.table.size + reservation._DRIVER_BYTES
    monkeypatch.setenv("TWIN_MEMORY", str(without_cache + 100_000))
    pattern = r"weights .*cache for 512 tokens.*the GPU has.*A context of \d+ fits"
    message = assert_refused(folder, caplog, edgekit.ResourceError, pattern)
    with edgekit.load(folder, backend="cuda", context=int(re.search(r"(\d+) fits", message)[1])) as model:
        assert len(answer(model)) == 4
    monkeypatch.delenv("TWIN_MEMORY")
    with pytest.raises(edgekit.ResourceError, match="the memory limit is 1 MB"):
        edgekit.load(folder, backend="cuda", memory_limit="1MB")


def test_a_jetson_budgets_from_available_memory_and_is_named_by_its_board(folder, tmp_path, monkeypatch):
    (tmp_path / "proc/device-tree").mkdir(parents=True)
    (tmp_path / "proc/device-tree/model").write_text("NVIDIA Jetson Orin Nano\0")
    for variable, value in {"TWIN_INTEGRATED": 1, "TWIN_CAPABILITY": 87, "TWIN_REPORTED_FREE": 1000}.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.setattr(memory, "available_memory", lambda: host.available_memory(tmp_path))
    monkeypatch.setattr(gpu, "board_name", lambda: host.board_name(tmp_path))
    (tmp_path / "proc/meminfo").write_text("MemFree: 1000 kB\nMemAvailable: 6000000 kB\nSwapFree: 9000000 kB\n")
    with edgekit.load(folder, backend="cuda") as model:
        assert model._session.profile.device == "NVIDIA Jetson Orin Nano (4 SMs)"
    (tmp_path / "proc/meminfo").write_text("MemFree: 1000 kB\nMemAvailable: 200000 kB\nSwapFree: 9000000 kB\n")
    with pytest.raises(edgekit.ResourceError, match="this machine has 205 MB"):
        edgekit.load(folder, backend="cuda")


def test_whichever_allocation_fails_everything_is_freed(folder, twin, empty_cache, monkeypatch):
    call, before, left = Driver.call, twin.twin_live_objects(), [0]

    def failing(self, function, *arguments):
        left[0] -= function in ("cuMemAlloc", "cuMemHostAlloc")
        if left[0] < 0 and function in ("cuMemAlloc", "cuMemHostAlloc"):
            arguments = (1 << 50, *arguments[1:])
        return call(self, function, *arguments)

    monkeypatch.setattr(Driver, "call", failing)
    refusals = []
    for allowed in range(200):
        left[0] = allowed
        try:
            edgekit.load(folder, backend="cuda").close()
            break
        except edgekit.ResourceError as error:
            refusals.append(error)  # its traceback holds the backend, so that no finalizer can help
        assert twin.twin_live_objects() == before
    assert 20 < len(refusals) < 200
    assert all("ran out of memory" in str(error) for error in refusals)


def test_a_lost_device_is_an_error_that_loading_again_mends(folder, twin):
    with edgekit.load(folder, backend="cuda") as first:
        expected = answer(first)
        twin.twin_lose_device()
        for _ in range(2):
            with pytest.raises(edgekit.BackendError, match=r"CUDA_ERROR_UNKNOWN.*suspend.*Load the model again"):
                answer(first)
        with edgekit.load(folder, backend="cuda") as second:
            assert answer(second) == expected


def test_kernels_are_compiled_once_and_again_if_damaged(folder, empty_cache, monkeypatch, caplog):
    with edgekit.load(folder, backend="cuda") as model:
        expected = answer(model)
    with monkeypatch.context() as patch:
        patch.delattr(Compiler, "compile")
        edgekit.load(folder, backend="cuda").close()
    emptied, cut, changed, *_ = saved = sorted((empty_cache / "kernels").iterdir())
    sound = [path.read_bytes() for path in saved]
    emptied.write_bytes(b"")
    os.truncate(cut, 40)
    changed.write_bytes(changed.read_bytes()[:-2] + b"xx")
    with edgekit.load(folder, backend="cuda") as model:
        assert answer(model) == expected
    assert caplog.text.count("is damaged, and is compiled again") == 3
    assert [path.read_bytes() for path in saved] == sound


def test_kernels_that_give_wrong_logits_are_refused(folder, empty_cache, monkeypatch, caplog):
    monkeypatch.setenv("TWIN_IDLE", "1")
    assert_refused(folder, caplog, edgekit.BackendError, "does not reproduce the logits")


def test_any_thread_may_call(folder):
    with edgekit.load(folder, backend="cuda") as model, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, [model] * 2)) == [answer(model)] * 2


def test_dropped_sequences_and_models_are_freed(folder, twin):
    model = edgekit.load(folder, backend="cuda")
    expected, held = answer(model), twin.twin_live_objects()
    model._session.backend.new_sequence(TARGET)
    assert twin.twin_live_objects() == held + 1
    assert answer(model) == expected
    assert twin.twin_live_objects() == held
    del model
    gc.collect()
