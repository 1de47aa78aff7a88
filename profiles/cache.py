"""The cache folder. All that it holds can be rebuilt, so a record that cannot be saved is only logged."""

import contextlib
import hashlib
import logging
import os
import uuid
from pathlib import Path

log = logging.getLogger("edgekit")


def cache_folder() -> Path:
    if not (folder := os.environ.get("EDGEKIT_CACHE")):
        import platformdirs

        folder = platformdirs.user_cache_dir("edgekit")
    return Path(folder).expanduser()


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:20]


def save_record(path: Path, content: str | bytes, *, quietly: bool = False) -> None:
    try:
        replace_file(path, content)
    except OSError as error:
        if not quietly:
            log.warning("Cannot write to %s (%s). Set EDGEKIT_CACHE to a writable folder.", path.parent, error.strerror)


def replace_file(path: Path, content: str | bytes) -> None:
    """In one step, since other processes may be reading or writing it."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
