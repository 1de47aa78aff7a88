"""Lowers the LM heads that score only some tokens in full: those in two stages, and those with a shortlist.

Both end in `rescore`, which multiplies only by the tiles whose bits are set for a row. The bits depend on that row's
history alone, so trees stay exact.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from edgekit.runtimes.backends.derived_matrices import KernelWeight, chosen_rows, planes_of
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.backends.spellings import spellings
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.formats import BEST_TILES, HEAD_TILE, WeightFormat
from edgekit.runtimes.ir.shapes import Value, derived_name
from edgekit.runtimes.ir.weights import as_floats

_TILES_IN_A_WORD = 32


def lower_heads(
    instructions: list[Instruction], weights: dict[str, KernelWeight], bundle: Bundle
) -> Iterator[Instruction]:
    """Rewrites those heads, and any embeddings that are tied to them. Adds what they then read to `weights`."""
    uses = Counter(value for step in instructions for value in step.inputs)
    products = {step.output for step in instructions if step.kind == "linear" and uses[step.output] == 1}
    shortlists = {step.inputs[0]: step for step in instructions if step.kind == "shortlist"}
    for step in instructions:
        if step.kind == "shortlist":
            if step.inputs[0] not in products:
                yield Instruction("span", step.output, step.inputs)
        elif step.output in products and step.output in shortlists:
            yield from _shortlisted(step, shortlists[step.output], weights, bundle.tokenizer)
        else:
            yield from _in_stages(step, weights)


def _in_stages(step: Instruction, weights: dict[str, KernelWeight]) -> Iterator[Instruction]:
    if step.kind not in ("linear", "embed") or len(planes := _planes(str(step.weight), weights)) == 1:
        yield step
        return
    upper, lower = (replace(step, output=_part(step.output, name), weight=name, call=None) for name in planes)
    yield upper
    if step.kind == "embed":
        yield from (lower, Instruction("add", step.output, (upper.output, lower.output)))
        return
    yield (asked := Instruction("asked_tiles", _tiles(step.output, "asked")))
    yield (
        best := Instruction("best_tiles", _tiles(step.output, "best"), (upper.output, asked.output), piece=BEST_TILES)
    )
    yield Instruction("rescore", step.output, (*step.inputs, upper.output, best.output), lower.weight, factor=1.0)


def _shortlisted(
    product: Instruction, shortlist: Instruction, weights: dict[str, KernelWeight], tokenizer: Tokenizer
) -> Iterator[Instruction]:
    """The listed tokens' rows are a matrix of their own. Any others are read from the whole head."""
    head, output, listed = str(product.weight), shortlist.output, weights[str(shortlist.weight)]
    assert isinstance(listed, np.ndarray)
    ids = np.unique(np.nan_to_num(as_floats(listed)).clip(0, output.width - 1).astype(np.int64))
    name, places = derived_name(head, "rows", str(shortlist.weight)), np.full(output.width, -1, np.float32)
    places[ids] = np.arange(len(ids))
    weights |= {name: chosen_rows(weights[head], ids), derived_name(name, "places"): places}
    some, so_far = replace(_part(output, "listed"), width=len(ids)), _part(output, "spread")
    yield from _in_stages(Instruction("linear", some, product.inputs, name), weights)
    yield Instruction("spread", so_far, (some,), derived_name(name, "places"))

    @functools.cache
    def tiles_for(token: int) -> tuple[int, ...]:
        return tuple(
            each // HEAD_TILE for each in spellings(tokenizer, token) if each < len(places) and places[each] < 0
        )

    yield (asked := Instruction("asked_tiles", _tiles(output, "asked"), tiles_for=tiles_for))
    for index, plane in enumerate(planes := _planes(head, weights)):
        result = output if plane == planes[-1] else _part(output, plane)
        yield Instruction("rescore", result, (*product.inputs, so_far, asked.output), plane, factor=float(index))
        so_far = result


def _planes(name: str, weights: dict[str, KernelWeight]) -> list[str]:
    """The names of the matrices that add up to this one."""
    if not WeightFormat.of(weights[name]).has_two_stages:
        return [name]
    names = [derived_name(name, plane) for plane in ("upper", "lower")]
    weights.update(zip(names, planes_of(weights[name]), strict=True))
    return names


def _part(value: Value, name: str) -> Value:
    return replace(value, name=f"{value.name}/{name}")


def _tiles(logits: Value, name: str) -> Value:
    """A bit for each tile, in words that take the place of floats."""
    return replace(_part(logits, name), width=-(-logits.width // (HEAD_TILE * _TILES_IN_A_WORD)))
