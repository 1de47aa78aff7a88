"""What ONNX Runtime may run of a bundle: its calls, with our own bodies, or a wrapped model that has no loops."""

from typing import Any

from edgekit.runtimes.bundle.onnx_reader import messages_in
from edgekit.runtimes.ir.operations import bodies_for

_OPERATOR_DOMAINS = ("", "ai.onnx", "com.microsoft")
_HOLDS_A_BINARY = "EPContext"


def use_own_bodies(model: Any, version: int) -> None:
    """Replaces the function bodies in a bundle's file, which could do anything, with the registry's."""
    import onnx.parser  # it takes a second, which the native backends are spared

    called = {node.op_type for node in model.graph.node}
    own = onnx.parser.parse_model(bodies_for(version, called))
    del model.functions[:], model.opset_import[:]
    model.opset_import.extend(own.opset_import)
    model.functions.extend(own.functions)


def find_code(model: Any) -> str | None:
    """An operator that does more than compute a tensor from others: it loops, holds a binary, or is a plug-in."""
    functions = {(function.domain, function.name) for function in model.functions}
    for node in messages_in(model, "NodeProto"):
        is_known = node.domain in _OPERATOR_DOMAINS or (node.domain, node.op_type) in functions
        has_graphs = any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute)
        if not is_known or node.op_type == _HOLDS_A_BINARY or (has_graphs and node.op_type != "If"):
            return str(node.op_type)
    return None
