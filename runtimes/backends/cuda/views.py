"""Values that are some columns of a wider one. They need no copy, and let matmuls with one input run as one."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from edgekit.runtimes.backends.cuda.arguments import STORE
from edgekit.runtimes.backends.cuda.fusion import Matmul, Operation, floats_read_by
from edgekit.runtimes.backends.derived_matrices import KernelWeight
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.shapes import Value


class View(NamedTuple):
    whole: Value
    start: int = 0


def with_views(
    operations: list[Operation], weights: Mapping[str, KernelWeight]
) -> tuple[list[Operation], dict[Value, View]]:
    """Drops the spans that can be views, and stacks the matmuls whose products can."""
    dense: set[Value] = set()  # read by a kernel that takes no stride
    for operation in operations:
        if isinstance(operation, Matmul):
            dense.update([operation.input, *floats_read_by(operation)])
        elif isinstance(operation, Instruction) and operation.kind == "put_out":
            dense.update(operation.inputs)
    views: dict[Value, View] = {}
    siblings: dict[object, list[Matmul]] = defaultdict(list)
    for each in operations:
        if isinstance(each, Instruction) and each.kind == "span" and each.output not in dense:
            views[each.output] = View(each.inputs[0], each.piece)
        elif isinstance(each, Matmul) and _may_stack(each) and each.output not in dense:
            siblings[each.input, WeightFormat.of(weights[each.projections[0].weight])].append(each)
    stacks: dict[Value, Operation] = {}
    for first, *others in (group for group in siblings.values() if len(group) > 1):
        whole, start = Value(f"{first.output.name}/stack", sum(each.output.width for each in (first, *others))), 0
        for each in (first, *others):
            views[each.output], start = View(whole, start), start + each.output.width
        projections = tuple(projection for each in (first, *others) for projection in each.projections)
        stacks[first.output] = replace(first, projections=projections, output=whole)
    kept = []
    for each in operations:
        output = getattr(each, "output", None)
        kept += [stacks[output]] if output in stacks else [] if output in views else [each]
    return kept, {value: _outermost(value, views) for value in views}


def _may_stack(matmul: Matmul) -> bool:
    """An LM head may not, since it would then be held twice."""
    return matmul.epilogue == STORE and not (matmul.addend or matmul.routes or matmul.output.selected)


def _outermost(value: Value, views: dict[Value, View]) -> View:
    if value not in views:
        return View(value)
    whole, start = _outermost(views[value].whole, views)
    return View(whole, start + views[value].start)
