"""Gives ONNX Runtime's CPU provider widened matrices. It would keep every step of folding their portable bodies."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.forms import ort_cpu_form
from edgekit.runtimes.dialects.widening import group_offsets, group_scales, nbits_codes, row_blocks
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.operations.quantized_bodies import FUNCTIONS
from edgekit.runtimes.ir.weights import CODES, QuantizedMatrix, as_floats

_ACCURACY_LEVEL = 4  # INT8 activations, as in the portable bodies


class Widener:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._arrays: dict[str, Array] = {}

    def rewrite(self, model: Any) -> dict[str, Array]:
        """Replaces the products that have no plain format. Returns the initializers that the session must be given."""
        graph, nodes = model.graph, []
        for node in graph.node:
            is_widened = node.op_type in FUNCTIONS and FUNCTIONS[node.op_type][0] == "Linear"
            nodes += self._product(node.input[0], node.input[1], node.output[0]) if is_widened else [node]
        del graph.node[:]
        graph.node.extend(nodes)
        read = {name for node in nodes for name in node.input}
        kept = [tensor for tensor in graph.initializer if tensor.name in read]
        del graph.initializer[:]
        graph.initializer.extend([*kept, *(_declared(name, array) for name, array in self._arrays.items())])
        return self._arrays

    def _product(self, x: str, codes: str, y: str) -> list[Any]:
        matrix = self._bundle.weights[name := codes.removesuffix(CODES)]
        assert isinstance(matrix, QuantizedMatrix)
        form, (outputs, inputs), groups = ort_cpu_form(matrix), matrix.shape, matrix.codes.shape[:2]

        def floats(part: str, shape: tuple[int, ...], values: Callable[[QuantizedMatrix], Array]) -> str:
            return self._array(f"{name}.wide_{part}", np.float32, shape, map(values, row_blocks(matrix)))

        if not form.group_size:
            return [helper.make_node("Gemm", [x, floats("values", matrix.shape, as_floats)], [y], transB=1)]
        size, bits = form.group_size, form.element.bits
        if form.element is not matrix.element:
            codes = self._array(f"{name}.wide_codes", np.uint8, (*groups, size * bits // 8), nbits_codes(matrix))
        sizes: dict[str, Any] = {
            "K": inputs,
            "N": outputs,
            "bits": bits,
            "block_size": size,
            "accuracy_level": _ACCURACY_LEVEL,
        }
        operands, product = [x, codes, floats("scales", groups, group_scales)], f"{y}.main" if form.offset_type else y
        nodes = [helper.make_node("MatMulNBits", operands, [product], domain="com.microsoft", **sizes)]
        if form.offset_type:
            nodes += [*_group_sums(x, size, f"{y}.sums")]
            offsets = floats("offsets", groups, group_offsets)
            nodes.append(helper.make_node("Gemm", [f"{y}.sums", offsets, product], [y], transB=1))
        return nodes

    def _array(self, name: str, dtype: type, shape: tuple[int, ...], blocks: Iterable[Array]) -> str:
        if name not in self._arrays:
            array: Array = np.empty(shape, dtype)
            start = 0
            for block in blocks:
                array[start : (start := start + len(block))] = block
            self._arrays[name] = array
            self._bundle.weight_file.release_pages()
        return name


def _group_sums(x: str, size: int, sums: str) -> Iterator[Any]:
    yield helper.make_node("Constant", [], [f"{sums}.shape"], value_ints=[0, -1, size])
    yield helper.make_node("Constant", [], [f"{sums}.axes"], value_ints=[2])
    yield helper.make_node("Reshape", [x, f"{sums}.shape"], [f"{sums}.groups"])
    yield helper.make_node("ReduceSum", [f"{sums}.groups", f"{sums}.axes"], [sums], keepdims=0)


def _declared(name: str, array: Array) -> Any:
    """An external initializer, whose data the session's options hold."""
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=name)
    return tensor
