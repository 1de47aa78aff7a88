"""A folder for rewritten graphs, which are as large as the weights."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import ResourceError


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Within `parent`, since the system's temporary folder is often in memory. The block may rename it."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(".partial", ".", parent))
        try:
            folder.chmod(0o755)  # other users may read what was prepared
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ResourceError(
            f"This backend's first use writes to {parent}, which failed ({error.strerror}). "
            "Set EDGEKIT_CACHE to a writable folder with room for the model, or to one made by `edgekit prepare`."
        ) from error
