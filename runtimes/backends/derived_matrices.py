"""Matrices that a native backend makes from a bundle's as it loads, a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from edgekit.runtimes.ir.elements import INT4, Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight


@dataclass(frozen=True)
class DerivedMatrix:
    shape: tuple[int, ...]
    format: WeightFormat
    rows: Callable[[slice | Array], Weight]

    def __getitem__(self, rows: slice | Array) -> Weight:
        return self.rows(rows)


KernelWeight: TypeAlias = Weight | DerivedMatrix


def chosen_rows(matrix: KernelWeight, rows: Array) -> DerivedMatrix:
    return DerivedMatrix((len(rows), matrix.shape[1]), WeightFormat.of(matrix), lambda part: matrix[rows[part]])


def planes_of(matrix: KernelWeight) -> list[DerivedMatrix]:
    """The upper and lower plane of a matrix in two stages, as INT4 matrices that add up to it."""

    def plane(shift: int, rows: slice | Array) -> QuantizedMatrix:
        whole = matrix[rows]
        assert isinstance(whole, QuantizedMatrix)
        digits = (whole.codes + np.uint8(INT4.middle)) >> shift & 15  # 16 (u - 8) + (l - 8) = code - 128
        return QuantizedMatrix(INT4.pack(digits), whole.float_scales * np.float16(1 << shift), INT4)

    format = WeightFormat.of(matrix).plane
    return [DerivedMatrix(matrix.shape, format, partial(plane, shift)) for shift in (4, 0)]
