"""The importance matrix: each matrix's mean squared input activations, from the float model on a short passage.

A few inputs often carry most of a layer's signal, and INT4 scales that favour them lose far less.
"""

import math
from collections.abc import Callable
from importlib import resources

import numpy as np

from edgekit.exporters.model import Model
from edgekit.exporters.numpy_graph import evaluate
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, graph_inputs
from edgekit.runtimes.ir.operations.experts import ROUTERS, rows_by_expert

MAX_TOKENS = 512
_PRIOR_TOKENS = 32
_FLOOR = 0.1  # of the median, for inputs that the passage happens to leave quiet


def sample_text() -> str:
    return (resources.files(__package__) / "sample.txt").read_text(encoding="utf-8")


def measure_importance(model: Model, tokens: list[int], advance: Callable[[float], None]) -> dict[str, Array]:
    """Each matrix's input importance. Calls `advance` with the number of weights in each matrix that is done."""
    tokens = tokens[: min(MAX_TOKENS, model.max_context)]
    rows = list(range(len(tokens)))
    inputs = graph_inputs(0, tokens, [row - 1 for row in rows], rows)
    importance, routes = {}, np.empty(0)
    for call, x, output in evaluate(model.graphs[TARGET], model.weights, inputs):
        if call.function in ROUTERS:
            routes = output
        elif call.operation.cost.multiplies_matrix:
            shape, experts = model.weights[call.inputs[1]].shape, int(call.attributes.get("experts", 0))
            own = expert_importance(x, shape[1], routes, experts) if experts else input_importance(x)
            importance[call.inputs[1]] = own
            advance(math.prod(shape))
    return importance


def expert_importance(x: Array, inputs: int, routes: Array, experts: int) -> Array:
    """A row for each expert. One that few tokens reach stays near the layer's, or even where its inputs are its own."""
    prior = input_importance(x) if x.shape[1] == inputs else np.ones(inputs, np.float32)
    result = np.tile(prior, (experts, 1))
    for expert, _, rows in rows_by_expert(x, inputs, routes):
        result[expert] = prior + (input_importance(rows) - prior) * len(rows) / (len(rows) + _PRIOR_TOKENS)
    return result


def input_importance(x: Array) -> Array:
    """Each channel's mean square, with tokens normalised, or the few with huge activations would decide everything."""
    squares = np.square(x, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(squares / squares.mean(axis=1, keepdims=True)).mean(axis=0)
    result: Array = (shares + max(_FLOOR * np.median(shares), 1e-6)).astype(np.float32)
    return result
