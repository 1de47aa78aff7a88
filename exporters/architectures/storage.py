"""How a checkpoint stores the decoder's weights: under other names, fused, or with values that need adjusting."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Tensors
from edgekit.exporters.sources.expert_stacks import take_stack
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.weights import Weight

Adjustment: TypeAlias = Callable[[str, LazyWeight], LazyWeight]


@dataclass(frozen=True)
class Storage:
    stacks: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each fused module, such as qkv_proj: the modules within it, in order, with their numbers of rows."""
    adjust: Adjustment = field(default=lambda name, weight: weight, repr=False)
    """Turns stored values into the graph's. It may reorder, scale and shift rows, which `put` undoes."""
    renames: dict[str, str] = field(default_factory=dict)
    """The checkpoint's words for Llama's. The first that occurs in a name applies."""
    repeats: int = 1
    """How often a stack's parts take turns, such as once for each head."""

    def locate(self, name: str) -> tuple[str, Array | None, int]:
        """The name of the tensor that holds this weight and, if that is fused, the weight's rows and its own height."""
        for stack, parts in self.stacks.items():
            start, height = 0, sum(parts.values())
            for part, rows in parts.items():
                if f".{part}." in name:
                    turns = np.arange(height).reshape(self.repeats, -1)
                    own = turns[:, start // self.repeats : (start + rows) // self.repeats]
                    return name.replace(part, stack), own.ravel(), height
                start += rows
        return next((name.replace(*pair) for pair in self.renames.items() if pair[0] in name), name), None, 0

    def take(self, checkpoint: Tensors, name: str, *shape: int) -> LazyWeight:
        stored, rows, height = self.locate(name)
        whole = checkpoint.take(stored, height or shape[0], *shape[1:])
        return self.adjust(name, whole if rows is None else in_order(whole, rows))

    def take_experts(self, checkpoint: Tensors, name: str, experts: int, *shape: int) -> LazyWeight:
        """One projection of all a layer's experts, which no family adjusts. `shape` is one expert's."""
        return take_stack(checkpoint, name, experts, *shape)

    def put(self, tensors: dict[str, Array], name: str, values: Array) -> None:
        """The inverse of `take`: writes a graph's weight into a checkpoint's tensors."""
        order, factors, shifts = self.row_changes(name, len(values), values.ndim)
        stored, places, _ = self.locate(name)
        tensors[stored] = tensors[stored].astype(np.float32)
        tensors[stored][order if places is None else places[order]] = (values - shifts) / factors

    def row_changes(self, name: str, height: int, dimensions: int) -> tuple[Array, Array, Array]:
        """What `adjust` does to a weight: the row that each row comes from, and its factor and shift."""
        rows = np.arange(height, dtype=np.float32).reshape(-1, *[1] * (dimensions - 1))
        shift, one, moved = (self.adjust(name, LazyWeight.of(probe)).whole() for probe in (0 * rows, rows**0, rows))
        return np.rint((moved - shift) / (one - shift)).astype(int).ravel(), one - shift, shift


def in_order(weight: LazyWeight, order: Array) -> LazyWeight:
    """These rows of the weight, in its own format. Rows that are near in `order` must be near in the weight."""

    def rows(start: int, stop: int) -> Weight:
        first = int(order[start:stop].min())
        return weight.rows(first, int(order[start:stop].max()) + 1)[order[start:stop] - first]

    return LazyWeight((len(order), *weight.shape[1:]), rows, weight.format)


def counted_from_one(weight: LazyWeight) -> LazyWeight:
    """The weight of a norm that is stored less 1."""
    return weight.map(lambda values: values + 1)
