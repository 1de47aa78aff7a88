"""The memory and launches of a graph's attention layers."""

import math
from itertools import accumulate
from typing import NamedTuple

from edgekit.errors import BackendError
from edgekit.runtimes.backends.cuda.activations import MAX_ROWS
from edgekit.runtimes.backends.cuda.arena import Arena
from edgekit.runtimes.backends.cuda.arguments import STRIP, AttentionArguments, Heads, Output
from edgekit.runtimes.backends.cuda.compiler import Variant
from edgekit.runtimes.backends.cuda.device import Launch
from edgekit.runtimes.backends.cuda.kernels import Kernels, blocks_for
from edgekit.runtimes.backends.cuda.sequence import all_strips, cache_bits, head_strips
from edgekit.runtimes.backends.lowering import Instruction
from edgekit.runtimes.bundle.graph import Cache, Graph

MAX_HEAD_SIZE = 256

_TILE, _WARPS = 16, 4
_MOST_PARTS = 16
_BUSY_BLOCKS = 2
"""For each SM. With as many, spreading the parts over more blocks gains nothing."""


def attention_variant(head_size: int, bits: int) -> Variant:
    return Variant.of("attention.cu", STRIPS=head_strips(head_size), BITS=bits)


class _Layer(NamedTuple):
    query_heads: int
    key_heads: int
    size: int

    @classmethod
    def of(cls, attention: Instruction) -> "_Layer":
        """Also takes the write of values that no attention reads, as a layer without queries."""
        assert attention.keys
        size = attention.keys.head_size
        if size % 8 or size > MAX_HEAD_SIZE:
            raise BackendError(
                f"The cuda backend takes head sizes that are multiples of 8, up to {MAX_HEAD_SIZE}, "
                f"and this model has {size}."
            )
        return cls(attention.output.width // size, attention.keys.heads, size)

    @property
    def sections(self) -> int:
        return 2 if head_strips(self.size) > 4 else 1

    @property
    def record_bytes(self) -> int:
        return (head_strips(self.size) // self.sections * 8 + 1) * 16


class AttentionLayers:
    def __init__(self, arena: Arena, graph: Graph, layers: list[Instruction], processors: int) -> None:
        self._processors = processors
        self._all_strips, self._bits = all_strips(graph), cache_bits(graph)
        strips = accumulate((cache.heads * head_strips(cache.head_size) for cache in graph.caches), initial=0)
        self._first_strips: dict[Cache | None, int] = dict(zip(graph.caches, strips, strict=False))
        self._queries = {  # one for each shape, so that the padding stays zero
            layer: arena.share(MAX_ROWS * layer.query_heads * head_strips(layer.size) * STRIP * 2, layer)
            for layer in map(_Layer.of, layers)
        }
        spread_blocks = _BUSY_BLOCKS * processors
        records = max((self._parts(layer) * _TILE * layer.record_bytes for layer in self._queries), default=0)
        self._records = arena.share(spread_blocks * records, "records")
        self._arrivals = arena.share(spread_blocks * 4, "arrivals")

    def heads(self, attention: Instruction, step: int, query_angles: int = 0, key_angles: int = 0) -> Heads:
        layer = _Layer.of(attention)
        strips = head_strips(layer.size), self._first_strips[attention.keys], self._all_strips
        return Heads(step, self._queries[layer].address, query_angles, key_angles, *layer, *strips, self._bits)

    def launch(self, kernels: Kernels, attention: Instruction, step: int, output: Output, rows: int) -> Launch:
        layer = _Layer.of(attention)
        tiles = blocks_for(rows * layer.query_heads // layer.key_heads, _TILE)
        sections, parts = layer.key_heads * layer.sections, self._parts(layer)
        grid = tiles, sections, parts if tiles * sections <= _BUSY_BLOCKS * self._processors else 1
        memory = self._records.address, self._arrivals.address
        scores = attention.factor * math.log2(math.e), attention.cap * math.log2(math.e)
        sight = attention.window, attention.sinks, attention.bidirectional
        arguments = AttentionArguments(self.heads(attention, step), output, *memory, *sight, parts, *scores)
        own_merge = ((layer.record_bytes - 16) // 8 + 16) * 32 * _WARPS
        shared_bytes = _WARPS * _TILE * layer.record_bytes + own_merge
        return Launch(
            kernels.get(attention_variant(layer.size, self._bits)), grid, 32 * _WARPS, arguments, shared_bytes
        )

    def _parts(self, layer: _Layer) -> int:
        """Enough to give every SM a block for one token. It sets the order of summing, and so ignores the rows."""
        return max(1, min(_MOST_PARTS, self._processors // (layer.key_heads * layer.sections)))
