"""The launches of a graph's recurrent layers, and their states and logs as kernels/cuda/recurrent.cu lays them out."""

from edgekit.runtimes.backends.cache_layout import CacheLayout
from edgekit.runtimes.backends.cuda import arguments as structs
from edgekit.runtimes.backends.cuda.arena import Arena
from edgekit.runtimes.backends.cuda.arguments import COLUMNS, RECURRENT_THREADS, Results, Source
from edgekit.runtimes.backends.cuda.device import Launch
from edgekit.runtimes.backends.cuda.kernels import RECURRENT, Kernels, blocks_for
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.graph import Graph

_SEGMENTS_AT_ONCE = 4


class RecurrentLayers:
    def __init__(self, arena: Arena, graph: Graph, layout: CacheLayout) -> None:
        self._layout = layout
        heads = (state.shape[0] * state.shape[1] for state in graph.recurrent if len(state.shape) > 2)
        self._arrivals = arena.share(4 * _SEGMENTS_AT_ONCE * max(heads, default=0), "scan arrivals")

    def launch(
        self, kernels: Kernels, layer: Instruction, step: int, sources: list[Source], results: Results
    ) -> Launch:
        """`sources` are the layer's rows and then its vectors."""
        assert layer.state
        layout, name, shape = self._layout, layer.state.name, layer.state.shape
        places = layout.offsets[name], layout.log_start + layout.record_offsets[name], layout.log_stride
        place = structs.StatePlace(step, *(offset // 4 for offset in places))
        if layer.kind == "convolution":
            arguments = structs.ConvolutionArguments(place, sources[0], sources[1].floats, results, layer.piece)
            grid = blocks_for(shape[1], COLUMNS), 1, _SEGMENTS_AT_ONCE
            return Launch(kernels.get(RECURRENT, "convolution"), grid, RECURRENT_THREADS, arguments)
        groups, members, key_size, value_size = shape
        sizes = groups * members, members, key_size, value_size, layer.kind == "delta_net"
        arguments = structs.ScanArguments(
            place, *sources, results, self._arrivals.address, *sizes, layer.factor, layer.cap
        )
        grid = blocks_for(value_size, COLUMNS), groups * members, _SEGMENTS_AT_ONCE
        return Launch(kernels.get(RECURRENT, "scan"), grid, RECURRENT_THREADS, arguments)
