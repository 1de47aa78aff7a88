"""The form in which each library holds a matrix, and what that costs. None has a code rounded again."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.widening import nbits_element
from edgekit.runtimes.ir.elements import FP4, FP8, FP16, FP32, INT4, INT8, Element
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import Experts, Graph
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats
from edgekit.runtimes.option_checks import format_size

Abilities: TypeAlias = frozenset[str]
"""What only some GPUs or versions of TensorRT take."""
SMALL_GROUPS, HAS_FP8, HAS_FP4 = "groups under 64", "FP8", "FP4"
ALL_ABILITIES = frozenset((SMALL_GROUPS, HAS_FP8, HAS_FP4))

_ORT_CUDA_GROUP = 32  # what its tensor-core kernels take
_LEAST_TENSORRT_GROUP = 64
_MOST_PLANES = 2  # four are no smaller than fp16
_LEAST_NOTED_GROWTH = 1.15

log = logging.getLogger("edgekit")


class Form(NamedTuple):
    """Matrices that read one input and have one form are multiplied as one."""

    element: Element
    group_size: int = 0
    """0 for floats, and for one scale a row."""
    scale_type: Element = FP16
    digits: int = 1
    """TensorRT's only integers in groups are INT4. Wider ones are two signed digits, each in a plane of its own."""
    turns: int = 1
    """The matrix's groups within one of these. Each has a plane of its own, which is zero in the others' places."""
    offset_type: Element | None = None
    """That of a second product, which has one input for each of the matrix's groups."""
    has_zero_points: bool = False
    tensor_scale: float = 0.0
    """NVFP4's, of which TensorRT wants one for a product."""

    @property
    def planes(self) -> int:
        return self.digits * self.turns

    def count_bytes(self, weight: Any) -> int:
        group_bits = self.scale_type.bits + self.element.bits * self.has_zero_points
        bits = self.planes * (self.element.bits + (group_bits / self.group_size if self.group_size else 0))
        if self.offset_type:
            bits += self.offset_type.bits / WeightFormat.of(weight).group_size
        return int(math.prod(weight.shape) * bits / 8)


def float_type(bundle: Bundle) -> Element:
    """The type in which the libraries on a GPU multiply: that of the KV cache."""
    return bundle.target.caches[0].element


def ort_cpu_form(weight: Weight) -> Form:
    format = WeightFormat.of(weight)
    if not format.group_size or format.element is FP8:
        return Form(FP32)
    return _nbits_form(format, format.group_size, FP32)


def ort_cuda_form(weight: Weight, floats: Element) -> Form:
    """Larger groups repeat their scales."""
    format = WeightFormat.of(weight)
    if not format.group_size or format.element is FP8:
        return Form(floats)
    return _nbits_form(format, min(format.group_size, _ORT_CUDA_GROUP), floats)


def _nbits_form(format: WeightFormat, group_size: int, scale_type: Element) -> Form:
    form = Form(nbits_element(format.element), group_size, scale_type, has_zero_points=format.has_zero_points)
    return form._replace(offset_type=FP32 if format.has_offsets else None)


def tensorrt_form(weight: Any, floats: Element, abilities: Abilities, is_summed: bool = False) -> Form:
    """A weight that has only a shape and a format counts as quantized for TensorRT, with positive scales.

    Experts that are summed lie side by side, so that a row has many scales.
    """
    format, matrix = WeightFormat.of(weight), weight if isinstance(weight, QuantizedMatrix) else None
    if not format.group_size:
        return Form(floats)
    element, group = format.element, format.group_size
    scales = matrix.float_scales if matrix else np.ones((1, 1))
    if element is FP8:
        by_row = matrix and (scales == scales[:, :1]).all()
        return Form(FP8, 0 if by_row else group, FP32) if HAS_FP8 in abilities else Form(floats)
    if format.scale_type is FP8 and HAS_FP4 in abilities:
        return Form(FP4, group, FP8, tensor_scale=float(scales[0, 0]))
    if element is INT8 and not is_summed and (scales == scales[:, :1]).all() and (scales >= 0).all():
        return Form(INT8)
    size = group if SMALL_GROUPS in abilities else max(group, _LEAST_TENSORRT_GROUP)
    form = Form(INT4, size, floats, nbits_element(element).bits // INT4.bits, size // group)
    if form.planes > _MOST_PLANES or weight.shape[1] % size:
        return Form(floats)
    if format.has_zero_points or format.has_offsets:
        return form._replace(offset_type=FP32)
    is_shifted = form.digits > 1 and element.integers[0].min() < -most_in_digits(form.digits)
    is_shifted |= element is INT4 and (as_floats(matrix.scales if matrix else scales) < 0).any()
    return form._replace(offset_type=floats if is_shifted else None)


def gathering_rows(experts: Experts, form: Form) -> int:
    """How many rows of a run in TensorRT read their own experts, or 0 for all.

    More would read more than all experts are. But a matmul by small floats would dequantize them all at every step.
    """
    return 0 if form.element in (FP4, FP8) else experts.total // experts.chosen


def router_forms(graph: Graph) -> dict[str, Form]:
    """Rounding a router's logits would change a token's experts."""
    return dict.fromkeys(graph.router_matrices, Form(FP32))


def most_in_digits(digits: int) -> int:
    """The largest number that so many signed digits of INT4 hold."""
    return sum((INT4.middle - 1) << INT4.bits * place for place in range(digits))


def abilities_of(capability: tuple[int, ...]) -> Abilities:
    """The most that TensorRT may take on a GPU of this compute capability."""
    least = {SMALL_GROUPS: (), HAS_FP8: (8, 9), HAS_FP4: (10, 0)}
    return frozenset(name for name in least if capability >= least[name])


def abilities_used(bundle: Bundle, abilities: Abilities) -> Abilities:
    forms = {tensorrt_form(matrix, FP16, abilities) for matrix in matrices_of(bundle).values()}
    names = {FP8: HAS_FP8, FP4: HAS_FP4}
    small = (form.element is INT4 and form.group_size < _LEAST_TENSORRT_GROUP for form in forms)
    return frozenset([names[form.element] for form in forms if form.element in names] + [SMALL_GROUPS] * any(small))


def held_bytes(bundle: Bundle, form_of: Callable[[Weight], Form], fused: Mapping[str, Form] | None = None) -> int:
    """The size of the matrices in a library, where each graph holds its own copy of shared ones.

    `fused` has the forms of those that depend on the rest of their mixture.
    """
    own = {name: form for graph in bundle.graphs.values() for name, form in router_forms(graph).items()}
    own |= fused or {}
    sizes = {name: (own.get(name) or form_of(x)).count_bytes(x) for name, x in matrices_of(bundle).items()}
    return sum(sizes[name] for graph in bundle.graphs.values() for name in graph.matrices)


def report_widening(
    bundle: Bundle,
    library: str,
    form_of: Callable[[Weight], Form],
    level: int = logging.WARNING,
    fused: Mapping[str, Form] | None = None,
) -> None:
    """Names the formats that take notably more memory in this library, and so more time."""
    stored, held = Counter[WeightFormat](), Counter[WeightFormat]()
    for name, matrix in matrices_of(bundle).items():
        if isinstance(matrix, QuantizedMatrix):
            stored[matrix.format] += matrix.nbytes
            held[matrix.format] += ((fused or {}).get(name) or form_of(matrix)).count_bytes(matrix)
    if grown := [format for format in stored if held[format] > _LEAST_NOTED_GROWTH * stored[format]]:
        sizes = format_size(held.total()), format_size(stored.total())
        message = "%s lacks these formats, and gets their values in wider ones: %s. The matrices take %s, not %s."
        log.log(level, message, library, "; ".join(sorted(map(str, grown))), *sizes)


def matrices_of(bundle: Bundle) -> dict[str, Weight]:
    return {name: bundle.weights[name] for graph in bundle.graphs.values() for name in graph.matrices}
