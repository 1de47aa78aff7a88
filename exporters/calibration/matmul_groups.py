"""A block's matrices, grouped by the input that they share. A mixture of experts has several such inputs."""

from collections.abc import Sequence
from typing import NamedTuple

from edgekit.runtimes.ir.graph import Call
from edgekit.runtimes.ir.operations.experts import expert_linear

_PROJECTING = ("Norm", "Linear", "Add")


class MatmulGroup(NamedTuple):
    matrices: tuple[str, ...]
    input: str
    is_inner: bool
    """Whether the input comes from an activation or from the experts, and is not a view of the residual stream."""
    routes: str = ""
    """The router's output, if the matrices hold routed experts."""
    experts: int = 0


def matmul_groups(calls: Sequence[Call]) -> list[MatmulGroup]:
    """In the order of the calls. Routed experts are apart from other matrices with the same input."""
    makers, groups = {call.output: call.function for call in calls}, dict[tuple[str, str], MatmulGroup]()
    for call in (call for call in calls if call.operation.cost.multiplies_matrix):
        x, routes = call.inputs[0], call.inputs[2] if call.function == expert_linear.name else ""
        empty = MatmulGroup((), x, makers.get(x) not in _PROJECTING, routes, int(call.attributes.get("experts", 0)))
        group = groups.get((x, routes), empty)
        groups[x, routes] = group._replace(matrices=(*group.matrices, call.inputs[1]))
    return list(groups.values())
