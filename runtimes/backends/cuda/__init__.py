"""The CUDA backend. One graph launch runs a whole step."""

import itertools
import time
from array import array
from bisect import bisect_left
from typing import Any

from edgekit.errors import BackendError
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.backends.contract import Backend, BackendOptions, Scores, Segment, Sequence
from edgekit.runtimes.backends.cuda.activations import MAX_ROWS, ROW_BUCKETS, SELECTED_BUCKETS
from edgekit.runtimes.backends.cuda.arena import Arena
from edgekit.runtimes.backends.cuda.arguments import MAX_SELECTED
from edgekit.runtimes.backends.cuda.choosing import DeviceLogits
from edgekit.runtimes.backends.cuda.compiler import Compiler
from edgekit.runtimes.backends.cuda.device import Device
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.fusion import fuse
from edgekit.runtimes.backends.cuda.gpu import find_gpu
from edgekit.runtimes.backends.cuda.kernels import Kernels
from edgekit.runtimes.backends.cuda.packing import PackedWeights
from edgekit.runtimes.backends.cuda.program import Program
from edgekit.runtimes.backends.cuda.sequence import CudaSequence, CudaStates, bytes_per_token
from edgekit.runtimes.backends.cuda.step import Step
from edgekit.runtimes.backends.cuda.tuning import Tuning, case_name, fastest_tiling, measure_bandwidth
from edgekit.runtimes.backends.lowering import lower_bundle
from edgekit.runtimes.backends.memory import check_gpu_fit
from edgekit.runtimes.backends.states import States
from edgekit.runtimes.bundle import Bundle

_OLDEST = (8, 0)
_DRIVER_BYTES = 64 << 20
"""An allowance for kernels, graphs and the driver's rounding. The context is made before memory is counted."""
_BUCKET_OF = [0, *(ROW_BUCKETS[bisect_left(ROW_BUCKETS, rows)] for rows in range(1, MAX_ROWS + 1))]


class CudaBackend(Backend):
    name = "cuda"
    max_rows = MAX_ROWS
    max_selected = MAX_SELECTED
    uses_gpu = shares_passes = quantizes_caches = True

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        driver = Driver()
        gpu = find_gpu(driver, options.gpu or 0)
        if gpu.capability < _OLDEST:
            raise BackendError(
                "The {} has compute capability {}.{}, and the cuda backend needs 8.0 (RTX 30 or Jetson Orin) or later. "
                "Use the ort-cuda backend: `edgekit doctor` says how to install it.".format(gpu.name, *gpu.capability)
            )
        compiler = self._compiler = Compiler(gpu.architecture, driver.commands.nvrtc, on_jetson=gpu.shares_memory)
        driver.check_runs("NVRTC", compiler.version[0], driver.commands.nvrtc)
        self.device_name = gpu.description
        self.kernels = f"{gpu.architecture}, {compiler.name}"
        self.build = fingerprint(compiler.build, driver.version)
        self._tuning = Tuning(gpu.processors, {})
        self._captured: dict[tuple[str, int, int], Any] = {}
        self.device = Device(driver, gpu)
        self.library = Kernels(self.device, compiler)
        try:
            with self.device:
                self._load(bundle)
        except BaseException:
            self.close()
            raise

    def new_states(self, rows: int, width: int) -> States:
        return CudaStates(self.device, rows, width)

    def tune(self) -> dict[str, str]:
        choices = {}
        with self.device as device:
            for program in self.programs.values():
                for (shape, selected), matmuls in program.matmuls().items():
                    for rows in SELECTED_BUCKETS if selected else ROW_BUCKETS:
                        if case_name(shape, rows) in choices:
                            continue
                        self.step.send_words(array("I", [rows, rows]))
                        device.wait()
                        choices[case_name(shape, rows)] = str(fastest_tiling(self.library, shape, rows, matmuls))
        return choices

    def use_tuning(self, tuning: dict[str, str]) -> None:
        """Also builds the graphs that decoding uses, so that no request waits for a compiler."""
        self._tuning = Tuning(self.device.gpu.processors, tuning)
        with self.device as device:
            while self._captured:
                device.discard(self._captured.popitem()[1])
            for name in self.programs:
                for rows in ROW_BUCKETS:
                    for selected in (ROW_BUCKETS[0], rows if rows in SELECTED_BUCKETS else 0):
                        self._graph(name, rows, selected)

    def compile_all(self) -> None:
        with self.device:
            for name, rows, selected in itertools.product(self.programs, ROW_BUCKETS, (0, *SELECTED_BUCKETS)):
                if selected <= rows:
                    self._graph(name, rows, selected)
        self._compiler.note_complete()

    def measure_bandwidth(self) -> float:
        with self.device:
            return measure_bandwidth(self.library, self._weights.arena.slabs)

    def close(self) -> None:
        self.device.close()

    def _load(self, bundle: Bundle) -> None:
        self._weights, scratch = PackedWeights(bundle), Arena()
        self.step = Step(scratch)
        self.programs = {
            name: Program(
                self.graphs[name], fuse(lowered, bundle.weights), self._weights, scratch, self.step, self.library
            )
            for name, lowered in lower_bundle(bundle).items()
        }
        per_token = sum(map(bytes_per_token, bundle.cache_holders))
        self.room = check_gpu_fit(
            self.options, self.device, self._weights.arena.size, per_token, scratch.size + _DRIVER_BYTES
        )

        self._weights.arena.allocate(self.device)
        scratch.allocate(self.device)
        self.step.attach(self.device)
        self._weights.upload(self.library)
        self._logits = {
            name: DeviceLogits(self.device, program.logits, self.graphs[name].vocabulary)
            for name, program in self.programs.items()
        }

    def _new_sequence(self, graph: str, capacity: int) -> Sequence:
        return CudaSequence(self.library, self.graphs[graph], capacity)

    def _graph(self, name: str, rows: int, selected: int) -> Any:
        key = name, rows, selected
        if key not in self._captured:
            self._captured[key] = self.device.capture(self.programs[name].launches(rows, selected, self._tuning))
        return self._captured[key]

    def _run(self, graph: str, segments: list[Segment]) -> list[Scores]:
        rows = selected = 0
        for segment in segments:
            rows += len(segment.tokens)
            selected += len(segment.selected)
        with self.device as device:
            captured = self._graph(graph, _BUCKET_OF[rows], _BUCKET_OF[selected])
            try:
                self.step.send(segments, rows)
                start = time.perf_counter()
                device.start(captured)
            finally:  # whatever happens, the table must have left before the next is written
                device.wait()
            self.busy_seconds += time.perf_counter() - start
        return self.step.receive(segments, self._logits[graph])
