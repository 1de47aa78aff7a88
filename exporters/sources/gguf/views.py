"""A checkpoint's tensor as a lazy view of a GGUF file's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.gguf.blocks import FLOAT_TYPES, KEPT_TYPES, dequantize
from edgekit.exporters.sources.gguf.header import Tensor
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats

_LARGEST_SCALE = 2.0**127
"""It stands for the exponent that means NaN, too."""


@dataclass(frozen=True)
class ExpertRows:
    """The same run of each expert's rows. They are computed, since lists of them would take megabytes a layer."""

    experts: int
    stride: int
    own: range

    def __len__(self) -> int:
        return self.experts * len(self.own)

    def __getitem__(self, rows: Array | slice) -> Array:
        experts, places = np.divmod(
            np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows, len(self.own)
        )
        found: Array = experts * self.stride + self.own.start + places
        return found


@dataclass(frozen=True)
class View:
    tensor: Tensor
    rows: Array | ExpertRows
    """The file's row for each of ours."""
    row_shape: tuple[int, ...]
    columns: Array | None = None
    """The same for a matrix's columns, if they have moved."""
    change: Callable[[Array], Array] = np.asarray
    """Of a vector's values."""

    @classmethod
    def of(cls, tensor: Tensor, shape: tuple[int, ...]) -> "View":
        return cls(tensor, np.arange(shape[0]), shape[1:])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    @property
    def is_quantized(self) -> bool:
        return len(self.shape) == 2 and self.tensor.type.name not in FLOAT_TYPES

    @property
    def bits(self) -> float:
        return 8 * self.tensor.nbytes / math.prod(self.tensor.shape)

    def part(self, rows: Array | slice) -> "View":
        return replace(self, rows=self.rows[rows])

    def __getitem__(self, rows: slice) -> Array:
        if len(self.shape) != 2:
            whole = dequantize(self.tensor.rows, self.tensor.type).reshape(-1, *self.row_shape)
            return self.change(whole[self.rows[rows]])
        values = dequantize(self.tensor.rows[self.rows[rows]], self.tensor.type)
        return values if self.columns is None else values[:, self.columns]

    def as_stored(self) -> LazyWeight | None:
        """The matrix with its own codes and scales, if bundles have its type. Its columns stay in the file's order."""
        if not self.is_quantized or not (kind := KEPT_TYPES.get(self.tensor.type.name)):
            return None

        def rows(start: int, stop: int) -> QuantizedMatrix:
            matrix = kind.repack(self.tensor.rows[self.rows[start:stop]])
            with np.errstate(invalid="ignore"):
                factors = (as_floats(x) for x in (matrix.scales, matrix.offsets) if x is not None)
                if not all((np.abs(each) < _LARGEST_SCALE).all() for each in factors):
                    raise CheckpointError(f"The tensor {self.tensor.name} holds NaN or infinity.")
            return matrix

        return LazyWeight(self.shape, rows, kind.format)


@dataclass(frozen=True)
class Joined:
    """Two matrices that the checkpoint had as one. Their types may differ."""

    upper: View
    lower: View

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.upper.rows) + len(self.lower.rows), *self.upper.row_shape

    def part(self, rows: Array) -> View:
        """These rows, which must all lie in one of the two."""
        height = len(self.upper.rows)
        return self.upper.part(rows) if rows[0] < height else self.lower.part(rows - height)

    def __getitem__(self, rows: slice) -> Array:
        height = len(self.upper.rows)
        halves = self.upper.part(rows), self.lower.part(slice(max(rows.start - height, 0), max(rows.stop - height, 0)))
        return np.concatenate([half[:] for half in halves if len(half.rows)])
