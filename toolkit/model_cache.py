"""Where the bundle lives that `load` exports from a hub id or a checkpoint folder."""

import re
import shutil
from pathlib import Path

from edgekit.profiles.cache import cache_folder, fingerprint
from edgekit.runtimes.checks import user_path

_CHECKPOINT_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin", ".onnx", ".onnx_data")


def cached_bundle_path(model: str) -> Path:
    """A folder is exported again when its files change. A hub id is not, so its text stays and it works offline."""
    folder, stamps = user_path(model), []
    if folder.is_dir():
        model = str(folder.resolve())
        files = sorted(path for path in folder.iterdir() if path.suffix in _CHECKPOINT_SUFFIXES and path.is_file())
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    name = re.sub(r"[^A-Za-z0-9]+", "-", Path(model).name)[:80]
    return cache_folder() / "bundles" / f"{name}-{fingerprint(model)}" / fingerprint(stamps)


def remove_earlier_exports(bundle: Path) -> None:
    for earlier in bundle.parent.glob("[!.]*"):
        if earlier != bundle:
            shutil.rmtree(earlier, ignore_errors=True)
