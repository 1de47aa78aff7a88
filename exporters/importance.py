"""Measures how strongly each input of each matrix is driven, by running the float model over a short passage.

A few inputs often carry most of a layer's signal, and INT4 scales that favour them lose far less. The pass reads
a block of weights at a time, so it needs neither a backend nor memory for the model.
"""

import math
from collections.abc import Callable
from importlib import resources

import numpy as np

from edgekit.exporters.model import LazyWeight, Model
from edgekit.runtimes.bundle.graph import LOGITS, TARGET, TOKENS, Call
from edgekit.runtimes.bundle.weights import Array

MAX_TOKENS = 512
_ROWS_AT_ONCE = 1024
_FLOOR = 0.1  # of the median, for inputs that the passage happens to leave quiet


def sample_text() -> str:
    return (resources.files(__package__) / "sample.txt").read_text(encoding="utf-8")


def measure_importance(model: Model, tokens: list[int], advance: Callable[[float], None]) -> dict[str, Array]:
    """By matrix. Calls `advance` with the number of values in each matrix that is done."""
    graph = model.graphs[TARGET]
    values = {TOKENS: np.array(tokens[: min(MAX_TOKENS, model.max_context)]) % graph.vocabulary}
    last_reader = {name: call for call in graph.calls for name in call.inputs}
    importance = {}
    with np.errstate(all="ignore"):  # an overflow is reported when the exported model is run
        for call in graph.calls:
            if call.function == "Linear":
                importance[call.inputs[1]] = _share_of_signal(values[call.inputs[0]])
                advance(math.prod(model.weights[call.inputs[1]].shape))
            if call.output != LOGITS:
                values[call.output] = _evaluate(call, values, model)
            values = {name: value for name, value in values.items() if last_reader.get(name) is not call}
    return importance


def _share_of_signal(x: Array) -> Array:
    """Tokens count equally, or the few with huge activations would decide everything."""
    squares = np.square(x, dtype=np.float64)
    shares = np.mean(np.nan_to_num(squares / squares.mean(axis=1, keepdims=True)), axis=0)
    result: Array = (shares + max(_FLOOR * np.median(shares), 1e-6)).astype(np.float32)
    return result


def _evaluate(call: Call, values: dict[str, Array], model: Model) -> Array:
    x = values[call.inputs[0]]
    if call.function == "Embed":
        return np.concatenate([model.weights[call.inputs[1]].floats(token, token + 1) for token in x.tolist()])
    if call.function == "Linear":
        return _linear(x, model.weights[call.inputs[1]])
    operands = [
        values[name] if name in values else model.weights[name].floats(0, model.weights[name].shape[0])
        for name in call.inputs
        if name in values or name in model.weights
    ]
    if call.function == "CacheWrite":
        return x.reshape(len(x), next(c.heads for c in model.graphs[TARGET].caches if c.name == call.inputs[1]), -1)
    return _FUNCTIONS[call.function](*operands, **call.attributes)


def _linear(x: Array, matrix: LazyWeight) -> Array:
    starts = range(0, matrix.shape[0], _ROWS_AT_ONCE)
    return np.hstack([x @ matrix.floats(start, min(start + _ROWS_AT_ONCE, matrix.shape[0])).T for start in starts])


def _norm(x: Array, weight: Array, epsilon: float) -> Array:
    runs = x.reshape(len(x), -1, len(weight))
    normed: Array = runs / np.sqrt(np.square(runs).mean(axis=-1, keepdims=True) + epsilon) * weight
    return normed.reshape(x.shape)


def _rotary(x: Array, frequencies: Array) -> Array:
    front, back = np.split(x.reshape(len(x), -1, 2 * len(frequencies)), 2, axis=-1)
    angles = np.arange(len(x), dtype=np.float32)[:, None, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([front * cos - back * sin, back * cos + front * sin], axis=-1).reshape(x.shape)


def _attention(queries: Array, keys: Array, values: Array, scale: float, window: int) -> Array:
    rows, heads, size = keys.shape
    distance = np.arange(rows)[:, None] - np.arange(rows)
    scores = queries.reshape(rows, heads, -1, size).transpose(1, 2, 0, 3) @ keys.transpose(1, 2, 0)[:, None] * scale
    scores[..., (distance < 0) | (distance >= (window or rows))] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Array = weights @ values.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Norm": _norm,
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "Multiply": np.multiply,
    "Add": np.add,
    "GatherRows": lambda x: x,
    "Rotary": _rotary,
    "Attention": _attention,
}
