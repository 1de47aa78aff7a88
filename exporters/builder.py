"""Describes a network call by call, taking its weights from a checkpoint."""

import hashlib

from edgekit.exporters.checkpoint import Checkpoint
from edgekit.exporters.model import LazyWeight
from edgekit.runtimes.bundle.graph import (
    KEY_POSITIONS,
    LOGITS,
    POSITIONS,
    SELECTED,
    TOKENS,
    VISIBLE,
    Cache,
    Call,
    Graph,
)
from edgekit.runtimes.bundle.weights import Array


class GraphBuilder:
    """Methods take and return the names of values. Weights keep their names from the checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.weights: dict[str, LazyWeight] = {}
        self._checkpoint = checkpoint
        self._calls: list[Call] = []
        self._caches: list[Cache] = []
        self._widths: dict[str, int] = {}

    def embed(self, module: str, vocabulary: int, width: int) -> str:
        return self._call("Embed", width, TOKENS, self._weight(f"{module}.weight", vocabulary, width))

    def norm(self, x: str, module: str, epsilon: float, head_size: int | None = None) -> str:
        weight = self._weight(f"{module}.weight", head_size or self._widths[x])
        return self._call("Norm", self._widths[x], x, weight, epsilon=epsilon)

    def linear(self, x: str, module: str, outputs: int, bias: bool = False) -> str:
        y = self._call("Linear", outputs, x, self._weight(f"{module}.weight", outputs, self._widths[x]))
        return self.add_bias(y, module) if bias else y

    def add_bias(self, x: str, module: str) -> str:
        return self.add(x, self._weight(f"{module}.bias", self._widths[x]))

    def silu(self, x: str) -> str:
        return self._call("Silu", self._widths[x], x)

    def multiply(self, x: str, y: str) -> str:
        return self._call("Multiply", self._widths[x], x, y)

    def add(self, x: str, y: str) -> str:
        return self._call("Add", self._widths[x], x, y)

    def gather_rows(self, x: str) -> str:
        return self._call("GatherRows", self._widths[x], x, SELECTED)

    def rotary(self, x: str, frequencies: Array) -> str:
        name = f"rotary.{hashlib.sha256(frequencies.tobytes()).hexdigest()[:8]}"  # equal tables are stored once
        self.weights[name] = LazyWeight.of(frequencies)
        return self._call("Rotary", self._widths[x], x, POSITIONS, name)

    def cache_write(self, x: str, name: str, head_size: int) -> str:
        self._caches.append(Cache(name, self._widths[x] // head_size, head_size, "float32"))
        return self._call("CacheWrite", self._widths[x], x, name)

    def attention(self, queries: str, keys: str, values: str, scale: float, window: int) -> str:
        inputs = (queries, keys, values, POSITIONS, KEY_POSITIONS, VISIBLE)
        return self._call("Attention", self._widths[queries], *inputs, scale=scale, window=window)

    def finish(self, x: str, head: str, vocabulary: int) -> Graph:
        logits = Call("Linear", (x, self._weight(f"{head}.weight", vocabulary, self._widths[x])), LOGITS)
        return Graph((*self._calls, logits), tuple(self._caches), vocabulary)

    def _weight(self, name: str, *shape: int) -> str:
        self.weights[name] = self._checkpoint.take(name, *shape)
        return name

    def _call(self, function: str, width: int, *inputs: str, **attributes: int | float) -> str:
        output = f"{function.lower()}_{len(self._calls)}"
        self._calls.append(Call(function, inputs, output, attributes))
        self._widths[output] = width
        return output
