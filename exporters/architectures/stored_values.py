"""Builds a network on a GGUF file's quantized matrices. Whatever would round one again happens at run time."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.architectures.vector_steps import VectorStep, with_vector_steps
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.sources.checkpoint import Checkpoint, Tensors
from edgekit.exporters.sources.gguf.views import View


class StoredModel(NamedTuple):
    model: Model
    widened: dict[str, View]
    """The matrices whose types a bundle cannot hold. The model has them in fp32."""


@dataclass(frozen=True)
class _AsStored(Storage):
    input_orders: dict[str, VectorStep] = field(default_factory=dict)
    """Columns that share a scale cannot be moved apart, so the input is."""
    output_factors: dict[str, VectorStep] = field(default_factory=dict)
    """Scales in fp16, many of them subnormal, would lose bits to a factor."""
    widened: dict[str, View] = field(default_factory=dict)
    routers: frozenset[str] = frozenset()

    def take(self, checkpoint: Tensors, name: str, *shape: int) -> LazyWeight:
        assert isinstance(checkpoint, Checkpoint)
        floats, (stored, rows, _) = super().take(checkpoint, name, *shape), self.locate(name)
        view = checkpoint.view(stored).part(np.arange(shape[0]) if rows is None else rows)
        if not view.is_quantized or name in self.routers:
            return floats
        order, factors, _ = self.row_changes(name, shape[0], 2)
        if not (matrix := view.part(order).as_stored()):
            self.widened[name] = view
            return floats
        if view.columns is not None:
            self.input_orders[name] = VectorStep("Spread", np.argsort(view.columns))
        if (factors != 1).any():
            self.output_factors[name] = VectorStep("Multiply", factors.ravel())
        return matrix

    def take_experts(self, checkpoint: Tensors, name: str, experts: int, *shape: int) -> LazyWeight:
        assert isinstance(checkpoint, Checkpoint)
        floats, view = super().take_experts(checkpoint, name, experts, *shape), checkpoint.view(name)
        assert isinstance(view, View)
        if not (matrix := view.as_stored()) and view.is_quantized:
            self.widened[name] = view
        return matrix or floats


def build_as_stored(decoder: Decoder, checkpoint: Checkpoint, prefix: str = "") -> StoredModel:
    storage = _AsStored(**vars(decoder.storage), routers=decoder.routers)
    model = replace(decoder, storage=storage).build(checkpoint, prefix)
    steps = (
        {prefix + name: step for name, step in each.items()} for each in (storage.input_orders, storage.output_factors)
    )
    return StoredModel(
        with_vector_steps(model, *steps), {prefix + name: view for name, view in storage.widened.items()}
    )
