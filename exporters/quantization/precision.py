"""Chooses the precision of each matrix and of the KV cache."""

import logging
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from edgekit.errors import CheckpointError, InputError
from edgekit.exporters.export_options import Quant
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.quantization.default_mix import with_wider_matrices
from edgekit.exporters.quantization.rtn import quantize
from edgekit.runtimes.ir.elements import FP16, FP32, INT4, INT8, Array, Element
from edgekit.runtimes.ir.formats import GROUP_SIZES, WeightFormat
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.ir.lineage import LINEAGE
from edgekit.runtimes.ir.weights import Weight
from edgekit.runtimes.option_checks import check_choice

_DEFAULT_GROUP = 64
"""Groups of 128 save little and add a quarter to the KL divergence. Groups of 32 take twice the scales."""
_LARGEST_FP16 = 65504

log = logging.getLogger("edgekit")


@dataclass(frozen=True)
class Precision:
    quant: str = "int4"
    group_size: int | None = None
    head_quant: str | None = None
    """The precision of the LM head, and so of an embedding that is tied to it."""
    for_tensorrt: bool = False
    """Whether scales are positive, and for INT8 one to a row. TensorRT takes such weights as they are."""

    def __post_init__(self) -> None:
        check_choice("quant", self.quant, [*get_args(Quant)])
        if self.head_quant is not None:
            check_choice("head_quant", self.head_quant, [*get_args(Quant)])
        if self.group_size is not None:
            check_choice("group_size", self.group_size, [*GROUP_SIZES])
            if not self.is_quantized:
                raise InputError(f"group_size applies to integers, not to {self.quant}.")

    @classmethod
    def recorded(cls, options: dict[str, Any]) -> "Precision":
        """The precision that a manifest's options record."""
        quant = options.get("quant", "")
        group_size = options.get("group_size") if quant.startswith("int") else None
        return cls(quant, group_size, options.get("head_quant"), bool(options.get("for_tensorrt")))

    @classmethod
    def beside(cls, model: Model) -> "Precision":
        """What stands for an imported model's formats, and so is given to its drafters."""
        return cls("int4" if any(weight.format.bits < INT8.bits for weight in model.weights.values()) else "int8")

    def for_drafts(self) -> "Precision":
        """The precision for drafters. Their LM heads are quantized like the rest, since errors cost only speed.

        They are never calibrated, so they get at least 4 bits.
        """
        quant = INT4.value if self.layers.bits < INT4.bits else self.quant
        group_size = self.group_size if self.layers.is_integer else None
        return replace(self, quant=quant, head_quant=quant, group_size=group_size)

    @property
    def layers(self) -> Element:
        return Element(self.quant)

    @property
    def head(self) -> Element:
        """The LM head's type. At least INT8 by default: INT4 saves about 5% and adds over a quarter to the KL."""
        return Element(self.head_quant) if self.head_quant else INT8 if self.layers.is_integer else self.layers

    @property
    def stages_head(self) -> bool:
        """From 5 bits on, the head's small error would show beside the layers'. TensorRT reads all of a head."""
        return self.layers.bits <= INT4.bits and not (self.head_quant or self.for_tensorrt)

    @property
    def gates(self) -> Element:
        """The type of `gate_matrices`."""
        return INT8 if self.layers.is_integer else self.layers

    @property
    def routers(self) -> Element:
        """They are small, and an error in one can change a token's experts."""
        return FP16 if self.layers.is_integer else self.layers

    @property
    def is_quantized(self) -> bool:
        return self.layers.is_integer or self.head.is_integer


def apply_precision(model: Model, precision: Precision, importance: dict[str, Array]) -> Model:
    """Quantizes a model with RTN. `importance` weights each input's error, for the matrices that it names."""
    weights = {
        name: in_format(name, model.weights[name], format, importance.get(name), precision.for_tensorrt)
        for name, format in choose_formats(model, precision).items()
    }
    return with_cache_type(replace(model, weights=model.weights | weights), precision.quant)


def choose_formats(model: Model, precision: Precision) -> dict[str, WeightFormat]:
    """A format for each matrix that is still in fp32. Nothing is quantized twice."""
    heads = {call.inputs[1] for graph in model.graphs.values() for call in graph.head_calls[:1]}
    elements = {name: precision.gates for graph in model.graphs.values() for name in gate_matrices(graph)}
    elements |= {name: precision.routers for graph in model.graphs.values() for name in graph.router_matrices}
    elements |= dict.fromkeys(heads, precision.head)
    formats = {}
    substitutes: dict[int, str] = {}
    for name, weight in model.weights.items():
        if len(weight.shape) == 1 or weight.format.element is not FP32:
            continue
        formats[name] = WeightFormat(element := elements.get(name, precision.layers))
        if element.is_integer:
            wanted = precision.group_size or _DEFAULT_GROUP
            group = max((size for size in GROUP_SIZES if size <= wanted and weight.shape[1] % size == 0), default=0)
            if group != wanted and (precision.group_size or not group):
                substitutes[weight.shape[1]] = f"groups of {group}" if group else "fp16"
            formats[name] = WeightFormat(element if group else FP16, group)
    for inputs, substitute in substitutes.items():
        log.warning("The group size does not divide %d, so matrices with that many inputs use %s.", inputs, substitute)
    return _with_staged_head(model, precision, formats) if precision.stages_head else formats


def _with_staged_head(model: Model, precision: Precision, formats: dict[str, WeightFormat]) -> dict[str, WeightFormat]:
    """Reads the LM head in two stages, if that saves bytes. Unless a group size is named, INT4 layers get them."""
    name = model.head.writer
    if not (whole := formats.get(name)) or whole.element is not INT8:
        return formats
    staged, shape = replace(whole, has_two_stages=True), model.weights[name].shape
    if (saved := whole.bytes_read(*shape) - staged.bytes_read(*shape)) <= 0:
        return formats
    formats = formats | {name: staged}
    return formats if precision.group_size else with_wider_matrices(model, formats, saved)


def gate_matrices(graph: Graph) -> set[str]:
    """The matrices that feed a recurrence directly, or weigh a shared expert. They have few rows, which count much."""
    scanned = {name for call in graph.calls if LINEAGE in call.inputs for name in call.inputs}
    mixing = (call for block in graph.blocks if block.kind == "experts" for call in graph.calls_of(block))
    scanned |= {call.inputs[0] for call in mixing if call.function == "Spread"}
    return {call.inputs[1] for call in graph.matmuls if call.output in scanned}


def with_cache_type(model: Model, quant: str) -> Model:
    element = FP32 if quant == "fp32" else FP16
    return replace(model, graphs={name: graph.with_caches(element) for name, graph in model.graphs.items()})


def in_format(
    name: str, weight: LazyWeight, format: WeightFormat, importance: Array | None, positive: bool
) -> LazyWeight:
    """`importance` may have a row for each expert."""
    if importance is not None and importance.ndim > 1:
        parts = [(weight.part(expert, len(importance)), own) for expert, own in enumerate(importance)]
        return LazyWeight.stacked([in_format(name, part, format, own, positive) for part, own in parts])

    def rows(start: int, stop: int) -> Weight:
        values = weight.floats(start, stop)
        check_range(name, values)
        return quantize(values, format, importance, positive) if format.group_size else values.astype(np.float16)

    return weight if format.element is FP32 else LazyWeight(weight.shape, rows, format)


def check_range(name: str, values: Array) -> None:
    if max(values.max(), -values.min()) > _LARGEST_FP16:
        raise CheckpointError(f"The tensor {name} has values beyond fp16's range. Export it with `--quant fp32`.")
