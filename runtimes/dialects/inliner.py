"""Inlines an operation's portable ONNX body, for any operation that a dialect has no rule for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx.defs
import onnx_ir as ir

from edgekit.runtimes.dialects.network import Network
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Call
from edgekit.runtimes.ir.operations import bodies_for

_AXES_AS_INPUTS = 18


def inline(net: Network, call: Call, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Adds the body's nodes to the network, and returns its outputs. Activations go in and come out as fp32."""
    library = ir.from_onnx_text(bodies_for(call.operation.version, [call.function]))
    body = next(iter(library.functions.values()))
    values: dict[ir.Value | None, ir.Value] = dict(zip(body.inputs, inputs, strict=True))
    for node in body:
        attributes: dict[str, Any] = {
            name: call.attributes[each.ref_attr_name] if each.ref_attr_name else each.value
            for name, each in node.attributes.items()
        }
        operands = [values[x] for x in node.inputs]
        if (folded := _fold(node.op_type, operands, attributes)) is not None:
            values[node.outputs[0]] = net.constant(folded)
            continue
        schema = onnx.defs.get_schema(node.op_type, body.opset_imports[""])
        if node.op_type == "ReduceMin" and net.opsets[""] < _AXES_AS_INPUTS and (axes := operands[1].const_value):
            operands, attributes = operands[:1], attributes | {"axes": axes.numpy().tolist()}
        if not _is_valid(node.op_type, len(operands), attributes, net.opsets[""]):
            net.opsets[""] = body.opset_imports[""]
        outputs = net.ops(node.op_type, operands, len(node.outputs), **attributes)
        for output, formal in zip(outputs, schema.outputs, strict=False):
            if formal.type_str != schema.inputs[0].type_str:
                output.type = None  # the runtime infers it
        values.update(zip(node.outputs, outputs, strict=True))
    results = [values[output] for output in body.outputs]
    for result in results:
        result.type = ir.TensorType(ir.DataType.FLOAT)
    return results


def _fold(kind: str, operands: list[ir.Value], attributes: dict[str, Any]) -> Array | None:
    """Constant folding, of shapes that come from weights and states. ONNX Runtime would compute those on the CPU."""
    if kind == "Constant":
        ((name, value),) = attributes.items()
        return np.array(value, np.float32 if "float" in name else np.int64)
    if kind == "Shape" and (shape := operands[0].shape) is not None and shape.is_static():
        return np.array(shape.numpy()[attributes.get("start") : attributes.get("end")], np.int64)
    arrays = [x.const_value.numpy() for x in operands if x.const_value is not None]
    if len(arrays) < len(operands):
        return None
    if kind == "Add":
        return np.asarray(arrays[0] + arrays[1])
    return np.concatenate(arrays, attributes["axis"]) if kind == "Concat" else None


def _is_valid(kind: str, inputs: int, attributes: dict[str, Any], opset: int) -> bool:
    """Whether the operator takes these inputs and attributes in that opset too."""
    if not onnx.defs.has(kind, opset):
        return False
    schema = onnx.defs.get_schema(kind, opset)
    return inputs <= schema.max_input and attributes.keys() <= schema.attributes.keys()
