"""Chooses the precision of each matrix and of the cache."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from edgekit.errors import CheckpointError, InputError
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.quantize import quantize
from edgekit.runtimes.bundle.graph import LOGITS
from edgekit.runtimes.bundle.weights import GROUP_SIZES, Array, Weight
from edgekit.runtimes.checks import check_choice

BITS = {"int4": 4, "int8": 8, "fp16": 16, "fp32": 32}
_DEFAULT_GROUP = 64
_LARGEST_FP16 = 65504

log = logging.getLogger("edgekit")


@dataclass(frozen=True)
class Precision:
    quant: str = "int4"
    group_size: int | None = None
    head_quant: str | None = None
    """Of the LM head, and so of an embedding that is tied to it."""
    for_tensorrt: bool = False
    """With positive scales, and for INT8 one to a row. Those are the weights that TensorRT takes as they are."""

    def __post_init__(self) -> None:
        check_choice("quant", self.quant, [*BITS])
        if self.head_quant is not None:
            check_choice("head_quant", self.head_quant, [*BITS])
        if self.group_size is not None:
            check_choice("group_size", self.group_size, [*GROUP_SIZES])
            if self.least_bits > 8:
                raise InputError(f"group_size applies to int4 and int8, not to {self.quant}.")

    @property
    def head_bits(self) -> int:
        return BITS[self.head_quant] if self.head_quant else max(8, BITS[self.quant])

    @property
    def least_bits(self) -> int:
        return min(BITS[self.quant], self.head_bits)


def apply_precision(model: Model, precision: Precision, importance: dict[str, Array]) -> Model:
    """`importance` weighs the error of each input of a matrix, for those that it names."""
    heads = {call.inputs[1] for graph in model.graphs.values() for call in graph.calls if call.output == LOGITS}
    weights = dict(model.weights)
    substitutes: dict[int, str] = {}
    for name, weight in model.weights.items():
        bits = precision.head_bits if name in heads else BITS[precision.quant]
        if len(weight.shape) == 1 or bits == 32:
            continue
        group = None
        if bits <= 8:
            wanted = precision.group_size or _DEFAULT_GROUP
            group = max((size for size in GROUP_SIZES if size <= wanted and weight.shape[1] % size == 0), default=None)
            if group != wanted and (precision.group_size or not group):
                substitutes[weight.shape[1]] = f"groups of {group}" if group else "fp16"
        weights[name] = _narrowed(
            name, weight, bits if group else 16, group, importance.get(name), precision.for_tensorrt
        )
    for inputs, substitute in substitutes.items():
        log.warning("The group size does not divide %d, so matrices with that many inputs use %s.", inputs, substitute)

    cache_type = "float32" if precision.quant == "fp32" else "float16"
    graphs = {
        name: replace(graph, caches=tuple(replace(cache, dtype=cache_type) for cache in graph.caches))
        for name, graph in model.graphs.items()
    }
    return replace(model, graphs=graphs, weights=weights)


def _narrowed(
    name: str, weight: LazyWeight, bits: int, group: int | None, importance: Array | None, positive: bool
) -> LazyWeight:
    def rows(start: int, stop: int) -> Weight:
        values = weight.floats(start, stop)
        if max(values.max(), -values.min()) > _LARGEST_FP16:
            raise CheckpointError(f"The tensor {name} has values beyond fp16's range. Export it with `--quant fp32`.")
        return quantize(values, bits, group, importance, positive) if group else values.astype(np.float16)

    return LazyWeight(weight.shape, rows, bits / 8 + (2 / group if group else 0))
