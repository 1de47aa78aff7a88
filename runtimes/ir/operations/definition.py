"""What the registry holds for one operation."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

Tensor: TypeAlias = Any
"""An array of NumPy, of torch, or of any other library that has the array API."""

Operand = Enum("Operand", "ROWS ALL_ROWS ROWS_OR_VECTOR VECTOR MATRIX CACHE CACHED_ROWS STATE ROUTES")
"""ROWS are fp32 activations, [rows, width], which ALL_ROWS takes only before GatherRows. A VECTOR or MATRIX is a
weight. CACHED_ROWS come from CacheWrite. A STATE is a recurrent cache. ROUTES come from a router."""
ROWS, ALL_ROWS, ROWS_OR_VECTOR, VECTOR, MATRIX, CACHE, CACHED_ROWS, STATE, ROUTES = Operand


class Cost(NamedTuple):
    """What a call does beyond writing its output."""

    launches: int = 0
    """GPU kernels of its own. A cheap operation is fused into a neighbour's."""
    multiplies_matrix: bool = False
    reads_cache: bool = False


@dataclass(frozen=True)
class Operation:
    reference: Callable[..., Tensor]
    """The arithmetic, on the array API. It names the operation, and its int and float parameters are attributes."""
    operands: tuple[Operand | str, ...]
    """A string names an input of the graph."""
    onnx: str
    """The portable body, as an ONNX function in text form, and after it any forms for quantized matrices."""
    width: Callable[..., int]
    """The shape rule. It is called like the reference, with shapes for arrays, and raises ValueError at a mismatch."""
    cost: Cost
    version: int
    """The `edgekit` opset in which it arrived."""

    @cached_property
    def name(self) -> str:
        return self.reference.__name__.title().replace("_", "")

    @cached_property
    def attributes(self) -> dict[str, type]:
        return {name: kind for name, kind in self.reference.__annotations__.items() if kind in (int, float)}


def operation(
    *operands: Operand | str,
    onnx: str,
    width: Callable[..., int] = lambda x, **attributes: int(x.width),
    cost: Cost = Cost(),  # noqa: B008
    version: int = 1,
) -> Callable[[Callable[..., Tensor]], Operation]:
    return lambda reference: Operation(reference, operands, onnx, width, cost, version)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
