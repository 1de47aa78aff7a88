"""Times each tiling of each shape on the model's own weights, and measures the memory's speed."""

import time
from collections.abc import Iterable

from edgekit.runtimes.backends.cuda.arena import Block
from edgekit.runtimes.backends.cuda.arguments import MatmulArguments, ReadArguments
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.kernels import MEMORY, Kernels
from edgekit.runtimes.backends.cuda.packing import Shape
from edgekit.runtimes.backends.cuda.tilings import Tiling, candidates, default_tiling, splits_for

_TIMES_L2 = 4  # a step finds none of its weights in L2, so a timing reads this many times what L2 holds
_MOST_REPEATS = 5
_SECONDS = 0.05


class Tuning:
    """The chosen tiling for each shape and bucket of rows, by names that a profile stores."""

    def __init__(self, processors: int, choices: dict[str, str]) -> None:
        self._processors = processors
        self._choices = choices

    def tiling(self, shape: Shape, rows: int) -> Tiling:
        for tiling in candidates(shape.format, splits_for(shape, self._processors), rows):
            if str(tiling) == self._choices.get(case_name(shape, rows)):
                return tiling
        return default_tiling(shape, self._processors, rows)


def case_name(shape: Shape, rows: int) -> str:
    (bits, group_size, shifted), tiles, chunks = shape
    return f"{tiles * 16} x {chunks * 64}, {bits} bits{' shifted' * shifted}, group {group_size}, {rows} rows"


def fastest_tiling(kernels: Kernels, shape: Shape, rows: int, matmuls: list[MatmulArguments]) -> Tiling:
    """`matmuls` are the model's of this shape. They run without their epilogues, and so write nothing."""
    size = shape.tiles * shape.chunks * shape.format.bits * 128
    sample = [
        MatmulArguments(matmul.matrix, matmul.operand, matmul.rows, splits=matmul.splits)
        for matmul in matmuls[: 1 + _TIMES_L2 * kernels.device.gpu.l2_bytes // size]
    ]
    tilings = candidates(shape.format, sample[0].splits, rows)
    runs = [[tiling.launch(kernels, shape, rows, arguments) for arguments in sample] for tiling in tilings]
    seconds = time_runs(kernels.device, runs)
    return tilings[seconds.index(min(seconds))]


def measure_bandwidth(kernels: Kernels, weights: list[Block]) -> float:
    device = kernels.device
    least = _TIMES_L2 * device.gpu.l2_bytes
    blocks = weights if sum(block.size for block in weights) >= least else [Block(least, device.allocate(least))]
    function, grid = kernels.get(MEMORY, "read_memory"), (8 * device.gpu.processors, 1, 1)
    graph = [Launch(function, grid, 256, ReadArguments(block.address, block.size // 16)) for block in blocks]
    (seconds,) = time_runs(device, [graph])
    if blocks is not weights:
        device.free(blocks[0].address)
    return sum(block.size for block in blocks) / seconds


def time_runs(device: Device, runs: Iterable[list[Launch]]) -> list[float]:
    """The best time of each. Repeats are interleaved, because a GPU's clock rises while it works."""
    graphs = [device.capture(launches) for launches in runs]
    best = [float("inf")] * len(graphs)
    began = time.perf_counter()
    for repeat in range(_MOST_REPEATS):
        if repeat >= 2 and time.perf_counter() - began > _SECONDS * len(graphs):
            break
        for index, graph in enumerate(graphs):
            start = time.perf_counter()
            device.start(graph)
            device.wait()
            best[index] = min(best[index], time.perf_counter() - start)
    for graph in graphs:
        device.discard(graph)
    return best
