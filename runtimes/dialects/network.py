"""Writes ONNX nodes one by one, and large tensors to a file beside them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import ml_dtypes  # noqa: F401  (teaches NumPy the small types)
import numpy as np
import onnx_ir as ir

from edgekit.runtimes.bundle.description import Description
from edgekit.runtimes.dialects.interface import Port
from edgekit.runtimes.ir.elements import Array

DATA = "weights.data"
TO_THE_END = 2**31 - 1

_IR_VERSION, _FP4_IR_VERSION = 10, 11
_ALIGNMENT = 4096


class DataFile:
    """An ONNX external data file, which graphs can share. Each named tensor is written once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}

    def place(self, name: str, blocks: Iterable[Array]) -> tuple[int, int]:
        if name not in self._places:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            offset = self._file.tell()
            for block in blocks:
                self._file.write(np.ascontiguousarray(block).data)
            self._places[name] = offset, self._file.tell() - offset
        return self._places[name]


class Network:
    def __init__(self, inputs: dict[str, Port], data: DataFile | None, opsets: dict[str, int]) -> None:
        self.opsets = dict(opsets)  # a copy, since an inlined body may raise the standard one
        self.inputs = {name: _declared(name, port) for name, port in inputs.items()}
        self._data = data
        self._nodes: list[ir.Node] = []
        self._outputs: list[ir.Value] = []
        self._constants: dict[object, ir.Value] = {}
        self._casts: dict[tuple[ir.Value, str], ir.Value] = {}

    def op(self, kind: str, *inputs: ir.Value | None, dtype: str | None = None, **attributes: Any) -> ir.Value:
        """Adds a node with one output, whose type is the first input's unless `dtype` is given."""
        return self.ops(kind, inputs, 1, dtype, **attributes)[0]

    def ops(
        self, kind: str, inputs: Sequence[ir.Value | None], count: int, dtype: str | None = None, **attributes: Any
    ) -> list[ir.Value]:
        """Adds a node with `count` outputs. `kind` may start with a domain and a dot."""
        assert inputs[0] is not None
        domain, _, kind = kind.rpartition(".")
        name, result = f"{kind}_{len(self._nodes)}", _type(dtype) if dtype else inputs[0].type
        outputs = [ir.Value(name=f"{name}_{index}", type=result) for index in range(count)]
        self._nodes.append(ir.node(kind, inputs, attributes, domain=domain, outputs=outputs, name=name))
        return outputs

    def cast(self, x: ir.Value, dtype: str) -> ir.Value:
        if x.type == _type(dtype):
            return x
        if (x, dtype) not in self._casts:
            self._casts[x, dtype] = self.op("Cast", x, dtype=dtype, to=int(_type(dtype).dtype))
        return self._casts[x, dtype]

    def softcap(self, x: ir.Value, cap: float) -> ir.Value:
        limit = self.constant(np.array(cap, "float32"))
        return self.op("Mul", self.op("Tanh", self.op("Div", self.cast(x, "float32"), limit)), limit)

    def dequantized(self, codes: ir.Value, scales: ir.Value, **attributes: int) -> ir.Value:
        (floats,) = self.ops("DequantizeLinear", (codes, scales), 1, None, **attributes)
        floats.type = scales.type
        return floats

    def reshape(self, x: ir.Value, *dims: int) -> ir.Value:
        return self.op("Reshape", x, self.integers(*dims))

    def slice(self, x: ir.Value, axis: int, start: int | ir.Value, stop: int | ir.Value) -> ir.Value:
        bounds = [self.integers(bound) if isinstance(bound, int) else bound for bound in (start, stop)]
        return self.op("Slice", x, *bounds, self.integers(axis))

    def integers(self, *values: int) -> ir.Value:
        return self.constant(np.array(values, np.int64))

    def constant(self, array: Array) -> ir.Value:
        key = array.dtype.name, array.shape, array.tobytes()
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._constants[key] = _declared(name, Port(array.dtype.name, array.shape))
            self._constants[key].const_value = ir.Tensor(array, name=name)
        return self._constants[key]

    def stored(self, name: str, dtype: str, shape: tuple[int, ...], blocks: Iterable[Array]) -> ir.Value:
        """An initializer, in the data file if there is one. Its bytes are those of `blocks`, one after another."""
        if not self._data:
            return self.constant(np.concatenate(list(blocks)).reshape(shape))
        if name not in self._constants:
            offset, size = self._data.place(name, blocks)
            value = self._constants[name] = _declared(name, Port(dtype, shape))
            assert value.dtype and size * 8 == math.prod(shape) * value.dtype.bitwidth
            value.const_value = ir.ExternalTensor(DATA, offset, size, value.dtype, shape=ir.Shape(shape), name=name)
        return self._constants[name]

    def add_output(self, name: str, x: ir.Value, port: Port) -> None:
        if x.producer() is None or x in self._outputs:
            x = self.op("Identity", x)
        x.name, x.type, x.shape = name, _type(port.dtype), ir.Shape(port.dims)
        self._outputs.append(x)

    def serialize(self, name: str, description: Description | None = None) -> bytes:
        inputs, constants = list(self.inputs.values()), list(self._constants.values())
        graph = ir.Graph(inputs, self._outputs, nodes=self._nodes, initializers=constants, name=name)
        graph.opset_imports.update(self.opsets)
        has_fp4 = any(value.dtype is ir.DataType.FLOAT4E2M1 for value in constants)
        model = ir.Model(graph, ir_version=_FP4_IR_VERSION if has_fp4 else _IR_VERSION, producer_name="edgekit")
        if description:
            model.doc_string = description.text
            model.metadata_props.update(description.metadata)
        return bytes(ir.to_proto(model).SerializeToString())


def _type(dtype: str) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))


def _declared(name: str, port: Port) -> ir.Value:
    return ir.Value(name=name, type=_type(port.dtype), shape=ir.Shape(port.dims))
