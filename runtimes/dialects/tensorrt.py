"""TensorRT's dialect. Its weights are signed, with positive scales: INT4 in groups, and INT8 by whole rows."""

import logging
from collections.abc import Iterator

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.dialect import WIDE, Dialect
from edgekit.runtimes.dialects.interface import CacheForm, is_rounded_again
from edgekit.runtimes.ir.elements import INT4, INT8, Array
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats

_ROWS_AT_ONCE = 1024
_GROUPS_AT_ONCE = 4

log = logging.getLogger("edgekit")


class TensorRtDialect(Dialect):
    @property
    def opsets(self) -> dict[str, int]:
        return {"": 24 if self.interface.form is CacheForm.SCATTERED else 21}

    def quantized_matmul(self, x: Value, name: str, matrices: list[QuantizedMatrix]) -> tuple[Value, int]:
        return (self._int4 if matrices[0].element is INT4 else self._int8)(x, name, matrices), 0

    def _int4(self, x: Value, name: str, matrices: list[QuantizedMatrix]) -> Value:
        """With a negative scale, q * s = (-q - 1) * |s| + |s|. The first term fits INT4, and the second is added.

        So is a zero point's shift times its scale, in fp32 because fp16 would round it.
        """
        net, group = self.net, matrices[0].group_size
        scales = np.vstack([matrix.float_scales for matrix in matrices]).T
        shape = len(scales) * group, scales.shape[1]
        codes = net.stored(f"{name}.codes", "int4", shape, _signed_nibbles(matrices))
        sizes = net.stored(f"{name}.scales", self.dtype, scales.shape, [_positive(scales).astype(self.dtype)])
        y = net.op("MatMul", x, net.op("DequantizeLinear", codes, sizes, dtype=self.dtype, axis=0, block_size=group))
        shifts = np.vstack([matrix.shifts() for matrix in matrices]).T
        offsets, dtype = np.maximum(-scales, 0) + shifts.astype(WIDE) * scales, WIDE if shifts.any() else self.dtype
        if not offsets.any():
            return y
        stored = net.stored(f"{name}.offsets", dtype, scales.shape, [offsets.astype(dtype)])
        by_group = net.reshape(net.cast(x, dtype), -1, len(scales), group)
        sums = net.op("ReduceSum", by_group, net.integers(2), keepdims=0)
        return net.op("Add", y, net.cast(net.op("MatMul", sums, stored), self.dtype))

    def _int8(self, x: Value, name: str, matrices: list[QuantizedMatrix]) -> Value:
        net, scales = self.net, np.concatenate([_row_scales(matrix) for matrix in matrices])
        shape = matrices[0].shape[1], len(scales)
        codes = net.stored(f"{name}.codes", "int8", shape, _signed_bytes(matrices, scales))
        sizes = net.stored(f"{name}.scales", self.dtype, scales.shape, [scales.astype(self.dtype)])
        return net.op("MatMul", x, net.op("DequantizeLinear", codes, sizes, dtype=self.dtype, axis=1))


def report_conversions(bundle: Bundle) -> None:
    """Warns of the cost in accuracy or speed, if the weights were not quantized for TensorRT."""
    used = {name for graph in bundle.graphs.values() for name in graph.matrices}
    matrices = [weight for name in used if isinstance(weight := bundle.weights[name], QuantizedMatrix)]
    costs = []
    if rounded := [matrix for matrix in matrices if is_rounded_again(matrix)]:
        costs.append(
            f"INT8 matrices are rounded again to one scale a row, which moves their weights by up to "
            f"{max(_rounding_error(matrix[:_ROWS_AT_ONCE]) for matrix in rounded):.1%} and can change the text."
        )
    if any(
        matrix.element is INT4 and (matrix.zeros is not None or (matrix.float_scales < 0).any()) for matrix in matrices
    ):
        costs.append("INT4 matrices stay exact, but each needs a second, small product.")
    if costs:
        log.warning(
            "These weights were not quantized for TensorRT. %s To avoid that, export the float checkpoint with "
            "`--format tensorrt`.",
            " ".join(costs),
        )


def _positive(scales: Array) -> Array:
    return np.where(scales == 0, np.ones_like(scales), np.abs(scales))


def _signed_nibbles(matrices: list[QuantizedMatrix]) -> Iterator[Array]:
    """Signed INT4 codes as [inputs, outputs], two to a byte. A group's size is even, so it is whole bytes."""
    for group in range(matrices[0].float_scales.shape[1]):
        pairs = np.vstack([matrix.codes[:, group] for matrix in matrices])
        scales = np.vstack([matrix.float_scales[:, group, None] for matrix in matrices])
        # Flipping a nibble's top bit takes 8 from it, and flipping all four turns q into -q - 1.
        pairs = np.where(scales == 0, np.uint8(0), pairs ^ np.where(scales < 0, np.uint8(0x77), np.uint8(0x88)))
        nibbles = np.stack([pairs.T & 15, pairs.T >> 4], axis=1).ravel()
        yield nibbles[0::2] | nibbles[1::2] << 4


def _row_scales(matrix: QuantizedMatrix) -> Array:
    if not is_rounded_again(matrix):
        return _positive(matrix.float_scales[:, 0])
    blocks = (matrix[start : start + _ROWS_AT_ONCE] for start in range(0, matrix.shape[0], _ROWS_AT_ONCE))
    return _positive((np.concatenate([np.abs(as_floats(block)).max(axis=1) for block in blocks]) / 127).astype("<f2"))


def _rounded(values: Array, scales: Array) -> Array:
    codes: Array = np.rint(values / scales[:, None].astype(np.float32)).clip(-128, 127).astype(np.int8)
    return codes


def _signed_bytes(matrices: list[QuantizedMatrix], scales: Array) -> Iterator[Array]:
    for start in range(0, matrices[0].float_scales.shape[1], _GROUPS_AT_ONCE):
        groups = slice(start, start + _GROUPS_AT_ONCE)
        parts = [QuantizedMatrix(matrix.codes[:, groups], matrix.float_scales[:, groups], INT8) for matrix in matrices]
        yield _rounded(np.vstack([as_floats(part) for part in parts]), scales).T


def _rounding_error(matrix: QuantizedMatrix) -> float:
    values, scales = as_floats(matrix), _row_scales(matrix)
    error = _rounded(values, scales) * scales[:, None].astype(np.float32) - values
    return float(np.linalg.norm(error) / (np.linalg.norm(values) or 1))
