"""TensorRT's dialect. Its weights are transposed and signed, and its scales positive."""

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects.dialect import WIDE, Dialect
from edgekit.runtimes.dialects.forms import Form, tensorrt_form
from edgekit.runtimes.dialects.interface import CacheForm
from edgekit.runtimes.dialects.routes import Routes
from edgekit.runtimes.dialects.tensorrt_codes import (
    FLOAT_TYPES,
    FP4_OPSET,
    float_codes,
    fp8_scale_codes,
    plane_codes,
    plane_offsets,
    plane_scales,
    planes_of,
    positive,
    row_codes,
    side_by_side,
)
from edgekit.runtimes.dialects.tensorrt_experts import ExpertProduct
from edgekit.runtimes.dialects.widening import by_inputs
from edgekit.runtimes.ir.elements import FP8, INT4, INT8, Array
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight


class TensorRtDialect(Dialect):
    @property
    def opsets(self) -> dict[str, int]:
        return {"": 24 if self.interface.form is CacheForm.SCATTERED else 21}

    def form_of(self, weight: Weight) -> Form:
        return tensorrt_form(weight, self.floats, self.interface.abilities)

    def quantized_matmul(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> tuple[Value, int]:
        product = {INT4: self._in_planes, INT8: self._by_rows}.get(form.element, self._in_small_floats)
        return product(x, name, matrices, form), 0

    def expert_matmul(self, x: Value, slots: int, name: str, routes: Routes) -> Value:
        matrix = self.weights[name]
        return ExpertProduct(routes, name, matrix, self.form_of(matrix), self.dtype).by_slot(x, slots)

    def summed_matmul(self, x: Value, name: str, routes: Routes) -> Value:
        matrix = self.weights[name]
        form = tensorrt_form(matrix, self.floats, self.interface.abilities, is_summed=True)
        return ExpertProduct(routes, name, matrix, form, self.dtype).summed(x)

    def _in_planes(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> Value:
        net, planes = self.net, planes_of(form)
        scales = np.vstack([plane_scales(matrix, form) for matrix in matrices]).T
        blocks = (
            INT4.pack(side_by_side(plane_codes(part, form, *plane) for part in parts).ravel())
            for plane in planes
            for parts in by_inputs(matrices)
        )
        codes = net.stored(f"{name}.codes", "int4", (len(planes) * matrices[0].shape[1], scales.shape[1]), blocks)
        weights = self._dequantized(codes, self._array(f"{name}.scales", scales), form)
        y = net.op("MatMul", net.op("Concat", *[x] * len(planes), axis=1) if planes[1:] else x, weights)
        if not form.offset_type:
            return y
        offsets = np.vstack([plane_offsets(matrix, form) for matrix in matrices]).T
        return self.with_offsets(y, x, name, offsets, matrices[0].group_size)

    def _by_rows(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> Value:
        scales = np.concatenate([matrix.float_scales[:, 0] for matrix in matrices])
        blocks = (side_by_side(map(row_codes, parts)) for parts in by_inputs(matrices))
        codes = self.net.stored(f"{name}.codes", "int8", (matrices[0].shape[1], len(scales)), blocks)
        sizes = self._array(f"{name}.scales", positive(scales).astype(self.dtype))
        return self.net.op("MatMul", x, self._dequantized(codes, sizes, form))

    def _in_small_floats(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> Value:
        """Dequantized in fp32, since their scales often lie below fp16's normal numbers."""
        net, shape = self.net, (matrices[0].shape[1], sum(matrix.shape[0] for matrix in matrices))
        blocks = (form.element.pack(side_by_side(map(float_codes, parts)).ravel()) for parts in by_inputs(matrices))
        codes = net.stored(f"{name}.codes", FLOAT_TYPES[form.element], shape, blocks)
        columns = slice(None if form.group_size else 1)
        floats = positive(np.abs(np.vstack([matrix.float_scales[:, columns] for matrix in matrices]).T))
        if form.scale_type is FP8:
            net.opsets[""] = max(net.opsets[""], FP4_OPSET)
            sizes = np.vstack([fp8_scale_codes(matrix) for matrix in matrices]).T
            stored = net.stored(f"{name}.scales", FLOAT_TYPES[FP8], sizes.shape, [sizes])
            scales = self._dequantized(stored, self._row_scales(f"{name}.scales.scales", floats[0]), Form(FP8))
        elif form.group_size:
            scales = self._array(f"{name}.scales", floats)
        else:
            scales = self._row_scales(f"{name}.scales", floats[0])
        return net.op("MatMul", x, net.cast(self._dequantized(codes, scales, form), self.dtype))

    def _dequantized(self, codes: Value, scales: Value, form: Form) -> Value:
        axis = {"axis": 0, "block_size": form.group_size} if form.group_size else {"axis": 1}
        return self.net.dequantized(codes, scales, **axis)

    def _row_scales(self, name: str, scales: Array) -> Value:
        return (
            self.net.constant(np.array(scales[0], WIDE)) if (scales == scales[0]).all() else self._array(name, scales)
        )

    def _array(self, name: str, array: Array) -> Value:
        return self.net.stored(name, array.dtype.name, array.shape, [array])
