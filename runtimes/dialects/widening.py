"""A quantized matrix in the terms that libraries have: whole numbers, with a float scale and offset for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from edgekit.runtimes.ir.elements import INT4, INT8, Array, Element
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

_VALUES_AT_ONCE = 1 << 20
_INPUTS_AT_ONCE = 256
_AnyWeight = TypeVar("_AnyWeight", bound=Weight)


def nbits_element(element: Element) -> Element:
    """The narrowest type of ONNX Runtime's MatMulNBits that holds this one's `whole_numbers`. None holds FP8's."""
    return INT4 if element.is_integer and element.bits <= INT4.bits else INT8


def whole_numbers(matrix: QuantizedMatrix) -> Array:
    """int8 [outputs, groups, group size], around zero. weight = these * `group_scales` + `group_offsets`."""
    element, codes = matrix.element, matrix.element.unpack(matrix.codes)
    if element.is_integer:
        return (codes - np.uint8(element.middle)).view(np.int8)
    numbers: Array = element.integers[0].astype(np.int8).take(codes)
    return numbers


def group_scales(matrix: QuantizedMatrix) -> Array:
    return as_floats(matrix.scales) * np.float32(matrix.element.integers[1])


def group_offsets(matrix: QuantizedMatrix) -> Array:
    """Those of unsigned codes, or of zero points. Other matrices have zeros."""
    if matrix.offsets is None:
        return matrix.shifts() * as_floats(matrix.scales)
    return as_floats(matrix.offsets) + np.float32(matrix.element.middle) * as_floats(matrix.scales)


def nbits_codes(matrix: QuantizedMatrix) -> Iterator[Array]:
    """Its `whole_numbers` as MatMulNBits packs them, a few rows at a time."""
    element = nbits_element(matrix.element)
    is_packed = matrix.element.is_integer and matrix.element.bits == element.bits
    for rows in row_blocks(matrix):
        yield rows.codes if is_packed else element.pack(whole_numbers(rows).view(np.uint8) + np.uint8(element.middle))


def row_blocks(matrix: _AnyWeight) -> Iterator[_AnyWeight]:
    step = max(1, _VALUES_AT_ONCE // matrix.shape[1])
    return (cast(_AnyWeight, matrix[start : start + step]) for start in range(0, matrix.shape[0], step))


def experts_side_by_side(matrix: Weight, experts: int) -> Weight:
    """From [experts * outputs, inputs] to [outputs, experts * inputs], whose product adds up the experts'."""

    def moved(part: Array) -> Array:
        return np.concatenate(np.split(part, experts), axis=1)

    if not isinstance(matrix, QuantizedMatrix):
        return moved(matrix)
    element = matrix.element
    zeros = None if matrix.zeros is None else element.pack(moved(element.middle - matrix.shifts()).astype(np.uint8))
    offsets = None if matrix.offsets is None else moved(as_floats(matrix.offsets))
    return QuantizedMatrix(moved(matrix.codes), moved(as_floats(matrix.scales)), element, zeros, offsets)


def by_inputs(matrices: Sequence[_AnyWeight]) -> Iterator[list[_AnyWeight]]:
    """The matrices a few inputs at a time, to be written transposed. Zero points become offsets."""
    whole = [_with_float_scales(each) if isinstance(each, QuantizedMatrix) else each for each in matrices]
    for start in range(0, matrices[0].shape[1], _INPUTS_AT_ONCE):
        yield [cast(_AnyWeight, _inputs(matrix, start, start + _INPUTS_AT_ONCE)) for matrix in whole]


def _with_float_scales(matrix: QuantizedMatrix) -> QuantizedMatrix:
    offsets = matrix.offsets if matrix.zeros is None else group_offsets(matrix)
    scales = as_floats(matrix.scales)
    return QuantizedMatrix(matrix.codes, scales, matrix.element, None, None if offsets is None else as_floats(offsets))


def _inputs(matrix: Weight, start: int, stop: int) -> Weight:
    if not isinstance(matrix, QuantizedMatrix):
        return matrix[:, start:stop]
    groups = slice(start // matrix.group_size, stop // matrix.group_size)
    offsets = None if matrix.offsets is None else as_floats(matrix.offsets)[:, groups]
    return replace(matrix, codes=matrix.codes[:, groups], scales=as_floats(matrix.scales)[:, groups], offsets=offsets)
