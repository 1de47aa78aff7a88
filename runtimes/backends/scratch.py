"""Folders for large work in progress. One that a killed process has left is removed by the next."""

import contextlib
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import ResourceError


@contextmanager
def locked_scratch(parent: Path, prefix: str) -> Iterator[Path]:
    """Within `parent`, since the system's temporary folder is often in memory. The block may rename it."""
    parent.mkdir(parents=True, exist_ok=True)
    for earlier in parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 12}.partial"):
        with contextlib.suppress(OSError), _locked(earlier):
            if any(earlier.iterdir()):  # an empty one may be about to be locked
                shutil.rmtree(earlier)
    folder = parent / f"{prefix}{uuid.uuid4().hex[:12]}.partial"
    folder.mkdir()
    try:
        with _locked(folder, is_own=True):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, is_own: bool = False) -> Iterator[None]:
    """Where folders cannot be locked, as on NFS, work goes on and nothing is removed."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(*[OSError] * is_own):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if is_own else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """For a backend's rewritten graphs, which are as large as the weights."""
    try:
        with locked_scratch(parent, ".") as folder:
            yield folder
    except OSError as error:
        raise ResourceError(
            f"This backend's first use writes to {parent}, which failed ({error.strerror}). "
            "Set EDGEKIT_CACHE to a writable folder with room for the model, or to one made by `edgekit prepare`."
        ) from error
