"""A bundle's weights.bin, mapped into memory."""

import math
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from edgekit.errors import BundleError
from edgekit.runtimes.ir.elements import Array


class WeightFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._path, self._descriptor = path, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._as_opened = self._stamp()

    def check_unchanged(self) -> None:
        """A removed file stays mapped, but one that is written to would give other weights, or a bus error."""
        if self._stamp() != self._as_opened:
            raise BundleError(f"{self._path} has been written to since the model was loaded. Load it again.")

    def view(self, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
        if offset % np.dtype(dtype).itemsize or min(shape, default=0) < 1:
            raise ValueError(f"a tensor of shape {shape} cannot lie at offset {offset}")
        return np.frombuffer(self._map, dtype, math.prod(shape), offset).reshape(shape)

    def release_pages(self) -> None:
        """Stops holding what has been read. Views stay valid."""
        self._map.madvise(mmap.MADV_DONTNEED)

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
