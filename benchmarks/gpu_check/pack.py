"""Packs what `make gpu-check` needs on a machine without a network: wheels, CPU kernels, and a model with a drafter."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import edgekit
from edgekit.exporters.calibration.imatrix import sample_text
from edgekit.runtimes.backends.cpu.library import library_path
from edgekit.runtimes.bundle.manifest import TOKENIZER
from edgekit.runtimes.option_checks import format_size
from edgekit.runtimes.session import Session
from edgekit.runtimes.validation.reference_logits import log_softmax
from gpu_check import ROOT, kit

_ALREADY_THERE = ("numpy", "onnx", "onnx_ir", "ml_dtypes", "protobuf", "sympy", "mpmath", "pytest", "pluggy")
"""The GPU machine's own onnx, onnx-ir and pytest, and what they bring."""
_GLIBC_VERSIONS = range(17, 36)  # up to Ubuntu 22.04's, as in JetPack 6
_COMPARED_TOKENS = 64


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu_check.pack", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a checkpoint or a bundle")
    parser.add_argument("--draft", default="swift", help="as `edgekit export` takes it, such as a trained head")
    parser.add_argument("--part-bytes", type=int, default=48 << 20)
    arguments = parser.parse_args()
    fetch_wheels(arguments.python, arguments.machine)
    kit.pack_cpu_kernels(library_path(), kit.cpu_kernel_folder())
    with tempfile.TemporaryDirectory(dir=kit.FOLDER.parent) as scratch:
        folder = Path(scratch)
        edgekit.export(arguments.model, folder / kit.BUNDLE, draft=arguments.draft, warm_seconds=10)
        save_cpu_logits(folder)
        kit.split(folder, arguments.part_bytes)
    for path in sorted(kit.FOLDER.iterdir()):
        size = sum(each.stat().st_size for each in (path, *path.glob("*")))
        print(f"{format_size(size):>10}  {path.relative_to(ROOT)}")


def fetch_wheels(python: str, machine: str) -> None:
    """They follow pyproject.toml, so a new dependency travels by itself."""
    folder = kit.wheel_folder(python, machine)
    shutil.rmtree(folder, ignore_errors=True)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_VERSIONS)]
    target = [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags), "--only-binary=:all:"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={folder}", *target, f"{ROOT}[gpu-check]"]
    subprocess.run(command, check=True)
    for wheel in folder.iterdir():
        if wheel.name.split("-")[0].lower() in _ALREADY_THERE:
            wheel.unlink()


def save_cpu_logits(folder: Path) -> None:
    session = Session(folder / kit.BUNDLE, backend="cpu")
    tokenizer = Tokenizer.from_file(str(folder / kit.BUNDLE / TOKENIZER))
    tokens = tokenizer.encode(sample_text()).ids[: min(_COMPARED_TOKENS, session.context)]
    np.savez(folder / kit.EXPECTED, tokens=tokens, logits=log_softmax(session.logits(tokens)).astype(np.float16))
    session.backend.close()


if __name__ == "__main__":
    try:
        main()
    except (edgekit.EdgekitError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
