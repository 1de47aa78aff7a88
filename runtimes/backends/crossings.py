"""Cuts a step into parts at each change of device. Only the rows between them cross, through one staging buffer."""

from dataclasses import dataclass, field, replace
from itertools import groupby

from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.shapes import Value

SEND, RECEIVE = "send", "receive"


@dataclass
class Cut:
    """A send's or a receive's `piece` is where its value starts in the staging buffer, in floats for each row."""

    gpu: list[Instruction] = field(default_factory=list)
    """The last send before a part has that part's number, counted from 1, as its `window`."""
    parts: list[list[Instruction]] = field(default_factory=list)
    """The CPU's."""
    staging_width: int = 0


def cut(instructions: list[Instruction], on_host: set[str]) -> Cut:
    """`on_host` names the outputs of the CPU's instructions. The GPU receives as late as it can, to work meanwhile."""
    result, used = Cut(), 0
    wanted = {value for step in instructions if step.output.name not in on_host for value in step.inputs}
    on_both: set[Value] = set()
    waiting: list[Instruction] = []

    def crossing(value: Value) -> tuple[Instruction, Instruction]:
        nonlocal used
        start, used = used, used + value.width
        result.staging_width = max(result.staging_width, used)
        on_both.add(value)
        sent = Value(f"{value.name}/sent", value.width)
        return Instruction(SEND, sent, (value,), piece=start), Instruction(RECEIVE, value, piece=start)

    def receive() -> None:
        result.gpu += waiting
        waiting.clear()

    in_order = sorted(instructions, key=lambda step: step.kind != "angles") if on_host else instructions
    for is_host, run in groupby(in_order, key=lambda step: step.output.name in on_host):
        steps = list(run)
        if not is_host:
            for step in steps:
                if any(each.output in step.inputs for each in waiting):
                    receive()
                result.gpu.append(step)
            continue
        inputs = dict.fromkeys(value for step in steps for value in step.inputs)
        if lacking := [value for value in inputs if value.name not in on_host and value not in on_both]:
            receive()  # before the buffer is used again
            used = 0
            sends, receives = zip(*map(crossing, lacking), strict=True)
            result.gpu += [*sends[:-1], replace(sends[-1], window=len(result.parts) + 1)]
            result.parts.append(list(receives))
        for step in steps:
            result.parts[-1].append(step)
            if step.output in wanted:
                send, arrival = crossing(step.output)
                result.parts[-1].append(send)
                waiting.append(arrival)
    return result
