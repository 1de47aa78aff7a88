"""Runs a graph in NumPy, a block of weights at a time: slowly, but with no backend and no memory for the model."""

from collections.abc import Callable, Iterator

import numpy as np

from edgekit.exporters.model import LazyWeight
from edgekit.runtimes.bundle.graph import GELU_BEND, GELU_SLOPE, NEVER, Call, Graph
from edgekit.runtimes.bundle.weights import Array

_ROWS_AT_ONCE = 512


def evaluate(
    graph: Graph, weights: dict[str, LazyWeight], inputs: dict[str, Array]
) -> Iterator[tuple[Call, Array, Array]]:
    """From an empty cache. Yields each call with its first input and its output."""
    values = inputs | {cache.name: np.empty((0, cache.heads, cache.head_size), cache.dtype) for cache in graph.caches}
    last_reader = {name: call for call in graph.calls for name in call.inputs}
    for call in graph.calls:
        x = values[call.inputs[0]]
        with np.errstate(all="ignore"):  # an overflow shows in the logits
            if call.function in _MATRIX_FUNCTIONS:
                output = _MATRIX_FUNCTIONS[call.function](x, weights[call.inputs[1]])
            else:
                operands = [
                    values[n] if n in values else weights[n].floats(0, weights[n].shape[0]) for n in call.inputs
                ]
                output = _FUNCTIONS[call.function](*operands, **call.attributes)
        values = {name: value for name, value in values.items() if last_reader.get(name) is not call}
        values[call.output] = output
        yield call, x, output


def _embed(tokens: Array, table: LazyWeight) -> Array:
    return np.concatenate([table.floats(token, token + 1) for token in tokens.tolist()])


def _cache_write(x: Array, cache: Array) -> Array:
    return x.reshape(-1, *cache.shape[1:]).astype(cache.dtype).astype(np.float32)


def _linear(x: Array, matrix: LazyWeight) -> Array:
    starts = range(0, matrix.shape[0], _ROWS_AT_ONCE)
    return np.hstack([x @ matrix.floats(start, min(start + _ROWS_AT_ONCE, matrix.shape[0])).T for start in starts])


def _norm(x: Array, weight: Array, epsilon: float) -> Array:
    runs = x.reshape(len(x), -1, len(weight))
    normed: Array = runs / np.sqrt(np.square(runs).mean(axis=-1, keepdims=True) + epsilon) * weight
    return normed.reshape(x.shape)


def _rotary(x: Array, positions: Array, frequencies: Array) -> Array:
    front, back = np.split(x.reshape(len(x), -1, 2 * len(frequencies)), 2, axis=-1)
    angles = positions.astype(np.float32)[:, None, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([front * cos - back * sin, back * cos + front * sin], axis=-1).reshape(x.shape)


def _softcap(x: Array, cap: float) -> Array:
    return cap * np.tanh(x / cap)


def _attention(
    queries: Array,
    keys: Array,
    values: Array,
    positions: Array,
    key_positions: Array,
    visible: Array,
    scale: float,
    cap: float,
    window: int,
    bidirectional: int,
) -> Array:
    rows, heads, size = keys.shape
    distance = positions[:, None] - key_positions
    scores = queries.reshape(rows, heads, -1, size).transpose(1, 2, 0, 3) @ keys.transpose(1, 2, 0)[:, None] * scale
    scores = _softcap(scores, cap) if cap else scores
    scores[..., ~(visible | bool(bidirectional)) | (distance >= (window or rows))] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Array = weights @ values.transpose(1, 0, 2)[:, None] / weights.sum(axis=-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)


_MATRIX_FUNCTIONS = {"Embed": _embed, "Linear": _linear}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Norm": _norm,
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "Gelu": lambda x: x / (1 + np.exp(-GELU_SLOPE * x * (1 + GELU_BEND * x * x))),
    "Softcap": _softcap,
    "Multiply": np.multiply,
    "Add": np.add,
    "Columns": lambda states, start, width: states[:, start : start + width],
    "Concatenate": lambda a, b: np.hstack([a, b]),
    "Spread": lambda x, places: np.where(places < 0, np.float32(NEVER), x[:, places.astype(int)]),
    "GatherRows": lambda x, rows: x[rows],
    "Rotary": _rotary,
    "CacheWrite": _cache_write,
    "Attention": _attention,
}
