"""A matrix's codes and scales as TensorRT takes them: signed digits or small floats, with positive scales."""

from collections.abc import Iterable

import numpy as np

from edgekit.runtimes.dialects.forms import Form, most_in_digits
from edgekit.runtimes.dialects.widening import group_offsets, group_scales, whole_numbers
from edgekit.runtimes.ir.elements import FP4, FP8, INT4, Array
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats

FLOAT_TYPES = {FP4: "float4_e2m1fn", FP8: "float8_e4m3fn"}
FP4_OPSET = 23
_FP8_ONE = 0x38


def positive(sizes: Array) -> Array:
    """A group whose scale is zero gets codes of zero instead."""
    return np.where(sizes == 0, np.ones_like(sizes), sizes)


def planes_of(form: Form) -> list[tuple[int, int]]:
    """Each plane's digit and turn. They follow one another as further inputs, so one matmul adds them up."""
    return [(digit, turn) for digit in range(form.digits) for turn in range(form.turns)]


def plane_codes(matrix: QuantizedMatrix, form: Form, digit: int, turn: int) -> Array:
    """One plane's INT4 codes, unpacked, as [outputs, groups, group size]. Numbers take their scale's sign."""
    signs, lowest = _signs(matrix, form), most_in_digits(form.digits) + 1 - 16**form.digits
    own = np.arange(signs.shape[1]) % form.turns == turn
    factors = (signs * own).astype(np.uint8)[..., None]
    terms = (-_excess(matrix, form) * own - lowest).astype(np.uint8)[..., None]
    digits = (whole_numbers(matrix).view(np.uint8) * factors + terms) >> INT4.bits * digit & 15  # bytes wrap around
    codes: Array = digits ^ INT4.middle
    return codes


def plane_scales(matrix: QuantizedMatrix, form: Form) -> Array:
    """[outputs, all planes' groups]."""
    sizes = positive(np.abs(group_scales(matrix)).astype(form.scale_type.dtype))
    return np.hstack([sizes[:, turn :: form.turns] * 16**digit for digit, turn in planes_of(form)])


def plane_offsets(matrix: QuantizedMatrix, form: Form) -> Array:
    """[outputs, groups] for a second product, which also adds whatever exceeds the digits."""
    assert form.offset_type
    offsets: Array = group_offsets(matrix) + _excess(matrix, form) * np.abs(group_scales(matrix))
    return offsets.astype(form.offset_type.dtype)


def row_codes(matrix: QuantizedMatrix) -> Array:
    """INT8 codes, for a matrix that has one scale a row."""
    codes: Array = whole_numbers(matrix) * (matrix.float_scales[..., None] != 0)
    return codes


def float_codes(matrix: QuantizedMatrix) -> Array:
    """Unpacked, and with their scales' signs."""
    scales, codes = as_floats(matrix.scales)[..., None], matrix.element.unpack(matrix.codes)
    signed: Array = (codes ^ (scales < 0) * np.uint8(matrix.element.middle)) * (scales != 0)
    return signed


def fp8_scale_codes(matrix: QuantizedMatrix) -> Array:
    """NVFP4's inner scales, as [outputs, groups]."""
    sizes = matrix.parts[".scales.codes"][:, 0] & FP8.middle - 1
    return np.where(sizes, sizes, _FP8_ONE)


def side_by_side(matrices: Iterable[Array]) -> Array:
    """From [outputs, groups, group size] for each, to [inputs, all outputs]."""
    return np.hstack([matrix.reshape(len(matrix), -1).T for matrix in matrices])


def _signs(matrix: QuantizedMatrix, form: Form) -> Array:
    signs: Array = np.sign(group_scales(matrix).astype(form.scale_type.dtype)).astype(np.int8)
    return signs


def _excess(matrix: QuantizedMatrix, form: Form) -> Array:
    """For each group, how far its type's largest number lies above the digits', once it has the scale's sign."""
    element = matrix.element
    numbers = element.integers[0] - element.middle * element.is_unsigned
    highest = np.where(as_floats(matrix.scales) < 0, -numbers.min(), numbers.max())
    excess: Array = np.maximum(highest - most_in_digits(form.digits), 0) * np.abs(_signs(matrix, form))
    return excess
