"""The interface of a decoder that Optimum has exported. Its nodes are left to ONNX Runtime."""

import math
from typing import Any, NamedTuple

from edgekit.runtimes.ir.cache_kinds import Cache
from edgekit.runtimes.ir.elements import FP16, FP32, Element
from edgekit.runtimes.ir.graph import LOGITS, Graph

TOKENS, MASK, POSITIONS, HAS_PAST = "input_ids", "attention_mask", "position_ids", "use_cache_branch"
_PAST, _PRESENT = "past_key_values", "present"
_DTYPES = {1: FP32, 10: FP16}


class Past(NamedTuple):
    """An input that takes a cache."""

    name: str
    element: Element
    dims: tuple[int, ...]
    axis: int
    """The one that grows with the text."""

    @property
    def present(self) -> str:
        return self.name.replace(_PAST, _PRESENT)

    def shape(self, length: int) -> tuple[int, ...]:
        return (*self.dims[: self.axis], length, *self.dims[self.axis + 1 :])


def read_pasts(model: Any) -> list[Past]:
    """Raises ValueError for a model that cannot be driven."""
    pasts, outputs = [], {value.name for value in model.graph.output}
    for value in model.graph.input:
        if value.name in (TOKENS, MASK, POSITIONS, HAS_PAST):
            continue
        if not value.name.startswith(_PAST):
            raise ValueError(f"it takes the input {value.name}")
        tensor = value.type.tensor_type
        names = [dim.dim_param for dim in tensor.shape.dim]
        axes = [axis for axis, name in enumerate(names) if axis and name]
        if len(axes) != 1 or " x " in names[0] or tensor.elem_type not in _DTYPES:
            raise ValueError(f"its input {value.name} is not a float cache that grows with the text")
        dims = tuple(max(dim.dim_value, 1) for dim in tensor.shape.dim)
        pasts.append(Past(value.name, _DTYPES[tensor.elem_type], dims, axes[0]))
    if not pasts or not outputs >= {LOGITS, *(past.present for past in pasts)}:
        raise ValueError("it does not put out logits and a cache")
    return pasts


def wrapped_graph(model: Any) -> Graph:
    caches = tuple(Cache(past.name, 1, math.prod(past.dims), past.element) for past in read_pasts(model))
    dims = next(value for value in model.graph.output if value.name == LOGITS).type.tensor_type.shape.dim
    if len(dims) != 3 or dims[2].dim_value < 1:
        raise ValueError("its logits are not [batch, tokens, a fixed vocabulary]")
    return Graph((), caches, dims[2].dim_value, dims[2].dim_value)
