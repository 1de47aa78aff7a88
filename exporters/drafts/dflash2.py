"""What DFlash2 adds to DFlash: a dynamic convolution on both sides of each sublayer, and a candidate selector."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.graph_builder import GraphBuilder
from edgekit.exporters.drafts.draft import DraftReader
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.operations.rowwise import MOST_LARGEST

SELECTOR = "candidate_selector"
_MOST_TAPS = 8


def convolve_around(settings: Config, net: GraphBuilder, x: str, module: str) -> tuple[str, Callable[[str], str]]:
    """A sublayer's input, and what to apply to its output. A projection of `x` adjusts both kernels, by groups."""
    taps, group, width = settings.integer("conv_kernel_size", 2), settings.integer("conv_group_size", 16), net.width(x)
    if taps > _MOST_TAPS or width % group:
        raise CheckpointError(f"Its conv_group_size must divide {width}, and conv_kernel_size be at most {_MOST_TAPS}.")
    changes = net.linear(x, f"{module}.kernel_projection", 2 * taps * width // group)

    def convolve(side: int, rows: str) -> str:
        terms: list[str] = []
        for tap in range(side * taps, (side + 1) * taps):
            rows = net.call("PreviousRow", rows) if terms else rows
            base = net.derived(f"{module}.base_kernel", (2, taps, width), width, partial(_row, tap), part=f".{tap}")
            kernel = net.add(net.spread(changes, (tap * width + np.arange(width)) // group), base)
            terms.append(net.call("Multiply", kernel, rows))
        return reduce(net.add, terms)

    return convolve(0, x), partial(convolve, 1)


def selected_logits(reader: DraftReader, settings: Config, unary: Callable[[str], str]) -> str:
    """The best few logits of a row of the block, each plus its token's fit with the token before."""
    net, target, count = reader.net, reader.target, settings.integer("selector_top_k", 16)
    if count > MOST_LARGEST:
        raise CheckpointError(f"Its selector_top_k is {count}, and the limit is {MOST_LARGEST}.")
    reader.checkpoint.rename(lambda name: f"{name}.weight" if name.endswith("_codebook") else name)
    rank, state = reader.checkpoint.shape(f"{SELECTOR}.hidden_projection.weight")[0], net.columns(0, target.hidden)
    before = net.embed(f"{SELECTOR}.predecessor_codebook", target.vocabulary, rank)
    context = net.gather_rows(net.call("Multiply", before, net.linear(state, f"{SELECTOR}.hidden_projection", rank)))
    candidates = net.call("KeepLargest", unary(net.gather_rows(state)), count=count)
    return net.add(candidates, net.linear(context, f"{SELECTOR}.successor_codebook", target.vocabulary))


def _row(index: int, kernels: Array) -> Array:
    row: Array = kernels.reshape(-1, kernels.shape[-1])[index]
    return row
