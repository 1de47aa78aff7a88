"""Atomic file replacement, and locked scratch folders, which a later run clears if their process was killed."""

import contextlib
import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgekit.errors import EdgekitError, InputError, ResourceError

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_START_BYTES = 4096
_LOCK_ATTEMPTS = 8
_SCRATCH_NAME = re.compile(r"(\..*)?\.[0-9a-f]{12}\.partial")


@dataclass(frozen=True)
class UserFile:
    """A kind of output file at a path that the user names. It overwrites only a file of the same kind."""

    description: str
    start: bytes
    """A regular expression that matches the first bytes of such a file."""

    def check(self, path: Path) -> None:
        """Raises InputError if `write` would refuse the path. Call it before long work."""
        try:
            if path.exists() and not (path.is_file() and self._is_empty_or_own(path)):
                raise InputError(f"{path} exists and is not {self.description}. Name another file.")
            _check_writable(Path(os.path.realpath(path)))
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error

    def write(self, path: Path, content: bytes) -> None:
        self.check(path)
        try:
            with replacing(path) as partial:
                partial.write_bytes(content)
        except OSError as error:
            raise path_error(f"Cannot write {path}", error) from error

    def _is_empty_or_own(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        return not start or bool(re.match(self.start, start, re.DOTALL))


def path_error(failure: str, error: OSError) -> EdgekitError:
    return (ResourceError if error.errno in NO_ROOM else InputError)(f"{failure}: {error.strerror or error}.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file, which then atomically replaces `path`, or the file that `path` links to."""
    path = Path(os.path.realpath(path))
    with locked_scratch(path.parent, ".") as scratch:
        (partial := scratch / path.name).touch()
        # Taken now, since a library may put a private file in the place of this one, which has the umask's mode.
        before = (path if path.exists() else partial).stat()
        with contextlib.suppress(PermissionError):  # FAT has no modes
            scratch.chmod(0o700)
        try:
            yield partial
            sync(partial)
        except OSError as error:
            error.filename = error.filename or str(path)  # a failed write names no file
            raise
        with contextlib.suppress(OSError):  # only root can keep another's ownership
            os.chown(partial, -1, before.st_gid)
            os.chown(partial, before.st_uid, -1)
        with contextlib.suppress(PermissionError):
            partial.chmod(stat.S_IMODE(before.st_mode))
        partial.replace(path)
        with contextlib.suppress(OSError):  # not every file system syncs a folder
            sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk, so that a rename after it survives a power cut."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


def try_lock(descriptor: int) -> bool:
    """Takes an exclusive lock, or returns False if it is held. Closing the descriptor, or a kill, releases it."""
    from filelock import lock_descriptor  # slow to import, and most runs write nothing

    return lock_descriptor(descriptor, blocking=False)


@contextmanager
def locked_scratch(parent: Path, prefix: str) -> Iterator[Path]:
    """Yields a locked temporary folder, which the block may rename. Unlocked ones are abandoned, and are removed.

    It is in `parent`, since the system's temporary folder is often in memory. Where folders cannot be locked, as on
    NFS, work goes on without a lock and nothing counts as abandoned.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for earlier in (path for path in parent.glob(".*.partial") if _SCRATCH_NAME.fullmatch(path.name)):
        with contextlib.suppress(OSError), _opened(earlier) as descriptor:
            if try_lock(descriptor):
                shutil.rmtree(earlier)
    with contextlib.ExitStack() as stack:
        for _ in range(_LOCK_ATTEMPTS):  # until it is locked, another process may remove it as abandoned
            folder = parent / f"{prefix}{uuid.uuid4().hex[:12]}.partial"
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            with contextlib.suppress(OSError):
                if try_lock(stack.enter_context(_opened(folder))) and folder.exists():
                    break
        yield folder


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def nearest_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def _check_writable(path: Path) -> None:
    """Raises OSError unless the file and its nearest existing folder are writable. A rename ignores a file's mode."""
    folder = nearest_existing_parent(path)
    if not folder.is_dir():
        raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
    if not all(os.access(each, os.W_OK) for each in (folder, path) if each.exists()):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
