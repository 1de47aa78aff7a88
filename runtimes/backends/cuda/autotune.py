"""Autotuning: times each tiling of each matmul shape on the model's own weights. Also measures bandwidth."""

import time

from edgekit.runtimes.backends.cuda.arena import Block
from edgekit.runtimes.backends.cuda.arguments import MatmulArguments, ReadArguments
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.kernels import MEMORY, Kernels
from edgekit.runtimes.backends.cuda.matrix_layout import Shape
from edgekit.runtimes.backends.cuda.tilings import Tiling, default_tiling, tilings_for

FUSED_NORMS = "most rows with norms inside matmuls"
FUSED_ROWS = (1, 2, 4, 8)

_TIMES_L2 = 4  # a step finds none of its weights in L2, so a timing reads this many times what L2 holds
_MOST_REPEATS = 5
_SECONDS = 0.05
_WARM_UP_SECONDS = 0.3


class Tuning:
    """The chosen tiling for each shape and bucket of rows, by names that a profile stores."""

    def __init__(self, processors: int, choices: dict[str, str]) -> None:
        self._processors, self._choices = processors, choices
        self.fused_rows = next((rows for rows in FUSED_ROWS if str(rows) == choices.get(FUSED_NORMS)), 0)

    def tiling(self, shape: Shape, rows: int) -> Tiling:
        for tiling in tilings_for(shape, self._processors, rows):
            if str(tiling) == self._choices.get(case_name(shape, rows)):
                return tiling
        return default_tiling(shape, self._processors, rows)


def case_name(shape: Shape, rows: int) -> str:
    experts = "{1} of {0} experts of ".format(*shape.experts) if shape.experts else ""
    return f"{experts}{shape.own_tiles * 16} x {shape.chunks * 64}, {shape.format}, {rows} rows"


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._warm_up_seconds = _WARM_UP_SECONDS

    def best_times(self, runs: list[list[Launch]]) -> list[float]:
        """Each run's fastest time, from interleaved repeats. The first call warms up, as an idle GPU clocks down."""
        device = self._device
        graphs = [device.capture(launches) for launches in runs]
        spent = sum(device.time_graphs(graphs))  # a graph's first launch also uploads it
        began = time.perf_counter() - spent
        while time.perf_counter() - began < self._warm_up_seconds:
            device.time_graphs(graphs)
        self._warm_up_seconds = 0
        repeats = max(2, min(_MOST_REPEATS, int(_SECONDS * len(graphs) / (spent or 1))))
        best = [min(times) for times in zip(*(device.time_graphs(graphs) for _ in range(repeats)), strict=True)]
        for graph in graphs:
            device.discard(graph)
        return best

    def bandwidth(self, kernels: Kernels, weights: list[Block]) -> float:
        device, least = self._device, _TIMES_L2 * self._device.gpu.l2_bytes
        blocks = weights if sum(block.size for block in weights) >= least else [Block(least, device.allocate(least))]
        kernel, grid = kernels.get(MEMORY, "read_memory"), (8 * device.gpu.processors, 1, 1)
        graph = [Launch(kernel, grid, 256, ReadArguments(block.address, block.size // 16)) for block in blocks]
        (seconds,) = self.best_times([graph])
        if blocks is not weights:
            device.free(blocks[0].address)
        return sum(block.size for block in blocks) / seconds


def trials(kernels: Kernels, shape: Shape, rows: int, matmuls: list[MatmulArguments]) -> dict[Tiling, list[Launch]]:
    """The launches that time each tiling on the model's `matmuls`. They have no epilogues, and so write nothing."""
    size, tasks = sum(shape.part_bytes) * shape.active_tiles // shape.tiles, matmuls[0].tasks
    sample = [
        MatmulArguments(
            *(matmul.matrix, matmul.operand, matmul.rows),
            splits=matmul.splits,
            tasks=tasks,
            expert_tiles=matmul.expert_tiles,
            slot_slabs=matmul.slot_slabs,
        )
        for matmul in matmuls[: 1 + _TIMES_L2 * kernels.device.gpu.l2_bytes // size]
    ]
    return {
        tiling: [tiling.launch(kernels, shape, rows, arguments) for arguments in sample]
        for tiling in tilings_for(shape, kernels.device.gpu.processors, rows)
    }
