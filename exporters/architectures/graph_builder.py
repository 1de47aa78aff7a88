"""Describes a network call by call, taking its weights from a checkpoint."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Tensors
from edgekit.runtimes.ir import graph as names
from edgekit.runtimes.ir.blocks import Block, BlockKind
from edgekit.runtimes.ir.cache_kinds import STATE, Cache, RecurrentCache
from edgekit.runtimes.ir.elements import FP32, Array
from edgekit.runtimes.ir.graph import ANY_TOKEN, LOGITS, TOKENS, Call, Graph, StateOutput
from edgekit.runtimes.ir.lineage import ANCESTORS
from edgekit.runtimes.ir.operations.definition import Operand
from edgekit.runtimes.ir.shapes import infer_shape

SHARED, DERIVED = "/", ".derived"


class GraphBuilder:
    """Methods take and return the names of values. Weights keep their names from the checkpoint, after `prefix`.

    A module whose name starts with SHARED is the target's, and is not taken from the checkpoint.
    """

    def __init__(self, checkpoint: Tensors, prefix: str = "", storage: Storage | None = None) -> None:
        self.weights: dict[str, LazyWeight] = {}
        self._prefix = prefix
        self._token_limit = ANY_TOKEN
        storage = storage or Storage()
        self._take, self._take_experts = partial(storage.take, checkpoint), partial(storage.take_experts, checkpoint)
        self._calls: list[Call] = []
        self._caches: list[Cache] = []
        self._recurrent: list[RecurrentCache] = []
        self._blocks: list[Block] = []
        self._block_start = 0
        self._known: dict[str, Any] = {}
        """What shape inference needs: this graph's values, caches and weights."""

    def call(self, function: str, /, *inputs: str, **attributes: int | float) -> str:
        """Adds a call to any operation in the registry."""
        call = Call(function, inputs, f"{function.lower()}_{len(self._calls)}", attributes)
        self._known[call.output] = infer_shape(call, self._known)
        self._calls.append(call)
        return call.output

    def embed(self, module: str, vocabulary: int, width: int, function: str = "Embed") -> str:
        self._token_limit = vocabulary
        return self.call(function, TOKENS, self.weight(f"{module}.weight", vocabulary, width))

    def columns(self, start: int, width: int) -> str:
        return self.call("Columns", names.STATES, start=start, width=width)

    def concatenate(self, *parts: str) -> str:
        return reduce(lambda a, b: self.call("Concatenate", a, b), parts)

    def split(self, x: str, *widths: int) -> list[str]:
        ends = accumulate(widths)
        return [self.call("Span", x, start=end - width, width=width) for width, end in zip(widths, ends, strict=True)]

    def spread(self, x: str, columns: Array) -> str:
        places = columns.astype(np.float32)
        return self.call(
            "Spread", x, self._constant(f"places.{hashlib.sha256(places.tobytes()).hexdigest()[:8]}", places)
        )

    def gate(self, x: str, gate: str, activation: str) -> str:
        return self.call("Multiply", self.call(activation, gate), x)

    def scale(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.call("Multiply", x, self.filled(factor, self.width(x)))

    def weightless_norm(self, x: str, epsilon: float, size: int) -> str:
        return self.call("Norm", x, self.filled(1.0, size), epsilon=epsilon)

    def norm(self, x: str, module: str, epsilon: float, head_size: int | None = None) -> str:
        return self.call("Norm", x, self.weight(f"{module}.weight", head_size or self.width(x)), epsilon=epsilon)

    def linear(self, x: str, module: str, outputs: int, bias: bool = False) -> str:
        y = self.call("Linear", x, self.weight(f"{module}.weight", outputs, self.width(x)))
        return self.add_bias(y, module) if bias else y

    def expert_linear(self, x: str, module: str, routes: str, outputs: int, inputs: int, bias: bool = False) -> str:
        """`outputs` and `inputs` are one expert's."""
        experts, count = self._known[routes].experts, self.width(routes) // 2

        def stacked(name: str, *shape: int) -> str:
            weight = self._take_experts(name, experts, *shape)
            self._known[self._prefix + name] = self.weights[self._prefix + name] = weight
            return self._prefix + name

        y = self.call(
            "ExpertLinear", x, stacked(f"{module}.weight", outputs, inputs), routes, experts=experts, count=count
        )
        if not bias:
            return y
        return self.add(y, self.call("ExpertBias", routes, stacked(f"{module}.bias", outputs), experts=experts))

    def add_bias(self, x: str, module: str) -> str:
        return self.add(x, self.weight(f"{module}.bias", self.width(x)))

    def add(self, x: str, y: str) -> str:
        return self.call("Add", x, y)

    def gather_rows(self, x: str) -> str:
        return self.call("GatherRows", x, names.SELECTED)

    def rotary(self, x: str, frequencies: Array) -> str:
        name = f"rotary.{hashlib.sha256(frequencies.tobytes()).hexdigest()[:8]}"  # equal tables are stored once
        return self.call("Rotary", x, names.POSITIONS, self._constant(name, frequencies))

    def cache_write(self, x: str, name: str, head_size: int) -> str:
        name = self._prefix + name
        self._known[name] = Cache(name, self.width(x) // head_size, head_size, FP32)
        self._caches.append(self._known[name])
        return self.call("CacheWrite", x, name)

    def attention(
        self, heads: list[str], scale: float, cap: float, window: int, bidirectional: bool, sinks: str = ""
    ) -> str:
        """`heads` are the queries, the keys and the values."""
        settings = {"scale": scale, "cap": cap, "window": window, "bidirectional": int(bidirectional)}
        inputs = *heads, names.POSITIONS, names.KEY_POSITIONS, names.VISIBLE
        if sinks:
            return self.call("SinkAttention", *inputs, sinks, **settings)
        return self.call("Attention", *inputs, **settings)

    def cached(self, name: str) -> str:
        """The rows that an earlier layer has written to this cache."""
        return next(call.output for call in self._calls if call.inputs[1:] == (self._prefix + name,))

    def borrow_caches(self, caches: tuple[Cache, ...]) -> None:
        """Lets the graph run on the target's sequence, and read these caches."""
        self._caches += caches
        self._known |= {cache.name: cache for cache in caches}

    def state(self, module: str, *shape: int) -> str:
        name = self._prefix + module + STATE
        cache = self._known[name] = RecurrentCache(name, shape)
        self._recurrent.append(cache)
        return name

    def convolution(self, x: str, module: str, taps: int, bias: bool = False) -> str:
        width = self.width(x)
        weight = self.derived(f"{module}.weight", (width, 1, taps), taps * width, lambda w: w[:, 0, ::-1].T.ravel())
        y = self.call("Convolution", x, weight, self.state(module, taps - 1, width), ANCESTORS)
        return self.add_bias(y, module) if bias else y

    def derived(
        self, name: str, shape: tuple[int, ...], length: int, change: Callable[[Array], Array], part: str = ""
    ) -> str:
        """A vector that is computed from the checkpoint's tensor of this name and shape. Training leaves it alone."""
        stored, name = self._take(name, *shape), f"{self._prefix}{name}{part}{DERIVED}"
        self._known[name] = self.weights[name] = LazyWeight((length,), lambda i, j: change(stored.whole())[i:j])
        return name

    def end_block(self, kind: BlockKind, layer: int, is_linear: bool = True) -> None:
        """Records the calls since the last block as one. The last matrix is its writer, or an embedding's first."""
        calls, self._block_start = self._calls[self._block_start :], len(self._calls)
        matrices = [call.inputs[1] for call in calls if Operand.MATRIX in call.operation.operands]
        writer = matrices.pop(0 if kind == "embedding" else -1)
        has_norm = kind not in ("embedding", "per_layer_input")
        norm = next(call.inputs[1] for call in calls if call.function == "Norm") if has_norm else ""
        start = self._blocks[-1].output if self._blocks else TOKENS
        end = LOGITS if kind == "head" else calls[-1].output
        self._blocks.append(Block(kind, layer, start, end, writer, norm, tuple(matrices), is_linear))

    def finish(self, logits: str | None, *outputs: str) -> Graph:
        """Returns the graph, whose last value must be `logits`. The builder can then start another with its weights."""
        calls = tuple(replace(call, output=LOGITS) if call.output == logits else call for call in self._calls)
        vocabulary, states = self.width(logits) if logits else 0, (StateOutput(x, self.width(x)) for x in outputs)
        structure = tuple(states), tuple(self._blocks), tuple(self._recurrent)
        graph = Graph(calls, tuple(self._caches), vocabulary, self._token_limit, *structure)
        self._calls, self._caches, self._recurrent, self._blocks, self._known = [], [], [], [], {}
        self._token_limit, self._block_start = ANY_TOKEN, 0
        return graph

    def width(self, x: str) -> int:
        return int(self._known[x].width)

    def filled(self, value: float, width: int) -> str:
        return self._constant(f"constant.{value}.{width}", np.full(width, value, "float32"))

    def _constant(self, name: str, values: Array) -> str:
        self._known[name] = self.weights[name] = LazyWeight.of(values)
        return name

    def weight(self, name: str, *shape: int) -> str:
        if name.startswith(SHARED):
            self._known[name := name.removeprefix(SHARED)] = np.broadcast_to(np.float32(0), shape)
            return name
        self._known[self._prefix + name] = self.weights[self._prefix + name] = self._take(name, *shape)
        return self._prefix + name
