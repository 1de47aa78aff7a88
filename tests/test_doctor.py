"""Detection on files as the boards have them, and the findings for machines on which something is wrong."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

import edgekit
from edgekit.cli.doctor import machine_lines
from edgekit.doctor.machine import describe_machine
from edgekit.profiles.board import Board, PowerMode, find_board
from edgekit.profiles.libraries import Commands
from edgekit.runtimes.backends import BACKENDS
from support.machines import fake_root

AGX_MODES = """# comment
< PARAM TYPE=FILE NAME=TPC_POWER_GATING >
TPC_PG_MASK /sys/devices/gpu.0/tpc_pg_mask
< POWER_MODEL ID=0 NAME=MAXN >
TPC_POWER_GATING TPC_PG_MASK 0
GPU MAX_FREQ -1
< POWER_MODEL ID=2 NAME=MODE_30W >
TPC_POWER_GATING TPC_PG_MASK 240
GPU MAX_FREQ 612000000
< PM_CONFIG DEFAULT=2 >
"""
AGX = "nvidia,p3737-0000+p3701-0005\0nvidia,p3701-0005\0nvidia,tegra234\0"
BOARDS = [
    (
        "nvidia,p3768-0000+p3767-0005-super\0nvidia,p3767-0005\0nvidia,tegra234\0",
        "36 (release), REVISION: 4.3",
        ("pmode:0002", "< POWER_MODEL ID=2 NAME=MAXN_SUPER >\nGPU MAX_FREQ -1\n"),
        ("Orin Nano 8 GB", "36.4.3", "6.2", PowerMode(2, "MAXN_SUPER", None)),
    ),
    (
        "acme,carrier\0nvidia,p3767-0000\0nvidia,tegra234\0",
        "39 (release), REVISION: 2.0",
        ("pmode:0001 fmode:fan_mode_quiet", "< POWER_MODEL ID=1 NAME=10W >\nGPU MAX_FREQ 612000000\n"),
        ("Orin NX 16 GB", "39.2.0", "7.2", PowerMode(1, "10W", 612000000)),
    ),
    (
        AGX,
        "36 (release), REVISION: 4.4",
        ("pmode:0000", AGX_MODES),
        ("AGX Orin 64 GB", "36.4.4", "6.2.1", PowerMode(0, "MAXN", None)),
    ),
    (
        AGX,
        "36 (release), REVISION: 9.0",
        ("pmode:0002", AGX_MODES),
        ("AGX Orin 64 GB", "36.9.0", "6", PowerMode(2, "MODE_30W", 612000000)),
    ),
    (
        "nvidia,p4071-0000+p3834-0008\0nvidia,tegra264\0",
        "38 (release), REVISION: 2.0",
        ("pmode:0001", "< POWER_MODEL ID=1 NAME=120W >\n"),
        ("AGX Thor", "38.2.0", "7.0", PowerMode(1, "120W", None)),
    ),
    (
        "nvidia,p3737-0000+p3701-0000-as-p3767-0001\0nvidia,tegra234\0",
        "50 (release), REVISION: 1.0",
        ("pmode:0007", AGX_MODES),
        ("Orin NX 8 GB", "50.1.0", None, PowerMode(7, None, None)),
    ),
]


def fake_nvml(monkeypatch, name, memory):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {"Init": None, "Shutdown": None, "DeviceGetCount": 1, "DeviceGetHandleByIndex": 0, "DeviceGetName": name}
    answers |= {"SystemGetDriverVersion": "580.65", "DeviceGetCudaComputeCapability": (8, 9)}
    for function, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{function}", lambda *_, answer=answer: answer)
    sizes = SimpleNamespace(total=memory, free=memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", (lambda _: sizes) if memory else unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetEnforcedPowerLimit", unsupported)


@pytest.mark.parametrize(("compatible", "release", "modes", "expected"), BOARDS)
def test_boards(tmp_path, compatible, release, modes, expected):
    files = {"proc/device-tree/model": "NVIDIA Jetson\0", "proc/device-tree/compatible": compatible}
    files |= {"etc/nv_tegra_release": f"# R{release}, GCID: 38968081, BOARD: generic\n# KERNEL_VARIANT: oot\n"}
    fake_root(tmp_path, files | {"var/lib/nvpmodel/status": modes[0], "etc/nvpmodel.conf": modes[1]})
    assert find_board(tmp_path) == Board("NVIDIA Jetson", *expected)
    assert machine_lines(describe_machine(tmp_path))[0].endswith(expected[0])


def test_a_container_that_hides_the_board_and_an_nvml_that_knows_little(tmp_path, monkeypatch):
    fake_nvml(monkeypatch, "Orin (nvgpu)", None)
    facts = describe_machine(fake_root(tmp_path, {"proc/sys/kernel/osrelease": "5.15.148-tegra\n"}))
    assert set(facts["board"].values()) == {facts["gpus"][0]["memory_bytes"], facts["memory_bytes"]} == {None}
    text = "\n".join(machine_lines(facts))
    assert "device tree is hidden" in text and "JetPack    unknown" in text and "power mode unknown" in text
    assert "Orin (nvgpu), compute capability 8.9, memory unknown" in text


def test_an_rtx_card(tmp_path, monkeypatch):
    fake_nvml(monkeypatch, "NVIDIA GeForce RTX 4060", 8 << 30)
    files = {"proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2", "proc/meminfo": "MemTotal: 16000000 kB\n"}
    facts = describe_machine(fake_root(tmp_path, files))
    assert (facts["board"], facts["memory_bytes"]) == (None, 16_384_000_000)
    assert "GPU 0      NVIDIA GeForce RTX 4060, compute capability 8.9, memory 8.59 GB, driver 580.65" in machine_lines(
        facts
    )


def test_a_jetson_is_never_sent_to_wheels_for_servers(tmp_path):
    desktop, jetson = (
        Commands(12, tmp_path / "pc"),
        Commands(12, fake_root(tmp_path, {"proc/sys/kernel/osrelease": "-tegra"})),
    )
    assert desktop.nvrtc.endswith("nvidia-cuda-nvrtc-cu12") and desktop.tensorrt.endswith("tensorrt-cu12")
    assert desktop.onnxruntime_gpu.endswith("<1.27'") and jetson.bindings.endswith("'cuda-bindings==12.*'")
    assert "pip" not in jetson.nvrtc + jetson.tensorrt.split("&&")[0] and jetson.onnxruntime_gpu.endswith(
        "install ./onnxruntime_gpu-*.whl"
    )


def doctor(*arguments, path=""):
    command = [sys.executable, "-m", "edgekit", "doctor", *arguments]
    search = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": search}, capture_output=True, text=True)


def test_the_report_of_a_machine_without_a_gpu():
    done = doctor("--json")
    report = json.loads(done.stdout)
    working = [name for name, found in report["backends"].items() if found["status"] == "works"]
    assert working == [name for name, kind in BACKENDS.items() if not kind.uses_gpu]
    assert "onnxruntime" in report["libraries"] and report["memory_bytes"] > report["available_bytes"]
    assert done.returncode == ("fails" in {found["status"] for found in report["backends"].values()})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"onnxruntime.py": "import absent_helper"},
            "installed, but cannot be imported (No module named 'absent_helper')",
        ),
        ({"onnxruntime.py": "import os; os.abort()"}, "The process ended (Aborted)"),
        ({"onnxruntime/__init__.py": ""}, "its files are missing"),
        ({"onnxruntime_gpu-1.dist-info/METADATA": "Name: onnxruntime-gpu\nVersion: 1"}, "they overwrite each other"),
    ],
)
def test_a_broken_library_gets_its_cause_and_a_command(tmp_path, files, cause):
    done = doctor("--backend", "ort-cpu", path=fake_root(tmp_path, files))
    finding, command = done.stdout.splitlines()[-2:]
    assert done.returncode == 1 and finding.startswith("ort-cpu    fails") and cause in finding
    assert "pip uninstall -y onnxruntime" in command and command.endswith("pip install onnxruntime")


@pytest.mark.cuda
def test_it_finds_that_the_gpu_works():
    assert json.loads(doctor("--backend", "cuda", "--json").stdout)["backends"]["cuda"]["status"] == "works"


def test_a_named_gpu_backend_without_a_gpu_is_an_error(bundles):
    for backend in ("tensorrt", "ort-cuda"):
        with pytest.raises(edgekit.BackendError):
            edgekit.load(bundles("llama"), backend=backend)
