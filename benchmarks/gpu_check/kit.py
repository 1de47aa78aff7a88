"""What travels to a machine without a network or a compiler: wheels, the CPU's kernels, and a model in parts."""

import hashlib
import json
import platform
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from gpu_check import ROOT

FOLDER = ROOT / "build" / "gpu-kit"
INDEX = "model.json"
BUNDLE, EXPECTED = "bundle", "cpu.npz"
CPU_PACKAGE = ROOT / "build" / "layout" / "edgekit" / "runtimes" / "backends" / "cpu"
_LIBRARY = "_kernels.*so"


class MissingError(Exception):
    pass


def wheel_folder(python: str = "{}.{}".format(*sys.version_info), machine: str = platform.machine()) -> Path:
    return FOLDER / f"wheels-{python}-{machine}"


def unpack_wheels(folder: Path) -> list[str]:
    """Gives their names and versions. It needs neither pip nor the right to install."""
    shutil.rmtree(folder, ignore_errors=True)
    wheels = sorted(wheel_folder().glob("*.whl"))
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return [" ".join(wheel.name.split("-")[:2]) for wheel in wheels]


def cpu_kernel_folder(kit: Path = FOLDER, sources: Path = ROOT / "kernels") -> Path:
    """It is named after their sources, so that a stale build is never loaded."""
    files = sorted([sources / "operations.h", *(sources / "cpu").rglob("*.[ch]")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return kit / f"cpu-{platform.machine()}-{digest[:12]}"


def pack_cpu_kernels(library: Path, folder: Path) -> None:
    for earlier in folder.parent.glob("cpu-*"):
        shutil.rmtree(earlier)
    folder.mkdir(parents=True)
    shutil.copy(library, folder)


def unpack_cpu_kernels(folder: Path, package: Path) -> bool:
    """Offloading needs them. A checkout's own build comes first. Gives whether `package` has any now."""
    if package.is_dir() and folder.is_dir() and not any(package.glob(_LIBRARY)):
        shutil.copytree(folder, package, dirs_exist_ok=True)
    return any(package.glob(_LIBRARY))


def split(source: Path, part_bytes: int, kit: Path = FOLDER) -> None:
    kit.mkdir(parents=True, exist_ok=True)
    for earlier in kit.glob("model.*"):
        earlier.unlink()
    hashes: dict[str, str] = {}
    with tempfile.TemporaryFile(dir=kit) as whole:
        with tarfile.open(fileobj=whole, mode="w", dereference=True) as archive:
            archive.add(source, ".")
        whole.seek(0)
        while part := whole.read(part_bytes):
            name = f"model.{len(hashes):03}"
            (kit / name).write_bytes(part)
            hashes[name] = hashlib.sha256(part).hexdigest()
    (kit / INDEX).write_text(json.dumps(hashes, indent=1), encoding="utf-8")


def join(into: Path, kit: Path = FOLDER) -> None:
    if not (kit / INDEX).exists():
        raise MissingError(f"No model has been packed: {kit / INDEX} is missing. `make gpu-kit` packs one.")
    with tempfile.TemporaryFile(dir=into) as whole:
        for name, digest in json.loads((kit / INDEX).read_bytes()).items():
            if not (kit / name).exists():
                raise MissingError(f"The part {kit / name} has not arrived.")
            if hashlib.sha256(part := (kit / name).read_bytes()).hexdigest() != digest:
                raise MissingError(f"The part {kit / name} is damaged, or of another packing. Copy it again.")
            whole.write(part)
        whole.seek(0)
        with tarfile.open(fileobj=whole) as archive:
            archive.extractall(into, filter="data")
