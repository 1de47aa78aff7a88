"""Counts a graph's bytes and multiply-adds for the cost model, from the shapes of its weights alone."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.profiles.cost import Attention, Matrices, Workload
from edgekit.runtimes.ir.elements import FP8, FP16, INT4, INT8
from edgekit.runtimes.ir.formats import WIDTHS, WeightFormat
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.ir.shapes import infer_shapes, matmul_bytes

_STATE_PASSES = {"Convolution": 1, "Mamba2": 3, "DeltaNet": 4}
"""A row's multiply-adds for each value of a state. A scan reads it once or twice, advances it, and replays that."""


class ShapesOnly(Checkpoint):
    """Stands in for a checkpoint: whatever the config implies is there, and is all ones."""

    def __init__(self) -> None:
        self._tensors, self._unused = {}, set()

    def take(self, name: str, *shape: int) -> LazyWeight:
        return LazyWeight.of(np.broadcast_to(np.float32(1), shape))


@dataclass(frozen=True)
class _AverageFormat(WeightFormat):
    size: float = 0.0

    @property
    def bytes_per_weight(self) -> float:
        return self.size


def with_size(weight: LazyWeight, bytes_per_weight: float) -> LazyWeight:
    """The weight at an average size, as for mixed precision. It is timed as the widest type that would fit."""
    element = next((each for each in reversed(WIDTHS) if each.bits <= 8 * bytes_per_weight), WIDTHS[0])
    return replace(weight, format=_AverageFormat(element, size=bytes_per_weight))


def _timed_as(format: WeightFormat) -> str:
    """The type whose measured arithmetic is nearest to the format's."""
    element = format.plane.element
    if not element.is_coded or element is FP8:
        return FP16.value
    return (INT4 if element.is_integer and element.bits <= INT4.bits else INT8).value


def workload_of(graph: Graph, weights: Mapping[str, LazyWeight]) -> Workload:
    shapes, read = infer_shapes(graph, weights), matmul_bytes(graph, weights)
    values, sizes = Counter[tuple[str, bool, float]](), Counter[tuple[str, bool, float]]()
    queries, cached = Counter[int](), Counter[int]()
    caches = {cache.name: cache for cache in graph.caches}
    caches |= {name: value.cache for name, value in shapes.items() if value.cache}
    states, state_products = {cache.name: math.prod(cache.shape) for cache in graph.recurrent}, 0
    for call in graph.calls:
        cost, output = call.operation.cost, shapes[call.output]
        if cost.multiplies_matrix:
            matrix = weights[call.inputs[1]]
            size, experts = read[call.inputs[1]], graph.expert_matrices.get(call.inputs[1])
            kind = _timed_as(matrix.format), output.selected, experts.active_share if experts else 1.0
            values[kind] += round(size / matrix.format.plane.bytes_per_weight)
            sizes[kind] += size
        if cost.reads_cache:
            queries[window := int(call.attributes["window"])] += output.width
            cached[window] += sum(caches[name].bytes_at(1) for name in call.inputs if name in caches)
        state_products += sum(_STATE_PASSES[call.function] * states[name] for name in call.inputs if name in states)
    rows = [value.width for value in shapes.values() if not value.selected]
    return Workload(
        matrices=tuple(Matrices(*kind[:2], count, sizes[kind], kind[2]) for kind, count in values.items()),
        attention=tuple(Attention(window, width, cached[window]) for window, width in queries.items()),
        row_values=sum(rows),
        selected_values=sum(value.width for value in shapes.values() if value.selected),
        launches=sum(call.operation.cost.launches for call in graph.calls),
        widest=max(rows, default=0),
        state_bytes=graph.state_bytes,
        state_products=state_products,
    )
