"""Interprets a graph in NumPy, a block of weights at a time: slowly, but with no memory for the model."""

from collections.abc import Callable, Iterator

import numpy as np

from edgekit.exporters.model import LazyWeight
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Call, Graph
from edgekit.runtimes.ir.interpreter import interpret
from edgekit.runtimes.ir.operations.experts import through_experts
from edgekit.runtimes.ir.operations.matrices import linear

_ROWS_AT_ONCE = 512


def evaluate(
    graph: Graph, weights: dict[str, LazyWeight], inputs: dict[str, Array]
) -> Iterator[tuple[Call, Array, Array]]:
    """Runs a graph from an empty KV cache. Yields each call with its first input and its output."""
    loaded = {name: weight.whole() if len(weight.shape) == 1 else weight for name, weight in weights.items()}
    return interpret(graph, loaded, inputs, _KERNELS)


def _embed(tokens: Array, table: LazyWeight) -> Array:
    return table.take(tokens.tolist())


def _linear(x: Array, matrix: LazyWeight) -> Array:
    return np.hstack([linear.reference(x, block) for block in matrix.blocks(_ROWS_AT_ONCE)])


def _expert_linear(x: Array, matrix: LazyWeight, routes: Array, experts: int, count: int) -> Array:
    y: Array = through_experts(x, matrix.shape[1], routes, lambda at, rows: _linear(rows, matrix.part(at, experts)))
    return y


_KERNELS: dict[str, Callable[..., Array]] = {
    "Embed": _embed,
    "MappedEmbed": _embed,
    "Linear": _linear,
    "ExpertLinear": _expert_linear,
}
