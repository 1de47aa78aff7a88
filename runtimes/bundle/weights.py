"""Weights, and the mapped file that holds them."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight = (code - 2 ** (bits - 1)) * scale, laid out as ONNX Runtime's MatMulNBits takes it."""

    codes: Array
    """uint8 [outputs, groups, group_size * bits / 8], with even inputs in the low nibbles."""
    scales: Array
    """float16 [outputs, groups], of either sign."""
    bits: int

    @property
    def group_size(self) -> int:
        return int(self.codes.shape[2]) * 8 // self.bits

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self.group_size

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __getitem__(self, rows: slice) -> "QuantizedMatrix":
        return QuantizedMatrix(self.codes[rows], self.scales[rows], self.bits)


Weight: TypeAlias = Array | QuantizedMatrix


def as_floats(weight: Weight) -> Array:
    if not isinstance(weight, QuantizedMatrix):
        return weight.astype(np.float32, copy=False)
    codes = weight.codes
    if weight.bits == 4:
        pairs = codes.astype("<u2")
        codes = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    values: Array = codes.astype(np.float32)
    values -= 2 ** (weight.bits - 1)
    values *= weight.scales.astype(np.float32)[..., None]
    return values.reshape(weight.shape)


def precision_name(weight: Weight) -> str:
    if isinstance(weight, QuantizedMatrix):
        return f"int{weight.bits}, groups of {weight.group_size}"
    return f"fp{weight.itemsize * 8}"


class WeightFile:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def view(self, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
        if offset % np.dtype(dtype).itemsize or min(shape, default=0) < 1:
            raise ValueError(f"a tensor of shape {shape} cannot lie at offset {offset}")
        return np.frombuffer(self._map, dtype, math.prod(shape), offset).reshape(shape)

    def release_pages(self) -> None:
        """Stops holding what has been read. Views stay valid."""
        self._map.madvise(mmap.MADV_DONTNEED)
