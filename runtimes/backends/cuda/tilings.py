"""The tilings of a matmul. All give the same bits, so the autotuner may choose the fastest."""

import math
from typing import NamedTuple

from edgekit.runtimes.backends.cuda.arguments import CHUNK, TASK_SLOTS, MatmulArguments
from edgekit.runtimes.backends.cuda.compiler import Variant
from edgekit.runtimes.backends.cuda.device import MAX_SHARED_BYTES, Launch
from edgekit.runtimes.backends.cuda.kernels import Kernels, blocks_for
from edgekit.runtimes.backends.cuda.matrix_layout import Shape, chunk_words, format_defines
from edgekit.runtimes.backends.cuda.tasks import most_tasks
from edgekit.runtimes.ir.formats import UNIT, WeightFormat

_MOST_WARPS = 16
_BUSY_WARPS = 20
"""The warps that an SM needs for enough loads in flight to saturate memory."""
_STAGES = 4


class Tiling(NamedTuple):
    form: str
    """`split` or `staged`, as the kernels' files are named."""
    across: int
    """Warps side by side in a block."""
    tiles: int
    """Tiles of 16 outputs for each warp."""
    tokens: int
    for_experts: bool = False

    def __str__(self) -> str:
        return f"{self.form}, {self.across} x {self.tiles * 16} outputs, {self.tokens} tokens"

    def variant(self, form: WeightFormat) -> Variant:
        limits = {"WARPS": self.across, "STAGES": _STAGES}
        if self.form == "split":
            limits = {"MOST_WARPS": _most_warps(form, self.tiles, self.tokens, self.for_experts)}
        shape = {"TILES": self.tiles, "TOKEN_TILES": self.tokens // 8, "EXPERTS": int(self.for_experts)}
        return Variant.of(f"matmul_{self.form}.cu", **format_defines(form), **shape, **limits)

    def layers(self, splits: int) -> int:
        return splits if self.form == "split" else 1

    def blocks(self, shape: Shape, rows: int) -> tuple[int, int, int]:
        outputs = blocks_for(shape.own_tiles, self.across * self.tiles)
        if shape.experts:
            return outputs, most_tasks(shape.experts, rows), 1
        return blocks_for(rows, self.tokens), outputs, 1

    def shared_bytes(self, form: WeightFormat, splits: int) -> int:
        sums = self.layers(splits) * self.tokens * (self.across * self.tiles * 8 + 2) * 8
        stage = self.tokens * 128 + self.across * self.tiles * (3 * form.bits + chunk_words(form)) * 32
        return max(sums, _STAGES * stage if self.form == "staged" else 0)

    def launch(self, kernels: Kernels, shape: Shape, rows: int, arguments: MatmulArguments) -> Launch:
        kernel, splits = kernels.get(self.variant(shape.format)), arguments.splits
        threads = 32 * self.across * self.layers(splits)
        return Launch(kernel, self.blocks(shape, rows), threads, arguments, self.shared_bytes(shape.format, splits))


def splits_for(shape: Shape, processors: int) -> int:
    """The split-K factor. It sets the order of summing, so it depends only on matrix and device, and is not tuned."""
    splits = 1
    while (
        splits < _MOST_WARPS and shape.active_tiles * splits < _BUSY_WARPS * processors and 2 * splits <= shape.chunks
    ):
        splits *= 2
    return splits


def candidates(form: WeightFormat, splits: int, rows: int) -> list[Tiling]:
    found = []
    for tiles in (1, 2) if form.group_size else (1,):
        for warps in [warps for warps in (4, 8, _MOST_WARPS) if warps >= splits][:2]:
            fitting = [tokens for tokens in (8, 16, 32) if tokens <= rows and warps <= _most_warps(form, tiles, tokens)]
            found += [Tiling("split", warps // splits, tiles, tokens) for tokens in fitting[-1:]]
    if rows > 8:
        most = 64 if form.group_size % CHUNK == 0 else 32  # smaller groups need registers for more scales and sums
        found += [Tiling("staged", warps, 2, min(rows, most)) for warps in (4, 8)]
        if rows == 16:
            found.append(Tiling("staged", 4, 4, rows))
        elif rows >= 64 > most:
            found.append(Tiling("staged", 8, 1, 64))
    return [tiling for tiling in found if tiling.shared_bytes(form, splits) < MAX_SHARED_BYTES]


def expert_candidates(form: WeightFormat, splits: int, rows: int) -> list[Tiling]:
    """Those whose block takes a whole task, so that its expert is read once."""
    tokens = min(rows, TASK_SLOTS)
    return [
        each._replace(for_experts=True)
        for each in candidates(form, splits, tokens)
        if each.tokens == tokens and each.across * each.layers(splits) <= _most_warps(form, each.tiles, tokens, True)
    ]


def tilings_for(shape: Shape, processors: int, rows: int) -> list[Tiling]:
    return (expert_candidates if shape.experts else candidates)(shape.format, splits_for(shape, processors), rows)


def default_tiling(shape: Shape, processors: int, rows: int) -> Tiling:
    """The tiling before autotuning: the widest sharing of activations that still gives every SM a block."""
    found = tilings_for(shape, processors, rows)
    filling = [tiling for tiling in found if math.prod(tiling.blocks(shape, rows)) >= processors]
    return max(filling, key=lambda tiling: (tiling.form == "staged", tiling.tiles), default=found[0])


def rescoring_tiling(shape: Shape, processors: int, rows: int) -> Tiling:
    """A warp has one tile, which it skips unless a row asks for it. The time depends on the text, so is not tuned."""
    return tilings_for(shape, processors, rows)[0]


def _most_warps(form: WeightFormat, tiles: int, tokens: int, for_experts: bool = False) -> int:
    """In a block of the split form. With 16 a thread has 128 registers, which are too few for the largest tilings."""
    is_bulky = form.group_size < (CHUNK if for_experts else UNIT) or chunk_words(form) > form.bits + 2
    return _MOST_WARPS if tiles * max(tokens, 16) <= (16 if is_bulky else 32) else _MOST_WARPS // 2
