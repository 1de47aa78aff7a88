"""Launches the kernel that chooses the tiles for the second stage of an LM head."""

from edgekit.runtimes.backends.cuda.activations import Activations, most_rows
from edgekit.runtimes.backends.cuda.arena import Arena
from edgekit.runtimes.backends.cuda.arguments import SLICE_TILES, BestTilesArguments
from edgekit.runtimes.backends.cuda.device import Launch
from edgekit.runtimes.backends.cuda.kernels import BEST_TILES, Kernels, blocks_for
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.formats import HEAD_TILE


class BestTiles:
    def __init__(self, arena: Arena, instruction: Instruction) -> None:
        self._instruction, rows = instruction, most_rows(instruction.output)
        self._tiles = blocks_for(instruction.inputs[0].width, HEAD_TILE)
        self._keys, self._arrivals = arena.share(4 * rows * self._tiles, "keys"), arena.share(4 * rows, "arrivals")

    def launch(self, kernels: Kernels, activations: Activations, count_address: int, rows: int) -> Launch:
        step = self._instruction
        values = map(activations.floats, (*step.inputs, step.output))
        scratch = self._keys.address, self._arrivals.address
        arguments = BestTilesArguments(count_address, *values, *scratch, step.inputs[0].width, step.piece)
        return Launch(kernels.get(BEST_TILES), (rows, blocks_for(self._tiles, SLICE_TILES), 1), SLICE_TILES, arguments)
