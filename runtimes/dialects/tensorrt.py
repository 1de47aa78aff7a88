"""TensorRT's dialect. Its weights are transposed and signed, and its scales positive."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects.dialect import WIDE, Dialect
from edgekit.runtimes.dialects.forms import Form, most_in_digits, tensorrt_form
from edgekit.runtimes.dialects.interface import CacheForm
from edgekit.runtimes.dialects.widening import by_inputs, group_offsets, group_scales, whole_numbers
from edgekit.runtimes.ir.elements import FP4, FP8, INT4, INT8, Array
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

_TYPES = {FP4: "float4_e2m1fn", FP8: "float8_e4m3fn"}
_FP4_OPSET = 23
_FP8_ONE = 0x38


class TensorRtDialect(Dialect):
    @property
    def opsets(self) -> dict[str, int]:
        return {"": 24 if self.interface.form is CacheForm.SCATTERED else 21}

    def form_of(self, weight: Weight) -> Form:
        return tensorrt_form(weight, self.floats, self.interface.abilities)

    def quantized_matmul(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> tuple[Value, int]:
        product = {INT4: self._in_planes, INT8: self._by_rows}.get(form.element, self._in_small_floats)
        return product(x, name, matrices, form), 0

    def _in_planes(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> Value:
        """Planes follow one another as further inputs, so one matmul on a repeated `x` adds them up.

        Numbers take their scale's sign. Where they then exceed the digits, a second product adds the excess.
        """
        net, scales = self.net, np.vstack([group_scales(matrix) for matrix in matrices]).T
        signs, sizes = np.sign(scales.astype(self.dtype)).astype(np.int8), np.abs(scales).astype(self.dtype)
        excess = np.hstack([_excess(matrix, form.digits).T for matrix in matrices]) * np.abs(signs)
        planes = [(digit, turn) for digit in range(form.digits) for turn in range(form.turns)]
        blocks = (block for plane in planes for block in _plane(matrices, form, signs, excess, *plane))
        codes = net.stored(f"{name}.codes", "int4", (len(planes) * matrices[0].shape[1], scales.shape[1]), blocks)
        steps = np.vstack([_positive(sizes[turn :: form.turns]) * 16**digit for digit, turn in planes])
        weights = self._dequantized(codes, self._array(f"{name}.scales", steps), form)
        y = net.op("MatMul", net.op("Concat", *[x] * len(planes), axis=1) if planes[1:] else x, weights)
        if not form.offset_type:
            return y
        offsets = np.vstack([group_offsets(matrix) for matrix in matrices]).T + excess * np.abs(scales)
        return self.with_offsets(y, x, name, offsets.astype(form.offset_type.dtype), matrices[0].group_size)

    def _by_rows(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> Value:
        scales = np.concatenate([matrix.float_scales[:, 0] for matrix in matrices])
        blocks = (_side_by_side(map(whole_numbers, parts)) * (scales != 0) for parts in by_inputs(matrices))
        codes = self.net.stored(f"{name}.codes", "int8", (matrices[0].shape[1], len(scales)), blocks)
        sizes = self._array(f"{name}.scales", _positive(scales).astype(self.dtype))
        return self.net.op("MatMul", x, self._dequantized(codes, sizes, form))

    def _in_small_floats(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> Value:
        """Dequantized in fp32, since their scales often lie below fp16's normal numbers."""
        net, shape = self.net, (matrices[0].shape[1], sum(matrix.shape[0] for matrix in matrices))
        codes = net.stored(f"{name}.codes", _TYPES[form.element], shape, _float_codes(matrices))
        columns = slice(None if form.group_size else 1)
        floats = _positive(np.abs(np.vstack([matrix.float_scales[:, columns] for matrix in matrices]).T))
        if form.scale_type is FP8:
            net.opsets[""] = max(net.opsets[""], _FP4_OPSET)
            sizes = np.vstack([matrix.parts[".scales.codes"][:, 0] for matrix in matrices]).T & FP8.middle - 1
            stored = net.stored(f"{name}.scales", _TYPES[FP8], sizes.shape, [np.where(sizes, sizes, _FP8_ONE)])
            scales = self._dequantized(stored, self._row_scales(f"{name}.scales.scales", floats[0]), Form(FP8))
        elif form.group_size:
            scales = self._array(f"{name}.scales", floats)
        else:
            scales = self._row_scales(f"{name}.scales", floats[0])
        return net.op("MatMul", x, net.cast(self._dequantized(codes, scales, form), self.dtype))

    def _dequantized(self, codes: Value, scales: Value, form: Form) -> Value:
        axis = {"axis": 0, "block_size": form.group_size} if form.group_size else {"axis": 1}
        (weights,) = self.net.ops("DequantizeLinear", (codes, scales), 1, None, **axis)
        weights.type = scales.type
        return weights

    def _row_scales(self, name: str, scales: Array) -> Value:
        return (
            self.net.constant(np.array(scales[0], WIDE)) if (scales == scales[0]).all() else self._array(name, scales)
        )

    def _array(self, name: str, array: Array) -> Value:
        return self.net.stored(name, array.dtype.name, array.shape, [array])


def _positive(sizes: Array) -> Array:
    """A group whose scale is zero gets codes of zero instead."""
    return np.where(sizes == 0, np.ones_like(sizes), sizes)


def _excess(matrix: QuantizedMatrix, digits: int) -> Array:
    """For each group, how far its type's largest number lies above the digits', once it has the scale's sign."""
    element = matrix.element
    numbers = element.integers[0] - element.middle * element.is_unsigned
    highest = np.where(as_floats(matrix.scales) < 0, -numbers.min(), numbers.max())
    excess: Array = np.maximum(highest - most_in_digits(digits), 0)
    return excess


def _side_by_side(matrices: Iterable[Array]) -> Array:
    """From [outputs, groups, group size] for each, to [inputs, all outputs]."""
    return np.hstack([matrix.reshape(len(matrix), -1).T for matrix in matrices])


def _plane(
    matrices: list[QuantizedMatrix], form: Form, signs: Array, excess: Array, digit: int, turn: int
) -> Iterator[Array]:
    """One plane's codes as [inputs, outputs], two to a byte."""
    start, lowest = 0, most_in_digits(form.digits) + 1 - 16**form.digits
    for parts in by_inputs(matrices):
        numbers = np.vstack([whole_numbers(part) for part in parts])
        groups = np.arange(start, start := start + numbers.shape[1])
        own = (groups % form.turns == turn)[:, None]
        factors = (signs[groups] * own).astype(np.uint8).T[..., None]
        terms = (-excess[groups] * own - lowest).astype(np.uint8).T[..., None]
        digits = (numbers.view(np.uint8) * factors + terms) >> INT4.bits * digit & 15  # bytes wrap around
        yield INT4.pack(_side_by_side([digits ^ INT4.middle]).ravel())


def _float_codes(matrices: list[QuantizedMatrix]) -> Iterator[Array]:
    """The codes as [inputs, outputs], with their scales' signs."""
    element = matrices[0].element
    for parts in by_inputs(matrices):
        yield element.pack(_side_by_side(map(_with_signs, parts)).ravel())


def _with_signs(matrix: QuantizedMatrix) -> Array:
    scales, codes = matrix.float_scales[..., None], matrix.element.unpack(matrix.codes)
    signed: Array = (codes ^ (scales < 0) * np.uint8(matrix.element.middle)) * (scales != 0)
    return signed
