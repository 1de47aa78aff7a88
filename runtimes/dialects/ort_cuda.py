"""The dialect for ONNX Runtime's CUDA provider. It does no arithmetic on shapes, so no node belongs on the CPU."""

from collections.abc import Callable
from itertools import chain

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects.dialect import Dialect
from edgekit.runtimes.dialects.forms import Form, ort_cuda_form
from edgekit.runtimes.dialects.interface import Port
from edgekit.runtimes.dialects.network import Network
from edgekit.runtimes.dialects.widening import group_offsets, group_scales, nbits_codes
from edgekit.runtimes.ir.elements import INT4, Array
from edgekit.runtimes.ir.graph import POSITIONS
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight

OPSETS = {"": 17, "com.microsoft": 1}
"""An old standard opset, since ONNX Runtime's CUDA kernels come late for a new one."""

_OUTPUT_MULTIPLE = 64  # what the tensor-core kernels take


class OrtCudaDialect(Dialect):
    opsets = OPSETS

    def form_of(self, weight: Weight) -> Form:
        return ort_cuda_form(weight, self.floats)

    def quantized_matmul(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> tuple[Value, int]:
        net, (_, inputs), bits, size = self.net, matrices[0].shape, form.element.bits, form.group_size
        outputs = sum(matrix.shape[0] for matrix in matrices)
        padding = -outputs % _OUTPUT_MULTIPLE
        groups, group_bytes = (outputs + padding, inputs // size), size * bits // 8

        def by_group(values: Callable[[QuantizedMatrix], Array], size: int, dtype: str) -> Array:
            parts = [values(matrix).astype(dtype).repeat(matrix.group_size // size, axis=1) for matrix in matrices]
            return np.pad(np.vstack(parts), ((0, padding), (0, 0)))

        codes = chain(*map(nbits_codes, matrices), [np.zeros((padding, groups[1], group_bytes), np.uint8)])
        stored = [
            net.stored(f"{name}.codes", "uint8", (*groups, group_bytes), codes),
            net.stored(f"{name}.scales", self.dtype, groups, [by_group(group_scales, size, self.dtype)]),
        ]
        if form.has_zero_points:
            zeros = INT4.pack((INT4.middle - by_group(QuantizedMatrix.shifts, size, "int8")).astype(np.uint8))
            stored.append(net.stored(f"{name}.zeros", "uint8", zeros.shape, [zeros]))
        y = net.op("com.microsoft.MatMulNBits", x, *stored, K=inputs, N=groups[0], bits=bits, block_size=size)
        if form.offset_type:
            own_size = matrices[0].group_size
            y = self.with_offsets(y, x, name, by_group(group_offsets, own_size, form.offset_type.dtype).T, own_size)
        return y, padding

    def norm(self, x: Value, weight: Value, epsilon: float) -> Value:
        return self.net.op("SimplifiedLayerNormalization", x, weight, axis=-1, epsilon=epsilon)

    def silu(self, x: Value) -> Value:
        return self.net.op("com.microsoft.QuickGelu", x, alpha=1.0)

    def rotary(self, x: Value, width: int, table: str, frequencies: Array) -> Value:
        net, angles = self.net, np.arange(self.interface.capacity, dtype=np.float32)[:, None] * frequencies
        tables = [
            net.stored(f"{table}.{turn.__name__}", self.dtype, angles.shape, [turn(angles).astype(self.dtype)])
            for turn in (np.cos, np.sin)
        ]
        rows, positions = net.reshape(net.cast(x, self.dtype), 1, -1, width), net.reshape(net.inputs[POSITIONS], 1, -1)
        return net.reshape(net.op("com.microsoft.RotaryEmbedding", rows, positions, *tables), -1, width)


def attention_model(rows: int, size: int, is_masked: bool) -> bytes:
    """A one-head attention model with the inputs `x` and `mask`, to test whether a build can verify trees."""
    ports = {"x": Port("float16", (1, rows, size)), "mask": Port("float16", (1, 1, rows, rows))}
    ports |= {"last": Port("int32", (1,)), "span": Port("int32", ())}
    ports |= dict.fromkeys(("keys", "values"), Port("float16", (1, 1, rows, size)))
    net = Network(ports, None, OPSETS)
    inputs = [net.inputs.get(name) for name in ("x", "x", "x", "keys", "values", "last", "span", "", "", "", "mask")]
    inputs = inputs if is_masked else inputs[:7]
    results = net.ops("com.microsoft.GroupQueryAttention", inputs, 3, num_heads=1, kv_num_heads=1)
    for name, result in zip(("x", "keys", "values"), results, strict=True):
        net.add_output(f"{name}.new", result, ports[name])
    return net.serialize("attention")
