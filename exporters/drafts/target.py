"""What a drafter needs to know of its target, read from the target's graph."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.graph_builder import SHARED, GraphBuilder
from edgekit.exporters.architectures.rope import PARTIAL
from edgekit.exporters.model import LazyWeight, Model
from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.cache_kinds import Cache
from edgekit.runtimes.ir.graph import TARGET, Graph, StateOutput

_FEED_FORWARD = ("mlp", "experts")


class Target:
    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, model.graphs[TARGET]
        self.embedding, self.head, self.final_norm = model.blocks[0].writer, model.head.writer, model.head.norm
        self.vocabulary, self.hidden = self.graph.vocabulary, model.weights[self.embedding].shape[1]
        self.layers = model.head.layer
        """The checkpoint's number of layers, pruned ones included, since drafters for the original count those too."""
        norm = next(call for call in self.graph.calls_of(model.head) if self.final_norm in call.inputs)
        self._epsilon = norm.attributes["epsilon"]

    def residual(self, net: GraphBuilder, layer: int) -> str:
        return net.scale(net.columns(self.tap_layer(layer), self.hidden), 1 / self.model.facts.get("stream_scale", 1))

    def tap_layer(self, layer: int) -> int:
        """Makes the target output a layer's input, or the last one's output. Returns its first column in the states."""
        if not 0 <= layer <= self.layers:
            raise CheckpointError(
                f"The draft reads the input of layer {layer}, but the model has {self.layers} layers."
            )
        output = StateOutput(next(block.input for block in self.model.blocks[1:] if block.layer >= layer), self.hidden)
        if output not in self.graph.outputs:  # at the end, so that other drafters' columns stay where they are
            self.graph = replace(self.graph, outputs=(*self.graph.outputs, output))
        return self.graph.outputs.index(output) * self.hidden

    def final_state(self, net: GraphBuilder) -> str:
        """The last hidden state after the final norm, which the target's LM head reads."""
        return net.norm(net.columns(self.tap_layer(self.layers), self.hidden), _shared(self.final_norm), self._epsilon)

    def embed(self, net: GraphBuilder) -> str:
        return net.embed(_shared(self.embedding), self.vocabulary, self.hidden)

    def has_embedding(self, table: LazyWeight) -> bool:
        """Whether `table` is the target's own embedding, to within its quantization error."""
        own = self.model.weights[self.embedding]
        rows = np.linspace(0, self.vocabulary - 1, 64).astype(int).tolist()
        first, second = (np.vstack([weight.floats(row, row + 1) for row in rows]) for weight in (table, own))
        tolerance = max(2 / 2**own.format.bits, 0.03)  # the latter is INT8's error with one scale a row
        return bool(np.linalg.norm(first - second) <= tolerance * np.linalg.norm(first))

    def logits(self, net: GraphBuilder, x: str, may_cap: bool = True) -> str:
        if self.model.weights[self.head].shape[0] != self.vocabulary:
            raise CheckpointError(
                "This drafter uses the model's own head, which --vocab-from has trimmed. Add it first."
            )
        logits, last = net.linear(x, _shared(self.head), self.vocabulary), self.graph.calls[-1]
        return net.call("Softcap", logits, **last.attributes) if may_cap and last.function == "Softcap" else logits

    @property
    def layer(self) -> Decoder:
        """The target's first layer before any pruning, for draft heads that copy its shape."""
        (heads, kv_heads, intermediate), rope = self.model.layer_sizes, self.model.facts["rope"]
        if rope["rope_type"] == "longrope" or PARTIAL in rope:
            rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        return Decoder(
            vocabulary=self.vocabulary,
            hidden=self.hidden,
            intermediate=intermediate,
            heads=heads,
            kv_heads=kv_heads,
            head_size=self.graph.caches[0].head_size,
            epsilon=self._epsilon,
            max_context=self.model.max_context,
            tied=False,
            rope=rope,
            windows=(0,),
        )

    def last_caches(self, is_sliding: bool) -> tuple[list[Cache], int]:
        """The keys and values that the last sliding or global layer reads, if there is one, and that layer's window."""
        graph, caches = self.graph, {cache.name: cache for cache in self.graph.caches}
        written = {call.output: caches[call.inputs[1]] for call in graph.calls if call.function == "CacheWrite"}
        for call in reversed(graph.calls):
            if call.is_self_attention and bool(window := call.attributes["window"]) == is_sliding:
                return [written[name] for name in call.inputs[1:3]], int(window)
        return [], 0

    @cached_property
    def skippable(self) -> list[int]:
        """The sublayers that a drafter can skip. Every run must replay a recurrent state, and make the lent values."""
        blocks = enumerate(self.model.sublayers)
        return [
            at for at, block in blocks if block.kind in ("attention", *_FEED_FORWARD) and not self.graph.lent_by(block)
        ]

    def without(self, skipped: set[int]) -> Graph:
        """A drafter's graph: the target with the sublayers of these indices skipped, where they can be."""
        parts = {block: self._apart_from_scalar(block) for block in self.graph.blocks}
        graph = replace(self.graph, blocks=tuple(part for each in parts.values() for part in each))
        dropped = [parts[self.model.sublayers[index]][0] for index in skipped.intersection(self.skippable)]
        return replace(graph.without(dropped), blocks=())

    def _apart_from_scalar(self, block: Block) -> list[Block]:
        """An MLP, and then the scalar with which Gemma 4 ends a layer. The next layer expects that, skipped or not."""
        last = self.graph.calls_of(block)[-1]
        if block.kind not in _FEED_FORWARD or last.function != "Multiply":
            return [block]
        return [replace(block, output=last.inputs[0]), replace(block, input=last.inputs[0])]


def _shared(weight: str) -> str:
    return SHARED + weight.removesuffix(".weight")
