"""Builds a network on a GGUF file's quantized matrices. Whatever would round one again happens at run time."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.sources.checkpoint import Checkpoint, Tensors
from edgekit.exporters.sources.gguf.views import View
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, Call


class StoredModel(NamedTuple):
    model: Model
    widened: dict[str, View]
    """The matrices whose types a bundle cannot hold. The model has them in fp32."""


@dataclass(frozen=True)
class _AsStored(Storage):
    input_orders: dict[str, Array] = field(default_factory=dict)
    """Columns that share a scale cannot be moved apart, so the input is."""
    output_factors: dict[str, Array] = field(default_factory=dict)
    """Scales in fp16, many of them subnormal, would lose bits to a factor."""
    widened: dict[str, View] = field(default_factory=dict)

    def take(self, checkpoint: Tensors, name: str, *shape: int) -> LazyWeight:
        assert isinstance(checkpoint, Checkpoint)
        floats, (stored, rows, _) = super().take(checkpoint, name, *shape), self.locate(name)
        view = checkpoint.view(stored).part(np.arange(shape[0]) if rows is None else rows)
        if not view.is_quantized:
            return floats
        order, factors, _ = self.row_changes(name, shape[0], 2)
        if not (matrix := view.part(order).as_stored()):
            self.widened[name] = view
            return floats
        if view.columns is not None:
            self.input_orders[name] = np.argsort(view.columns)
        if (factors != 1).any():
            self.output_factors[name] = factors.ravel()
        return matrix


def build_as_stored(decoder: Decoder, checkpoint: Checkpoint, prefix: str = "") -> StoredModel:
    storage = _AsStored(**vars(decoder.storage))
    model = replace(decoder, storage=storage).build(checkpoint, prefix)
    graph, weights, calls = model.graphs[TARGET], dict(model.weights), list[Call]()

    def with_vector(function: str, x: str, vector: Array) -> Call:
        values = vector.astype(np.float32)
        name = f"{function.lower()}.{hashlib.sha256(values.tobytes()).hexdigest()[:12]}"
        weights[name] = LazyWeight.of(values)
        return Call(function, (x, name), f"{x}_{function.lower()}")

    waiting: dict[str, Call] = {}  # for their first readers, so that matmuls stay side by side and can be fused
    for call in graph.calls:
        calls += [waiting.pop(name) for name in call.inputs if name in waiting]
        inputs = list(call.inputs)
        matrix = call.inputs[1].removeprefix(prefix) if call.function == "Linear" else ""
        if matrix in storage.input_orders:
            calls.append(with_vector("Spread", inputs[0], storage.input_orders[matrix]))
            inputs[0] = calls[-1].output
        output = call.output
        if matrix in storage.output_factors:  # the product takes over its name, for any later readers
            output = f"{call.output}_unscaled"
            waiting[call.output] = replace(
                with_vector("Multiply", output, storage.output_factors[matrix]), output=call.output
            )
        calls.append(replace(call, inputs=tuple(inputs), output=output))
    graphs = {TARGET: replace(graph, calls=tuple(calls))}
    widened = {prefix + name: view for name, view in storage.widened.items()}
    return StoredModel(replace(model, graphs=graphs, weights=weights), widened)
