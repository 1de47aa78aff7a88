"""The folder in which a backend rewrites a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import ResourceError
from edgekit.profiles.atomic_files import locked_scratch
from edgekit.profiles.cache import failed_writes


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder for a backend's rewritten graphs, which are as large as the weights."""
    try:
        with locked_scratch(parent, ".") as folder:
            yield folder
    except OSError as error:
        failed_writes.append(OSError(*error.args))  # `auto` goes on to another backend
        raise ResourceError(
            f"This backend's first use writes to {parent}, which failed ({error.strerror}). "
            "Set EDGEKIT_CACHE to a writable folder with room for the model, or to one made by `edgekit prepare`."
        ) from error
