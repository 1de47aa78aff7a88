"""Writes files and output folders atomically, and locks the work folder from which an interrupted run resumes."""

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from edgekit.errors import BundleError, InputError, ResourceError
from edgekit.profiles.atomic_files import locked_scratch, nearest_existing_parent, replacing, sync, try_lock
from edgekit.runtimes.bundle.manifest import MANIFEST, WARM_TABLES, Manifest
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.option_checks import format_size

_LOCK = "lock"


def save_arrays(path: Path, arrays: dict[str, Array], metadata: dict[str, str] | None = None) -> None:
    """Writes a safetensors file atomically."""
    with replacing(path) as partial:
        try:
            save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial, metadata)
        except SafetensorError as error:
            if not (code := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


def check_destination(folder: Path) -> None:
    try:
        taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise ResourceError(f"Cannot write to {folder}: {error.strerror}.") from error
    if taken:
        raise InputError(f"{folder} exists and is not an empty folder. Choose another, or remove it.")
    if folder.exists() and (folder.samefile(".") or os.path.ismount(folder)):
        raise InputError(f"{folder} cannot be replaced while it is in use. Choose a new folder inside it.")
    parent = nearest_existing_parent(Path(os.path.realpath(folder)))
    if not os.access(parent, os.W_OK):  # before the work, which may take hours
        raise ResourceError(f"Cannot write {folder}: {parent} is read-only.")


@contextmanager
def staged_folder(folder: Path, size: int) -> Iterator[Path]:
    """Yields a hidden folder beside `folder`, which takes its name if the block succeeds."""
    try:
        with locked_scratch(folder.parent, f".{folder.name[:64]}.") as staging:
            if (free := shutil.disk_usage(staging).free) < size:
                raise ResourceError(
                    f"The export needs {format_size(size)} of disk space, and {folder.parent} has {format_size(free)}."
                )
            yield staging
            for path in (*staging.rglob("*"), staging):
                sync(path)
            _rename_into_place(staging, folder)
    except OSError as error:
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or error
        raise ResourceError(f"Cannot write {folder}: {cause}. Nothing was kept.") from error


@contextmanager
def work_folder(work: Path, output: Path) -> Iterator[None]:
    """Creates `work` and locks it for one run. It is removed if the block succeeds, or has put nothing in it."""
    if work.exists() and any(work.iterdir()) and not (work / _LOCK).exists():
        raise InputError(f"{work} is in the way, and edgekit did not make it. Move it, or choose another output.")
    work.mkdir(parents=True, exist_ok=True)
    with (work / _LOCK).open("a") as lock:
        if not try_lock(lock.fileno()):
            raise InputError(f"Another run is writing {output}.")
        is_done = False
        try:
            yield
            is_done = True
        finally:
            parts = [path for path in work.iterdir() if path.name != _LOCK]
            if is_done or not any(path.is_file() for part in parts for path in (part, *part.rglob("*"))):
                for part in parts:  # the lock goes last, since it marks what a kill leaves as ours
                    shutil.rmtree(part) if part.is_dir() else part.unlink()
                shutil.rmtree(work)


def _rename_into_place(staging: Path, folder: Path) -> None:
    """Renames `staging` to `folder`. It is no error if another process has exported the same model there meanwhile."""
    try:
        check_destination(folder)
        if folder.exists():
            shutil.copymode(folder, staging)
        staging.rename(folder)  # which itself refuses a folder that has been filled since
    except (InputError, OSError):
        if not (own := _manifests_in(staging)) or own != _manifests_in(folder):
            check_destination(folder)
            raise


def _manifests_in(folder: Path) -> dict[Path, object]:
    """Each bundle's manifest, without the drafters and the warm tables, which depend on timing."""
    found: dict[Path, object] = {}
    for path in (*folder.glob(MANIFEST), *folder.glob(f"*/{MANIFEST}")):
        with contextlib.suppress(BundleError):
            manifest = Manifest.read(path.parent)
            files = {name: record for name, record in manifest.files.items() if name not in WARM_TABLES}
            found[path.relative_to(folder)] = replace(manifest, files=files, drafts=[])
    return found
