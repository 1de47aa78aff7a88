"""What the cache folder holds, and removing it. Files that edgekit did not put there are never touched."""

import contextlib
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

from edgekit.errors import BundleError, ResourceError
from edgekit.profiles.cache import cache_folder
from edgekit.runtimes.bundle.manifest import MANIFEST, Manifest

_FOLDERS = {
    "kernels": ["kernels"],
    "engines": ["engines", "ort-cuda"],
    "profiles": ["profiles", "devices", "rankings", "verified"],
}
MODELS = "models"
KINDS = (MODELS, *_FOLDERS)


class Entry(NamedTuple):
    kind: str
    name: str
    size: int
    paths: list[Path]

    def remove(self) -> None:
        """Each is renamed first, so that nobody opens half of it."""
        try:
            for path in self.paths:
                if path.is_symlink():
                    path.unlink()
                else:
                    shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.removed")))
        except OSError as error:
            raise ResourceError(f"Cannot remove {error.filename}: {error.strerror}.") from error


def cache_entries() -> list[Entry]:
    root = cache_folder()
    groups = [(MODELS, _model_name(folder), [folder]) for folder in sorted(root.glob("bundles/*")) if folder.is_dir()]
    groups += [
        (kind, "", [root / name for name in names if (root / name).is_dir()]) for kind, names in _FOLDERS.items()
    ]
    return [Entry(kind, name, sum(map(_size, paths)), paths) for kind, name, paths in groups if paths]


def _model_name(folder: Path) -> str:
    for manifest in folder.glob(f"[!.]*/{MANIFEST}"):
        with contextlib.suppress(BundleError):
            return str(Manifest.read(manifest.parent).source.get("name"))
    return folder.name


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # another process may be replacing it
            total += path.stat().st_size if path.is_file() else 0
    return total
