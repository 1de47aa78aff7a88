"""A model as graphs and lazy weights. Compression steps are functions from one Model to another."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgekit.errors import InputError
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.elements import FP32, Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET, Graph
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats


@dataclass(frozen=True)
class LazyWeight:
    """A weight that is computed a few rows at a time as it is written, so that no step holds a whole model."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Weight]
    """Computes the slice [start:stop] of the first dimension."""
    format: WeightFormat = WeightFormat(FP32)  # noqa: RUF009

    @classmethod
    def of(cls, weight: Weight) -> "LazyWeight":
        return cls(weight.shape, lambda start, stop: weight[start:stop], WeightFormat.of(weight))

    @classmethod
    def stacked(cls, parts: Sequence["LazyWeight"]) -> "LazyWeight":
        """The rows of these weights, which have one shape and one format."""
        height, *rest = parts[0].shape

        def rows(start: int, stop: int) -> Weight:
            blocks: list[Any] = [
                parts[first // height].rows(max(start - first, 0), min(stop - first, height))
                for first in range(start - start % height, stop, height)
            ]
            return QuantizedMatrix.stacked(blocks) if parts[0].format.group_size else np.concatenate(blocks)

        return cls((len(parts) * height, *rest), rows, parts[0].format)

    def part(self, index: int, count: int) -> "LazyWeight":
        """One of `count` equal runs of its rows, such as an expert."""
        height = self.shape[0] // count
        first = index * height
        return LazyWeight((height, *self.shape[1:]), lambda i, j: self.rows(first + i, first + j), self.format)

    @property
    def nbytes(self) -> float:
        return math.prod(self.shape) * self.format.bytes_per_weight

    def blocks(self, rows: int) -> Iterator[Array]:
        """Yields the weight in fp32, so many rows at a time."""
        return (self.floats(start, min(start + rows, self.shape[0])) for start in range(0, self.shape[0], rows))

    def floats(self, start: int, stop: int) -> Array:
        return as_floats(self.rows(start, stop))

    def take(self, rows: list[int]) -> Array:
        """These rows in fp32. Each is read once, and no others are."""
        read = {row: self.floats(row, row + 1) for row in set(rows)}
        return np.concatenate([read[row] for row in rows])

    def map(self, change: Callable[[Array], Array]) -> "LazyWeight":
        """The weight with an elementwise function applied."""
        return LazyWeight(self.shape, lambda start, stop: change(self.floats(start, stop)))

    def scaled(self, factor: float) -> "LazyWeight":
        """The weight times a power of two, in its own format."""

        def rows(start: int, stop: int) -> Weight:
            part = self.rows(start, stop)
            return part.scaled(factor) if isinstance(part, QuantizedMatrix) else part * factor

        return replace(self, rows=rows)

    def whole(self) -> Array:
        return self.floats(0, self.shape[0])


@dataclass(frozen=True)
class Model:
    graphs: dict[str, Graph]
    weights: dict[str, LazyWeight]
    max_context: int
    facts: dict[str, Any] = field(default_factory=dict)
    """Metadata for the manifest's `source`."""

    @classmethod
    def of(cls, bundle: Bundle) -> "Model":
        bundle.require_own_graph()
        weights = {name: LazyWeight.of(weight) for name, weight in bundle.weights.items()}
        return cls(dict(bundle.graphs), weights, bundle.manifest.max_context, bundle.manifest.source)

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The target's blocks, from its embedding to its LM head."""
        if not (blocks := self.graphs[TARGET].blocks):
            raise InputError("This bundle's graph does not record its layers. Export it again from its checkpoint.")
        return blocks

    @property
    def sublayers(self) -> tuple[Block, ...]:
        return self.blocks[1:-1]

    @property
    def head(self) -> Block:
        return self.blocks[-1]

    @property
    def layer_sizes(self) -> list[int]:
        """The query heads and KV heads of the first attention, and the first MLP's channels, before width pruning."""
        first = {block.kind: self.weights[block.writer].shape for block in reversed(self.sublayers)}
        if "attention" not in first:
            raise InputError("The model has no layer of attention for a draft head to copy.")
        keys, (hidden, queries) = self.graphs[TARGET].caches[0], first["attention"]
        channels = first["mlp"][1] if "mlp" in first else 4 * hidden  # a Nemotron-H or a mixture need not have an MLP
        return list(self.facts.get("unpruned_layer", [queries // keys.head_size, keys.heads, channels]))
