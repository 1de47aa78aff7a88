"""The portable bodies for matrices that MatMulNBits does not take as they are. Each format has its own function.

A matmul's codes are widened to 8 bits, exactly, by operators on constants, which a runtime folds as it loads.
"""

from collections.abc import Iterable
from itertools import count

import numpy as np

from edgekit.runtimes.ir.elements import FP8, INT8, Element
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS, SUPER_BLOCK, WeightFormat
from edgekit.runtimes.ir.operations.experts import expert_linear, product_body
from edgekit.runtimes.ir.weights import CODES, OFFSETS, SCALES, ZEROS, part_layouts

VERSION = 3
"""The `edgekit` opset in which they arrived."""
_FLOAT, _INT32 = 1, 6


def function_name(operation: str, format: WeightFormat) -> str:
    extras = "_staged" * format.has_two_stages + "_zeros" * format.has_zero_points
    return f"{operation}_{format.element.value}_{format.group_size}_{format.scale_type.value}{extras}"


FUNCTIONS = {
    function_name(operation, format): (operation, format)
    for operation in ("Linear", "Embed", "MappedEmbed", expert_linear.name)
    for format in QUANTIZED_FORMATS
    if not (format.has_two_stages if operation == expert_linear.name else format.is_plain)
}


def quantized_body(name: str) -> str:
    operation, format = FUNCTIONS[name]
    body = _Body(format)
    inputs = ", ".join(body.parts.values())
    if operation == expert_linear.name:
        signature = f"{name} <experts, count, inputs, outputs> (x, {inputs}, routes)"
        body.parts = {key: body.op("Gather", part, "read") for key, part in body.parts.items()}
        floats = body.floats("", format.element, format.group_size)
        return product_body(signature, "codes", " ".join([*body.lines, f"floats = Identity ({floats})"]))
    if operation != "Linear":
        body.parts = {key: body.op("Gather", part, "x") for key, part in body.parts.items()}
        y = body.floats("", format.element, format.group_size)
    elif format.element is FP8:
        y = body.op("Gemm <transB = 1>", "x", body.floats("", FP8, format.group_size))
    else:
        y = body.product()
    return f"{name} <inputs, outputs> (x, {inputs}) => ({y}) {{ {' '.join(body.lines)} }}"


class _Body:
    """Methods add lines of ONNX's text form, and return the name of their result."""

    def __init__(self, format: WeightFormat) -> None:
        self._format, self._numbers = format, count()
        self.parts = {key: key[1:].replace(".", "_") for key in part_layouts(format, 1, SUPER_BLOCK)}
        self.lines: list[str] = []

    def op(self, operator: str, *inputs: str) -> str:
        self.lines.append(f"{(output := f'v{next(self._numbers)}')} = {operator} ({', '.join(inputs)})")
        return output

    def product(self) -> str:
        element, group = self._format.element, self._format.group_size
        codes, scales, bits = self.parts[CODES], self._by_group(SCALES), element.bits
        if not element.is_integer:
            integers, unit = element.integers
            codes = self._looked_up(self._unpacked(codes, element, group), "uint8", integers + INT8.middle)
            scales, bits = self.op("Mul", scales, self._constant("float", [unit])), 8
        elif bits not in (4, 8):
            codes = self._unpacked(codes, element, group)
            codes, bits = self.op("Add", codes, self._constant("uint8", [INT8.middle - element.middle])), 8
        sizes = f"K: int = @inputs, N: int = @outputs, bits = {bits}, block_size = {group}, accuracy_level = 4"
        y = self.op(f"com.microsoft.MatMulNBits <{sizes}>", "x", codes, scales)
        if not self._format.has_offsets:
            return y
        taken = self.op("Mul", scales, self._constant("float", [element.middle]))  # by MatMulNBits, from each code
        by_group = self.op("Reshape", "x", self._constant("int64", [0, -1, group]))
        sums = self.op("ReduceSum <keepdims = 0>", by_group, self._constant("int64", [2]))
        return self.op("Gemm <transB = 1>", sums, self.op("Add", self._by_group(OFFSETS), taken), y)

    def floats(self, matrix: str, element: Element, group: int) -> str:
        """The matrix itself, or else its quantized scales or offsets."""
        values = self._looked_up(self._unpacked(self.parts[matrix + CODES], element, group), "float", element.values)
        last_axis = self._constant("int64", [2])
        if not matrix and self._format.has_zero_points:
            values = self.op("Sub", values, self.op("Unsqueeze", self._zero_points(), last_axis))
        values = self.op("Mul", values, self.op("Unsqueeze", self._by_group(matrix + SCALES), last_axis))
        if not matrix and self._format.has_offsets:
            values = self.op("Add", values, self.op("Unsqueeze", self._by_group(OFFSETS), last_axis))
        return self.op("Flatten <axis = 1>", values)

    def _zero_points(self) -> str:
        """Their values, without the padding of a row's last byte."""
        element, packed = self._format.element, self.op("Unsqueeze", self.parts[ZEROS], self._constant("int64", [2]))
        codes = self._unpacked(packed, element, 8 // element.bits)
        values = self.op("Flatten <axis = 1>", self._looked_up(codes, "float", element.values))
        return self.op("Slice", values, self._constant("int64", [0, 0]), self.op("Shape", self.parts[SCALES]))

    def _by_group(self, name: str) -> str:
        if name in self.parts:
            return self.op(f"Cast <to = {_FLOAT}>", self.parts[name])
        return self.floats(name, self._format.scale_type, SUPER_BLOCK // self._format.group_size)

    def _unpacked(self, packed: str, element: Element, group: int) -> str:
        """A byte for each code, from the byte in which it starts and the one in which it ends."""
        if element.bits == 8:
            return packed
        starts = np.arange(group) * element.bits
        first = self.op("Gather <axis = 2>", packed, self._constant("int64", starts // 8))
        codes = self.op('BitShift <direction = "RIGHT">', first, self._constant("uint8", starts % 8))
        if 8 % element.bits:
            last = self.op("Gather <axis = 2>", packed, self._constant("int64", (starts + element.bits - 1) // 8))
            shifts = self._constant("uint8", np.minimum(8 - starts % 8, 7))
            codes = self.op("BitwiseOr", codes, self.op('BitShift <direction = "LEFT">', last, shifts))
        return self.op("BitwiseAnd", codes, self._constant("uint8", [(1 << element.bits) - 1]))

    def _looked_up(self, codes: str, dtype: str, table: Iterable[float]) -> str:
        return self.op("Gather", self._constant(dtype, table), self.op(f"Cast <to = {_INT32}>", codes))

    def _constant(self, dtype: str, values: Iterable[float]) -> str:
        items = [repr(float(value) if dtype == "float" else int(value)) for value in values]
        return self.op(f"Constant <value = {dtype}[{len(items)}] {{{', '.join(items)}}}>")
