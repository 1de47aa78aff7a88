"""The native CPU backend. One call into C runs a whole step."""

import ctypes
import time

from edgekit.runtimes.backends.contract import Backend, BackendOptions, Scores, Segment, Sequence
from edgekit.runtimes.backends.cpu.library import CACHE_BLOCK, MAX_ROWS, Machine, NativeSegment
from edgekit.runtimes.backends.cpu.packing import PackedWeights
from edgekit.runtimes.backends.cpu.program import Program, check_limits
from edgekit.runtimes.backends.lowering import lower
from edgekit.runtimes.backends.memory import BANDWIDTH_TEST_BYTES, allocate
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import Graph
from edgekit.runtimes.bundle.manifest import FileRecord, damaged
from edgekit.runtimes.bundle.weights import Array


class CpuSequence(Sequence):
    def __init__(self, backend: "CpuBackend", graph: Graph, program: Program) -> None:
        super().__init__(graph, backend.options.context)
        self._backend = backend
        self._program = program
        self._cache = allocate(-(-self.capacity // CACHE_BLOCK) * program.block_bytes)
        self._parents = (ctypes.c_int32 * self.capacity)()
        self._tokens, self._selected = (ctypes.c_int32 * MAX_ROWS)(), (ctypes.c_int32 * MAX_ROWS)()
        self._addresses = (
            self._cache.ctypes.data,
            *map(ctypes.addressof, (self._tokens, self._parents, self._selected)),
        )

    def describe(self, segment: Segment) -> NativeSegment:
        rows, selected = len(segment.tokens), len(segment.selected)
        self._tokens[:rows] = segment.tokens
        self._parents[: len(self.parents)] = self.parents
        self._selected[:selected] = segment.selected
        return NativeSegment(*self._addresses, len(self.tokens), len(self.parents) - rows, rows, selected)

    def _move(self, path: list[int]) -> None:
        machine, entries = self._backend.machine, self._program.cache_entries
        rows = self._parents  # free until the next run
        rows[: len(path)] = path
        cache = (self._program.block_bytes, self._addresses[0], len(self.tokens))
        start = time.perf_counter()
        machine.library.edgekit_keep(machine.handle, entries, len(entries), *cache, rows, len(path))
        self._backend.busy_seconds += time.perf_counter() - start

    def _memory_of(self, length: int) -> list[Array]:
        return [self._cache[: -(-length // CACHE_BLOCK) * self._program.block_bytes]]


class CpuBackend(Backend):
    name = "cpu"
    max_rows = MAX_ROWS

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        try:
            lowered = {name: lower(graph, bundle.weights) for name, graph in bundle.graphs.items()}
        except ValueError as error:
            raise damaged(bundle.folder, str(error)) from error
        for instructions in lowered.values():
            check_limits(instructions)
        self.machine = Machine(options.threads, options.context)
        self.kernels = self.machine.instruction_set
        self.build = FileRecord.of(self.machine.path).sha256
        self._graphs = bundle.graphs
        self._weights = PackedWeights(bundle, self.machine, options.spill_folder)
        self._programs = {name: Program(instructions, self._weights) for name, instructions in lowered.items()}
        self._segments = (NativeSegment * MAX_ROWS)()

    def new_sequence(self, graph: str) -> Sequence:
        return CpuSequence(self, self._graphs[graph], self._programs[graph])

    def measure_bandwidth(self) -> float:
        block = self._weights.memory
        if block.nbytes < BANDWIDTH_TEST_BYTES:
            block = allocate(BANDWIDTH_TEST_BYTES)
            block[:] = 1
        mebibytes = min(block.nbytes >> 20, 1024)
        times = []
        for prefetch in (0, 1) * 3:
            start = time.perf_counter()
            self.machine.library.edgekit_read(self.machine.handle, block.ctypes.data, mebibytes, prefetch)
            times.append(time.perf_counter() - start)
        return (mebibytes << 20) / min(times)

    def close(self) -> None:
        self.machine.close()

    def _run(self, graph: str, segments: list[Segment]) -> list[Scores]:
        program, machine = self._programs[graph], self.machine
        for index, segment in enumerate(segments):
            assert isinstance(segment.sequence, CpuSequence)
            self._segments[index] = segment.sequence.describe(segment)
        start = time.perf_counter()
        machine.library.edgekit_step(
            machine.handle, program.ops, len(program.ops), self._segments, len(segments), program.block_bytes
        )
        self.busy_seconds += time.perf_counter() - start
        scores, first = [], 0
        for segment in segments:
            rows = slice(first, first + len(segment.selected))
            scores.append(
                Scores(program.candidates[rows].tolist(), program.chances[rows].tolist(), program.logits[rows])
            )
            first = rows.stop
        return scores
