"""Calibration results on disk, each file written atomically, so that an interrupted run resumes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from edgekit.errors import ResourceError
from edgekit.exporters.writers.staged_folder import save_arrays, work_folder
from edgekit.runtimes.ir.elements import Array


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def beside(cls, output: Path) -> "Store":
        return cls(output.with_name(f".{output.name[:200]}.work"))

    def within(self, name: str) -> "Store":
        return Store(self.folder / name)

    def __contains__(self, name: str) -> bool:
        """A damaged file counts as absent, and so is made again."""
        try:
            with safe_open(self._path(name), "numpy"):
                return True
        except (OSError, SafetensorError):
            return False

    def read(self, name: str) -> dict[str, Array]:
        return safetensors.numpy.load_file(self._path(name)) if name in self else {}

    def read_rows(self, name: str, key: str, start: int = 0, stop: int = sys.maxsize) -> Array:
        with safe_open(self._path(name), "numpy") as file:
            rows = file.get_slice(key)
            result: Array = rows[start : min(stop, rows.get_shape()[0])]
            return result

    def write(self, name: str, arrays: dict[str, Array]) -> None:
        try:
            save_arrays(self._path(name), arrays)
        except (OSError, SafetensorError) as error:
            raise ResourceError(
                f"Cannot write to {self.folder}: {error}. If the disk is full, free some space and run again to resume."
            ) from error

    def cached(self, name: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        if name not in self:
            self.write(name, compute())
        return self.read(name)

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


@contextmanager
def store_beside(output: Path) -> Iterator[Store]:
    store = Store.beside(output)
    with work_folder(store.folder, output):
        yield store
