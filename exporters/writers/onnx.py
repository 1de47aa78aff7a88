"""Writes a graph as an ONNX file whose tensors lie in the bundle's weight file."""

import math
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir

from edgekit.exporters.writers.weights import StoredArray, StoredMatrix
from edgekit.runtimes.bundle.description import Description
from edgekit.runtimes.bundle.manifest import WEIGHTS
from edgekit.runtimes.bundle.onnx_reader import ASYMMETRIC, BLOCKS, QUANTIZED
from edgekit.runtimes.ir import graph as names
from edgekit.runtimes.ir.cache_kinds import LOG, LOG_ROWS, NEW
from edgekit.runtimes.ir.graph import Call, Graph
from edgekit.runtimes.ir.lineage import ANCESTORS, LINEAGE, MOST_TAPS
from edgekit.runtimes.ir.operations import DOMAIN, bodies_for, quantized_bodies
from edgekit.runtimes.ir.operations.vision import PICTURES, VISIBLE_IN_PICTURES

_IR_VERSION = 10  # the newest that ONNX Runtime reads on Python 3.10


def write_graph(
    graph: Graph, description: Description, stored: dict[str, StoredArray | StoredMatrix], path: Path
) -> None:
    inputs = [
        _typed(names.TOKENS, "int64", "rows"),
        _typed(names.POSITIONS, "int64", "rows"),
        _typed(names.KEY_POSITIONS, "int64", "slots"),
        _typed(names.VISIBLE, "bool", "rows", "slots"),
        _typed(names.SELECTED, "int64", "selected"),
        *(_typed(cache.name, cache.element.dtype, "cached", cache.heads, cache.head_size) for cache in graph.caches),
    ]
    if path.name.startswith(names.VISION):
        inputs = [_typed(names.STATES, "float32", "rows", graph.input_width)]
    elif graph.input_width:
        inputs.append(_typed(names.STATES, "float32", "rows", "width"))
    if graph.picture_width:
        inputs.append(_typed(PICTURES, "float32", "rows", graph.picture_width))
    if graph.has_picture_attention:
        inputs.append(_typed(VISIBLE_IN_PICTURES, "bool", "rows", "slots"))
    results = [_typed(names.LOGITS, "float32", "selected", graph.vocabulary)] if graph.vocabulary else []
    results += [_typed(name, "float32", "rows", width) for name, width in graph.outputs]
    news = {c.name: [_typed(c.name + NEW, c.element.dtype, "rows", c.heads, c.head_size)] for c in graph.written_caches}
    if graph.recurrent:
        inputs.append(_typed(ANCESTORS, "int64", "described", MOST_TAPS))
        inputs.append(_typed(LINEAGE, "float32", "described", "numbered"))
    for cache in graph.recurrent:
        state, log, record = cache.name, cache.name + LOG, cache.record_shape
        inputs += [_typed(state, "float32", *cache.shape), _typed(log, "float32", LOG_ROWS, *record)]
        news[state] = [_typed(state + NEW, "float32", *cache.shape), _typed(log + NEW, "float32", "rows", *record)]
    values = {str(value.name): value for value in (*inputs, *results)}
    nodes = []
    for call in graph.calls:
        outputs = [values.setdefault(call.output, _result(call, stored))]
        outputs += [value for name in call.inputs for value in news.get(name, ())]
        nodes.append(_node(call, outputs, values, stored))

    called = {node.op_type for node in nodes}
    version = max(graph.version, quantized_bodies.VERSION if called & quantized_bodies.FUNCTIONS.keys() else 0)
    library = ir.from_onnx_text(bodies_for(version, called))
    body = ir.Graph(
        inputs,
        [*results, *(value for each in news.values() for value in each)],
        nodes=nodes,
        initializers=[value for value in values.values() if value.const_value is not None],
        opset_imports=library.opset_imports,
        name=path.stem,
    )
    model = ir.Model(body, ir_version=_IR_VERSION, producer_name="edgekit", functions=[*library.functions.values()])
    model.doc_string = description.text
    model.metadata_props.update(description.metadata)
    if graph.blocks:
        model.metadata_props[BLOCKS] = msgspec.json.encode(graph.blocks).decode()
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _result(call: Call, stored: dict[str, StoredArray | StoredMatrix]) -> ir.Value:
    """A quantized product's type is declared. ONNX cannot infer it, since MatMulNBits is ONNX Runtime's own."""
    if call.function == "Linear" and isinstance(matrix := stored[call.inputs[1]], StoredMatrix):
        return _typed(call.output, "float32", None, matrix.shape[0])
    return ir.Value(name=call.output)


def _node(
    call: Call, outputs: list[ir.Value], values: dict[str, ir.Value], stored: dict[str, StoredArray | StoredMatrix]
) -> ir.Node:
    function, attributes, inputs = call.function, dict(call.attributes), []
    for name in call.inputs:
        weight = stored.get(name)
        if isinstance(weight, StoredMatrix):
            own_function = quantized_bodies.function_name(function, format := weight.format)
            if own_function not in quantized_bodies.FUNCTIONS:
                function = (ASYMMETRIC if format.has_zero_points else QUANTIZED) + function
                attributes |= {"bits": format.bits, "group_size": format.group_size}
            else:
                function = own_function
            attributes |= {"inputs": weight.shape[1], "outputs": weight.shape[0]}
            inputs += [_initializer(name + ending, part, values) for ending, part in weight.parts.items()]
        else:
            inputs.append(_initializer(name, weight, values) if weight else values[name])
            inputs += [values[name + LOG]] if name + LOG in values else []
    return ir.node(function, inputs, attributes, domain=DOMAIN, outputs=outputs, name=call.output)


def _initializer(name: str, array: StoredArray, values: dict[str, ir.Value]) -> ir.Value:
    if name not in values:
        dtype = np.dtype(array.dtype)
        size, shape = math.prod(array.shape) * dtype.itemsize, ir.Shape(array.shape)
        values[name] = _typed(name, array.dtype, *array.shape)
        tensor = ir.ExternalTensor(WEIGHTS, array.offset, size, ir.DataType.from_numpy(dtype), shape=shape, name=name)
        values[name].const_value = tensor
    return values[name]


def _typed(name: str, dtype: str, *shape: int | str | None) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype))), shape=ir.Shape(shape))
