"""Runs as calls of their own the steps that would round a quantized matrix again if they were folded into it."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from edgekit.exporters.architectures.graph_builder import DERIVED
from edgekit.exporters.model import LazyWeight, Model
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, Call


class VectorStep(NamedTuple):
    function: Literal["Spread", "Multiply"]
    vector: Array


def with_vector_steps(model: Model, before: Mapping[str, VectorStep], after: Mapping[str, VectorStep]) -> Model:
    """Adds steps on the inputs and on the outputs of the matrices of these names."""
    graph, weights = model.graphs[TARGET], dict(model.weights)

    def call_of(step: VectorStep, x: str) -> Call:
        """Vectors and outputs are named by their values, so that siblings share theirs."""
        values = step.vector.astype(np.float32)
        name = f"{step.function.lower()}.{hashlib.sha256(values.tobytes()).hexdigest()[:12]}"
        weights[name + DERIVED] = LazyWeight.of(values)
        return Call(step.function, (x, name + DERIVED), f"{x}_{name}")

    calls: dict[str, Call] = {}
    waiting: dict[str, Call] = {}  # for their first readers, so that matmuls stay side by side and can be fused
    for call in graph.calls:
        calls |= {name: waiting.pop(name) for name in call.inputs if name in waiting}
        matrix = call.inputs[1] if call.function == "Linear" else ""
        if matrix in before:
            first = call_of(before[matrix], call.inputs[0])
            calls[first.output], call = first, replace(call, inputs=(first.output, matrix))
        if matrix in after:  # the step takes over the product's name
            waiting[call.output] = replace(call_of(after[matrix], f"{call.output}_stored"), output=call.output)
            call = replace(call, output=f"{call.output}_stored")
        calls[call.output] = call
    return replace(model, graphs={TARGET: replace(graph, calls=tuple((calls | waiting).values()))}, weights=weights)
