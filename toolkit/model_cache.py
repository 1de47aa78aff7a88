"""Where the bundle lives that `load` exports from a hub id or a checkpoint folder."""

import re
from pathlib import Path

from edgekit.profiles.cache import cache_folder, fingerprint


def cached_bundle_path(model: str) -> Path:
    """A folder is exported again when its files change. A hub id is not, so its text stays and it works offline."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        stamps = [(path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file()]
        name = folder.resolve().name
        key = fingerprint(str(folder.resolve()), [(name, stamp.st_size, stamp.st_mtime_ns) for name, stamp in stamps])
    else:
        name, key = model, fingerprint(model)
    return cache_folder() / "bundles" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)[-80:]}-{key}"
