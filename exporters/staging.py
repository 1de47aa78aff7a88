"""Makes a folder appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import InputError, ResourceError
from edgekit.runtimes.checks import format_size


def check_destination(folder: Path) -> None:
    try:
        taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise ResourceError(f"Cannot write to {folder}: {error.strerror}.") from error
    if taken:
        raise InputError(f"{folder} exists and is not an empty folder. Choose another, or remove it.")
    if folder.exists() and (folder.samefile(".") or os.path.ismount(folder)):
        raise InputError(f"{folder} cannot be replaced while it is in use. Choose a new folder inside it.")


@contextmanager
def staged_folder(folder: Path, size: int) -> Iterator[Path]:
    """Yields a hidden folder beside `folder`, which takes its name if the block succeeds."""
    staging = folder.with_name(f".{folder.name[:64]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        staging.mkdir(parents=True)
        if (free := shutil.disk_usage(staging).free) < size:
            raise ResourceError(
                f"The export needs {format_size(size)} of disk space, and {folder.parent} has {format_size(free)}."
            )
        yield staging
        for path in (*staging.rglob("*"), staging):
            _sync(path)
        check_destination(folder)
        if folder.exists():
            shutil.copymode(folder, staging)
        staging.rename(folder)  # which itself refuses a folder that has been filled since
    except OSError as error:
        if error.errno == errno.ENOTEMPTY:
            check_destination(folder)
        cause = "the disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        raise ResourceError(f"Cannot write {folder}: {cause}. Nothing was kept.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sync(path: Path) -> None:
    """Or a power cut could leave the new name on files that never reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
