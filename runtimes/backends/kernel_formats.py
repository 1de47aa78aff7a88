"""A weight format as the native kernels take it. Scales and offsets get whole bytes, and keep their values."""

from typing import NamedTuple

import numpy as np

from edgekit.runtimes.backends.kernel_headers import CODE_KINDS, OFFSET_KINDS, SCALE_KINDS
from edgekit.runtimes.ir.elements import FP8, Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight


class GroupValues(NamedTuple):
    """Each is [outputs, count, 1], or has a second item for an offset or a zero point's shift."""

    groups: Array
    """Floats; or signed bytes for any integer type; or the codes of a small float."""
    factors: Array
    """What multiplies those: fp16 for each super-block of integers, fp32 for a row of small floats, or nothing."""


def group_values(matrix: QuantizedMatrix) -> GroupValues:
    """A table's unit is folded in, so kernels take its values as `Element.integers`."""
    second = matrix.offsets if matrix.zeros is None else matrix.shifts()
    levels = [_levels(each) for each in (matrix.scales, second) if each is not None]
    groups, factors = (np.stack(each, axis=-1) for each in zip(*levels, strict=True))
    return GroupValues(groups, factors * factors.dtype.type(matrix.element.integers[1]))


def has_table(format: WeightFormat) -> bool:
    return format.bits == 4 and not format.element.is_integer


def code_table(format: WeightFormat) -> tuple[int, ...]:
    """Any table's 16 signed bytes, in four words."""
    return tuple(format.element.integers[0].astype(np.int8).view("<i4").tolist()) if has_table(format) else ()


def code_kind(format: WeightFormat) -> int:
    return CODE_KINDS["FP8_CODES" if format.element is FP8 else "TABLE_CODES" if has_table(format) else "INTEGER_CODES"]


def scale_kind(format: WeightFormat) -> int:
    return SCALE_KINDS["SCALES_" + ("INT8" if format.scale_type.is_integer else format.scale_type.name)]


def offset_kind(format: WeightFormat) -> int:
    return OFFSET_KINDS["SHIFTS" if format.has_zero_points else "OFFSETS" if format.has_offsets else "NO_OFFSETS"]


def _levels(values: Weight) -> tuple[Array, Array]:
    if not isinstance(values, QuantizedMatrix):
        return values, values[:, :0]
    element, codes = values.element, values.element.unpack(values.codes).reshape(values.shape)
    return (codes - np.uint8(-element.values[0])).view(np.int8) if element.is_integer else codes, values.float_scales
