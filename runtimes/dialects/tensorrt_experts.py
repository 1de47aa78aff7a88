"""Experts in TensorRT, which gathers no quantized codes, and whose own layer for them few GPUs have.

A run's first rows gather their dequantized experts, multiply and sum, which its compiler makes one kernel that reads
only those experts. A matmul in place of that would store every slot's matrix. Later rows are multiplied by all
experts, on tensor cores. The cut is a constant, since one that is computed from the rows splits the kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects import tensorrt_codes as codes
from edgekit.runtimes.dialects.forms import Form, gathering_rows
from edgekit.runtimes.dialects.network import TO_THE_END
from edgekit.runtimes.dialects.routes import Routes
from edgekit.runtimes.dialects.widening import row_blocks
from edgekit.runtimes.ir.elements import FP8, INT4, INT8, Array
from edgekit.runtimes.ir.graph import Experts
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats


class _Term(NamedTuple):
    """The product with the codes, or that with the offsets."""

    x: Value
    inputs: int
    weights: Callable[[], Value]
    """It is called for each use, since only a dequantization with one reader is fused into that."""
    dtype: str


class ExpertProduct:
    """Its matrix is not transposed, so that the codes of an expert's output lie together."""

    def __init__(self, routes: Routes, name: str, matrix: Weight, form: Form, dtype: str) -> None:
        self._net, self._routes, self._name = routes.net, routes, name
        self._matrix, self._form, self._dtype = matrix, form, dtype
        self._outputs = matrix.shape[0] // routes.experts
        self._cut = gathering_rows(Experts(routes.experts, routes.count), form)
        self._is_side_by_side = False
        """Whether it is [outputs, experts * inputs], and not [experts * outputs, inputs]."""

    def by_slot(self, x: Value, slots: int) -> Value:
        """From [rows, slots, inputs] to [rows, count, outputs]. One slot is the input of them all."""
        product = self._from_one_input if slots == 1 and self._cut else self._gathered
        y = self._added([product(term, self._routes) for term in self._terms(x, slots)], self._dtype)
        if self._form.scale_type is FP8 and ((factors := self._outer_scales / self._outer_scales.max()) != 1).any():
            return self._net.op("Mul", y, self._routes.looked_up(factors.astype(self._dtype)))
        return y

    def summed(self, x: Value) -> Value:
        """From [rows, count, inputs] to the products' weighted sum, in fp32."""
        if not self._cut:
            return self._routes.summed(self.by_slot(x, self._routes.count))
        self._is_side_by_side = True  # it fuses no dequantization into a batch of matmuls
        return self._added([self._summed(term) for term in self._terms(x, self._routes.count)], "float32")

    def _terms(self, x: Value, slots: int) -> Iterator[_Term]:
        net, form, matrix = self._net, self._form, self._matrix
        repeated = net.op("Concat", *[x] * form.planes, axis=2) if form.planes > 1 else x
        yield _Term(repeated, form.planes * matrix.shape[1], self._weights, self._dtype)
        if form.offset_type and isinstance(matrix, QuantizedMatrix):
            dtype, groups = form.offset_type.dtype, matrix.codes.shape[1]
            by_group = net.reshape(net.cast(x, dtype), 0, slots, groups, matrix.group_size)
            offsets = self._stored("offsets", dtype, groups, lambda rows: codes.plane_offsets(rows, form))
            yield _Term(net.op("ReduceSum", by_group, net.integers(3), keepdims=0), groups, lambda: offsets, dtype)

    def _added(self, terms: list[Value], dtype: str) -> Value:
        first, *rest = (self._net.cast(term, dtype) for term in terms)
        return self._net.op("Add", first, *rest) if rest else first

    def _gathered(self, term: _Term, routes: Routes) -> Value:
        """[rows, count, outputs], in fp32."""
        net, axis = self._net, int(self._is_side_by_side)
        shape = (self._outputs, routes.experts) if axis else (routes.experts, self._outputs)
        chosen = net.op("Gather", net.reshape(term.weights(), *shape, term.inputs), routes.ids, axis=axis)
        x = term.x if axis else net.reshape(term.x, 0, 0, 1, term.inputs)
        products = net.op("Mul", net.cast(x, "float32"), net.cast(chosen, "float32"))
        y = net.op("ReduceSum", products, net.integers(3), keepdims=0)
        return net.op("Transpose", y, perm=[1, 2, 0]) if axis else y

    def _from_one_input(self, term: _Term, routes: Routes) -> Value:
        net, (first, first_routes), (later, later_routes) = self._net, *self._parted(term)
        whole = net.reshape(self._matmul(net.reshape(later.x, 0, term.inputs), term), 0, routes.experts, self._outputs)
        gathered = net.cast(self._gathered(first, first_routes), term.dtype)
        return net.op("Concat", gathered, later_routes.picked(whole, self._outputs), axis=0)

    def _summed(self, term: _Term) -> Value:
        net, (first, first_routes), (later, later_routes) = self._net, *self._parted(term)
        placed = later_routes.placed(later_routes.weighted(later.x), term.dtype)
        whole = self._matmul(net.reshape(placed, 0, later_routes.experts * term.inputs), term)
        gathered = first_routes.summed(self._gathered(first, first_routes))
        return net.op("Concat", gathered, net.cast(whole, "float32"), axis=0)

    def _parted(self, term: _Term) -> list[tuple[_Term, Routes]]:
        spans = (0, self._cut), (self._cut, TO_THE_END)
        return [(term._replace(x=self._net.slice(term.x, 0, *span)), self._routes.of_rows(*span)) for span in spans]

    def _matmul(self, x: Value, term: _Term) -> Value:
        return self._net.op("MatMul", x, self._net.op("Transpose", term.weights(), perm=[1, 0]))

    def _weights(self) -> Value:
        """As floats, with each plane as further inputs."""
        net, form, dtype, inputs = self._net, self._form, self._dtype, self._matrix.shape[1]
        if not form.element.is_coded:
            return self._stored("floats", dtype, inputs, lambda rows: as_floats(rows).astype(dtype))
        if form.element is INT4:
            width = form.planes * inputs
            stored = self._stored("codes", "int4", width, lambda rows: _planes(rows, form))
            scales = self._stored("scales", dtype, width // form.group_size, lambda x: codes.plane_scales(x, form))
        elif form.element is INT8:
            stored, scales = self._stored("codes", "int8", inputs, codes.row_codes), self._row_scales(dtype)
        else:
            kind, pack = codes.FLOAT_TYPES[form.element], form.element.pack
            stored = self._stored("codes", kind, inputs, lambda rows: pack(codes.float_codes(rows)))
            scales = self._float_scales(inputs // form.group_size) if form.group_size else self._row_scales("float32")
        axis = {"axis": 1, "block_size": form.group_size} if form.group_size else {"axis": 0}
        return net.cast(net.dequantized(stored, scales, **axis), dtype)

    def _float_scales(self, groups: int) -> Value:
        net = self._net
        if self._form.scale_type is not FP8:
            return self._stored("scales", "float32", groups, lambda rows: codes.positive(np.abs(rows.float_scales)))
        net.opsets[""] = max(net.opsets[""], codes.FP4_OPSET)
        inner = self._stored("scales", codes.FLOAT_TYPES[FP8], groups, codes.fp8_scale_codes)
        return net.dequantized(inner, net.constant(np.array(self._outer_scales.max())))  # it takes one for all experts

    def _row_scales(self, dtype: str) -> Value:
        scales = self._outer_scales.astype(dtype)
        return self._net.stored(f"{self._name}.scales", dtype, scales.shape, [scales])

    @property
    def _outer_scales(self) -> Array:
        """Each row's, where it has only one. A row whose scale is zero has codes of zero, and takes the largest."""
        assert isinstance(self._matrix, QuantizedMatrix)
        sizes = np.abs(self._matrix.float_scales[:, 0])
        return np.where(sizes == 0, sizes.max() or np.ones_like(sizes), sizes)

    def _stored(self, part: str, dtype: str, width: int, values: Callable[[Any], Array]) -> Value:
        """`width` is that of an expert's row."""
        matrix, name, experts = self._matrix, f"{self._name}.{part}", self._routes.experts
        if not self._is_side_by_side:
            return self._net.stored(name, dtype, (matrix.shape[0], width), map(values, row_blocks(matrix)))
        runs = np.array_split(np.arange(matrix.shape[0]).reshape(experts, -1).T, min(experts, self._outputs))
        blocks = (values(matrix[rows.ravel()]) for rows in runs)
        return self._net.stored(f"{name}.side_by_side", dtype, (self._outputs, experts * width), blocks)


def _planes(matrix: QuantizedMatrix, form: Form) -> Array:
    return INT4.pack(np.hstack([codes.plane_codes(matrix, form, *plane) for plane in codes.planes_of(form)]))
