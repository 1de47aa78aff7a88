"""Adds the steps that only the C kernels need, and groups all into stages between barriers."""

from dataclasses import replace

from edgekit.runtimes.backends.cpu import library
from edgekit.runtimes.backends.cpu.packed_weights import PackedWeights
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.backends.kernel_headers import CODE_KINDS, OPERATION_NUMBERS
from edgekit.runtimes.ir.shapes import Value

_ROW_KINDS = {kind for kind, number in OPERATION_NUMBERS.items() if number < OPERATION_NUMBERS["linear"]}
_LONGEST_SPAN = 64  # a longer one would overflow AVX2's 16-bit sums
_MATMULS = ("linear", "expert_linear")


def stages_of(instructions: list[Instruction], weights: PackedWeights) -> list[list[Instruction]]:
    return _split_into_stages(_with_groups(_quantize_inputs(instructions, weights)))


def _quantize_inputs(instructions: list[Instruction], weights: PackedWeights) -> list[Instruction]:
    """Quantizes the activations that enter quantized matmuls to INT8, once for all the matmuls that share them."""
    result: list[Instruction] = []
    rounded: dict[Value, Instruction] = {}
    for instruction in instructions:
        matrix = weights.matrices[str(instruction.weight)] if instruction.kind in (*_MATMULS, "rescore") else None
        has_slots = matrix and instruction.inputs[0].width > matrix.inputs
        if matrix and matrix.group and matrix.codes != CODE_KINDS["FP8_CODES"]:
            (x, *others), span = instruction.inputs, min(matrix.group, _LONGEST_SPAN)
            name = f"{x.name}/int8/{span}/{matrix.bits}/{matrix.codes}"
            spans = Value(name, x.width // span * (span + library.SPAN_END_BYTES) // 4, x.selected)
            if spans not in rounded:
                rounded[spans] = Instruction("quantize", spans, (x,), instruction.weight, span)
                # Straight after its input, where it joins that stage or starts the only one between two.
                made_at = next((i for i in reversed(range(len(result))) if result[i].output == x), len(result))
                result.insert(made_at + 1, rounded[spans])
            instruction = replace(instruction, inputs=(spans, *others), piece=span)
        elif matrix:
            instruction = replace(instruction, piece=0)
        if instruction.kind == "expert_linear":  # its window is the bytes from one slot's inputs to the next
            x, routes = instruction.inputs
            instruction = replace(instruction, window=4 * x.width // (routes.width // 2) if has_slots else 0)
        result.append(instruction)
    return result


def _with_groups(instructions: list[Instruction]) -> list[Instruction]:
    """Groups a step's slots by expert, once for all the matmuls that share their routes."""
    result: list[Instruction] = []
    made: set[Value] = set()
    for instruction in instructions:
        if instruction.kind == "expert_linear":
            routes = instruction.inputs[1]
            if (groups := Value(f"{routes.name}/groups", 3 * routes.width // 2 + 3)) not in made:
                made.add(groups)
                result.append(Instruction("group_slots", groups, (routes,)))
            instruction = replace(instruction, inputs=(*instruction.inputs, groups))
        result.append(instruction)
    return result


def _split_into_stages(instructions: list[Instruction]) -> list[list[Instruction]]:
    """Groups instructions into stages. Threads meet at a barrier only between stages."""
    stages: list[list[Instruction]] = []
    for instruction in instructions:
        if stages and _can_join(stages[-1], instruction):
            stages[-1].append(instruction)
        else:
            stages.append([instruction])
    return stages


def _can_join(stage: list[Instruction], instruction: Instruction) -> bool:
    first = stage[0]
    if instruction.kind == "previous_row":  # another thread may be making that row
        return False
    if instruction.kind in _ROW_KINDS:  # one thread takes a row through the whole stage
        return first.kind in _ROW_KINDS and first.output.selected == instruction.output.selected
    if instruction.kind in _MATMULS:
        return first.kind in _MATMULS and all(earlier.output not in instruction.inputs for earlier in stage)
    return (first.kind, instruction.kind) == ("write_keys", "write_values")
