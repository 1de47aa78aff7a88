"""Finds the calls that make up a mixture of experts, which ONNX Runtime can run as one operator."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.forms import Abilities, Form, tensorrt_form
from edgekit.runtimes.dialects.widening import nbits_element
from edgekit.runtimes.ir.elements import FP8, INT4, INT8, Element
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import Call, Graph
from edgekit.runtimes.ir.shapes import Value, infer_shapes
from edgekit.runtimes.ir.weights import Weight, as_floats

_INPUT_MULTIPLE = 64  # the CUDA kernel's tile of integer weights
_FLOAT_MULTIPLE = 16
_GATED = {"Silu": "swiglu", "Gelu": "geglu"}


class Projection(NamedTuple):
    """An ExpertLinear, and the bias that is added to it."""

    call: Call
    bias: str
    outputs: tuple[str, ...]
    """Those of all its calls."""

    @property
    def matrix(self) -> str:
        return self.call.inputs[1]


class Activation(NamedTuple):
    name: str
    """ONNX Runtime's."""
    alpha: float = 1.0
    limit: float = math.inf
    """A finite one makes it ClampedSwiglu."""


class ExpertKernel(NamedTuple):
    """What a build of ONNX Runtime must get right, for its MoE or QMoE to run a mixture."""

    activation: Activation
    form: Form
    has_bias: bool


@dataclass(frozen=True)
class Mixture:
    readers: tuple[Projection, ...]
    """Any gate, and then up."""
    down: Projection
    inner_values: frozenset[str]
    kernel: ExpertKernel

    @property
    def matrices(self) -> list[str]:
        return [projection.matrix for projection in (*self.readers, self.down)]


class MixtureFinder:
    """Follows values back to their calls, as long as nothing else reads them."""

    def __init__(self, graph: Graph, weights: Mapping[str, Any]) -> None:
        self._graph, self._weights = graph, weights
        self._makers = {call.output: call for call in graph.calls}
        self._reads = Counter(name for call in graph.calls for name in call.inputs)
        self._reads.update(output.name for output in graph.outputs)

    @cached_property
    def _shapes(self) -> dict[str, Value]:
        return infer_shapes(self._graph, self._weights)

    def last_projections(self) -> dict[str, Projection]:
        """Those that an ExpertSum adds up, by its output."""
        sums = (call for call in self._graph.calls if call.function == "ExpertSum")
        return {call.output: found for call in sums if (found := self._projection(*call.inputs))}

    def mixtures(self, floats: Element) -> dict[str, Mixture]:
        """Those that the operator expresses exactly, by their ExpertSum's output."""
        found = {name: self._mixture(down, floats) for name, down in self.last_projections().items()}
        return {name: mixture for name, mixture in found.items() if mixture}

    def _mixture(self, down: Projection, floats: Element) -> Mixture | None:
        inner, _, routes = down.call.inputs
        if not (activated := self._activation(inner)):
            return None
        activation, operands, values = activated
        readers = [found for name in operands if (found := self._projection(name, routes))]
        if len(readers) < len(operands) or len({reader.call.inputs[0] for reader in readers}) > 1:
            return None
        matrices = [self._weights[each.matrix] for each in (*readers, down)]
        experts, (height, hidden) = int(down.call.attributes["experts"]), matrices[0].shape
        fits = (
            matrices[-1].shape == (experts * hidden, height // experts) and len({x.shape for x in matrices[:-1]}) == 1
        )
        fits &= self._shapes[readers[0].call.inputs[0]].width == hidden
        gains = as_floats(self._weights[self._makers[routes].inputs[-1]])  # it takes the weights' logarithms
        if not fits or (gains < 0).any() or not (form := _common_form(matrices, floats)):
            return None
        values += [name for each in (*readers, down) for name in each.outputs]
        kernel = ExpertKernel(activation, form, any(each.bias for each in (*readers, down)))
        return Mixture(tuple(readers), down, frozenset(values), kernel)

    def _activation(self, name: str) -> tuple[Activation, tuple[str, ...], list[str]] | None:
        """The activation that gives this value, its inputs, and the values on the way."""
        if call := self._maker(name, "ClampedSwiglu"):
            return Activation("swiglu", call.attributes["alpha"], call.attributes["limit"]), call.inputs, [name]
        if call := self._maker(name, "SquaredRelu"):
            return Activation("relu2"), call.inputs, [name]
        if (call := self._maker(name, "Multiply")) and (gate := self._maker(call.inputs[0], *_GATED)):
            return Activation(_GATED[gate.function]), (gate.inputs[0], call.inputs[1]), [name, gate.output]
        return None

    def _projection(self, name: str, routes: str) -> Projection | None:
        if call := self._maker(name, "ExpertLinear"):
            return Projection(call, "", (name,)) if call.inputs[2] == routes else None
        if not (addition := self._maker(name, "Add")):
            return None
        product, bias = self._projection(addition.inputs[0], routes), self._maker(addition.inputs[1], "ExpertBias")
        if not product or product.bias or not bias or bias.inputs[0] != routes:
            return None
        return Projection(product.call, bias.inputs[1], (*product.outputs, bias.output, name))

    def _maker(self, name: str, *functions: str) -> Call | None:
        call = self._makers.get(name)
        return call if call and call.function in functions and self._reads[name] == 1 else None


def _common_form(matrices: list[Weight], floats: Element) -> Form | None:
    """The operator has one width and one size of groups for all its matrices, and no offsets."""
    formats = [WeightFormat.of(matrix) for matrix in matrices]
    are_floats = [not format.group_size or format.element is FP8 for format in formats]
    if all(are_floats):
        return None if any(matrix.shape[1] % _FLOAT_MULTIPLE for matrix in matrices) else Form(floats)
    if any(are_floats) or any(format.has_offsets for format in formats):
        return None
    if any(matrix.shape[1] % _INPUT_MULTIPLE for matrix in matrices):
        return None
    size = min(format.group_size for format in formats)
    if any(nbits_element(format.element) is INT8 for format in formats):
        return Form(INT8, size, floats)  # whose codes take in any zero points
    return Form(INT4, size, floats, has_zero_points=any(format.has_zero_points for format in formats))


def summed_forms(graph: Graph, weights: Mapping[str, Any], floats: Element, abilities: Abilities) -> dict[str, Form]:
    """TensorRT's forms of the matrices of experts that are summed."""
    names = (projection.matrix for projection in MixtureFinder(graph, weights).last_projections().values())
    return {name: tensorrt_form(weights[name], floats, abilities, is_summed=True) for name in names}


def fused_mixtures(bundle: Bundle, floats: Element) -> list[Mixture]:
    found = (MixtureFinder(graph, bundle.weights).mixtures(floats) for graph in bundle.graphs.values())
    return [mixture for each in found for mixture in each.values()]
