"""The CUDA backend. One launch of a CUDA graph runs a whole step."""

import itertools
import os
import time
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edgekit.errors import BackendError
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.backends.contract import Backend, BackendOptions, Segment
from edgekit.runtimes.backends.cuda.activations import BUCKET_OF, MAX_ROWS, ROW_BUCKETS, SELECTED_BUCKETS
from edgekit.runtimes.backends.cuda.arguments import MAX_SELECTED, SLAB, WIDEST_KEY
from edgekit.runtimes.backends.cuda.attention import MAX_HEAD_SIZE, WIDE_HEAD_SIZE
from edgekit.runtimes.backends.cuda.audit import Audit, AuditedSequence, check_choices
from edgekit.runtimes.backends.cuda.autotune import FUSED_NORMS, FUSED_ROWS, Stopwatch, Tuning, case_name, trials
from edgekit.runtimes.backends.cuda.compiler import Compiler
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.gpu import find_gpu
from edgekit.runtimes.backends.cuda.kernels import Kernels
from edgekit.runtimes.backends.cuda.kv_cache import CudaSequence, CudaStates
from edgekit.runtimes.backends.cuda.offload import HostParts, Leg, legs_of
from edgekit.runtimes.backends.cuda.program import Program, Stage
from edgekit.runtimes.backends.cuda.reservation import reserve
from edgekit.runtimes.backends.cuda.sampler import DeviceLogits
from edgekit.runtimes.backends.cuda.self_test import run_every_kernel, run_evictions
from edgekit.runtimes.backends.cuda.tasks import random_tasks
from edgekit.runtimes.backends.encoder_passes import encoder_bytes
from edgekit.runtimes.backends.eviction import PROBES
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.backends.lowering import lower_bundle, unsupported_by_kernels, unsupported_experts
from edgekit.runtimes.backends.native import NativeBackend
from edgekit.runtimes.backends.states import States
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import FP32
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET, VISION, Graph
from edgekit.runtimes.option_checks import check_choice
from edgekit.runtimes.sampling.scores import Scores

_OLDEST = (8, 0)
_DEBUG = "EDGEKIT_CUDA_DEBUG"


class _GraphKey(NamedTuple):
    """The key of a captured CUDA graph."""

    name: str
    rows: int
    selected: int
    fuses_norms: bool = False
    only_caches: bool = False
    is_probe: bool = False


_PROBING = _GraphKey(TARGET, BUCKET_OF[PROBES], 0, is_probe=True)


class CudaBackend(NativeBackend):
    name = "cuda"
    max_rows = MAX_ROWS
    max_selected = MAX_SELECTED
    run_sizes = SELECTED_BUCKETS
    row_divergence = 0.1
    uses_gpu = shares_passes = changes_caches = offloads = True

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        debug = os.environ.get(_DEBUG) or "0"
        check_choice(_DEBUG, debug, ["0", "1", "faults"])
        self.is_debugging = debug != "0"
        driver = Driver()  # first, since a missing driver matters more than anything about the model
        super().__init__(bundle, options)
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
        self.tuning = Tuning(gpu.processors, {})
        self._captured: dict[_GraphKey, list[Leg]] = {}
        self.host: HostParts | None = None
        self.device = Device(driver, gpu, single_steps=self.is_debugging)
        self.library = Kernels(self.device, compiler)
        self._audit = Audit(self.device, is_complete=True) if debug == "1" else None
        with self.closed_on_failure(), self.device:
            self._load(self.as_run, encoder_bytes(bundle.graphs, bundle.weights, bundle.most_patches))

    @classmethod
    def unsupported(cls, graph: Graph, weights: Mapping[str, Any]) -> str | None:
        used = (weights[name] for call in graph.calls for name in call.inputs if name in weights)
        if any(len(weight.shape) == 2 and WeightFormat.of(weight).element is FP32 for weight in used):
            return "multiplies in fp16, so it does not run fp32 weights: export with `--quant fp16`"
        usual = tuple(cache for cache in graph.caches if cache.head_size != WIDE_HEAD_SIZE)
        by_kernels = unsupported_by_kernels(replace(graph, caches=usual), 8, MAX_HEAD_SIZE, WIDEST_KEY)
        return by_kernels or unsupported_experts(graph, weights, SLAB)

    def new_states(self, rows: int, width: int) -> States:
        return CudaStates(self.device, rows, width)

    def tune(self) -> dict[str, str]:
        cases = {
            case_name(shape, rows): (rows, trials(self.library, shape, rows, matmuls), shape.experts, matmuls[0].tasks)
            for program in reversed(self.programs.values())
            for (shape, selected), matmuls in program.matmuls().items()
            for rows in (SELECTED_BUCKETS if selected else ROW_BUCKETS)
        }
        choices, stopwatch = {}, Stopwatch(self.device)
        with self.device as device:
            usual = [launch for graph in self._usual_graphs() for launch in self._launches(graph)]
            self.library.prepare([*usual, *(run[0] for _, runs, *_ in cases.values() for run in runs.values())])
            for name, (rows, runs, experts, tasks) in cases.items():
                if experts:
                    device.upload(tasks, random_tasks(experts, rows))
                self.step.send_words(array("I", [rows, rows]))
                device.wait()
                seconds = stopwatch.best_times(list(runs.values()))
                choices[name] = str(list(runs)[seconds.index(min(seconds))])
            fused_rows = self._fused_rows(Tuning(device.gpu.processors, choices), stopwatch)
        return choices | {FUSED_NORMS: str(fused_rows)}

    def use_tuning(self, tuning: dict[str, str]) -> None:
        """Also captures the CUDA graphs that decoding uses, so that no request waits for a compiler."""
        self.tuning = Tuning(self.device.gpu.processors, tuning)
        with self.device as device:
            while self._captured:
                for before, _, beside in self._captured.popitem()[1]:
                    for graph in (each for each in (before, beside) if each is not None):
                        device.discard(graph)
            self._capture(self._usual_graphs())

    def compile_all(self) -> None:
        sizes = itertools.product(self.programs, ROW_BUCKETS, (0, *SELECTED_BUCKETS))
        with self.device:
            self._capture(
                [key for name, rows, chosen in sizes if chosen <= rows for key in self._keys(name, rows, chosen)]
            )
        self._compiler.note_complete()

    def check_kernels(self) -> None:
        usual, self._audit = self._audit, Audit(self.device, is_complete=False)
        try:
            for name, program in self.programs.items():
                run_every_kernel(self, self.device, name, program.attention.full_length, self.tuning.fused_rows)
            run_evictions(self, self.device)
        finally:
            self._audit = usual

    def measure_bandwidth(self) -> float:
        with self.device:
            return Stopwatch(self.device).bandwidth(self.library, self._weights.arena.slabs)

    def close(self) -> None:
        self.device.close()
        if self.host:
            self.host.close()

    def _load(self, bundle: Bundle, encoding: int) -> None:
        lowered = lower_bundle(bundle)
        reserved, self.room = reserve(bundle, lowered, self.library, self.options, encoding)
        self._weights, self.step, self.programs = reserved.weights, reserved.step, reserved.programs
        self.placement, self.skimmed_heads = reserved.placement, lowered.skimmed_heads
        if self.placement:
            self.host = HostParts(bundle, lowered, reserved.cuts, reserved.share, self.options)
            self.room = self.host.within(self.room)
            self.kernels += f", offload {self.placement} on {self.host.machine.instruction_set}"
            self.build = fingerprint(self.build, self.host.build)
        if self.placement or bundle.target.expert_matrices:  # INT8 activations, or another choice at a near-tie
            self.row_divergence = Backend.row_divergence
        self._weights.arena.allocate(self.device)
        reserved.scratch.allocate(self.device)
        routers = max(len(program.routers) for program in self.programs.values())
        self.step.attach(self.device, routers, max(each.staging_width for each in reserved.cuts.values()))
        self._weights.upload(self.library)
        if self.host:
            self.host.load(bundle, self.step)
        self._logits = {
            name: DeviceLogits(self.device, program.logits, self.graphs[name].vocabulary)
            for name, program in self.programs.items()
        }

    def _new_sequence(self, graph: str, capacity: int) -> Sequence:
        kind = AuditedSequence if self._audit else CudaSequence
        on_host = self.host.new_cache(self.graphs[graph], capacity) if self.host else None
        program = self.programs[graph]
        sides = program.graph, program.attention.importance.address
        return kind(self.library, self.graphs[graph], capacity, program.layout, on_host, *sides)

    def _fused_rows(self, tuning: Tuning, stopwatch: Stopwatch) -> int:
        """The most rows for which a norm is faster fused into its matmul, where one thread block does all rows."""
        steps = [self.programs[TARGET].launches(ROW_BUCKETS[0], 0, tuning, fuses) for fuses in (False, True)]
        sequence, most = self.new_sequence(TARGET, FUSED_ROWS[-1]), 0
        for rows in FUSED_ROWS if len(steps[1]) < len(steps[0]) else ():
            sequence.rewind(0)
            segment = Segment.chain(sequence, [0] * rows, [])
            sequence.append(segment.tokens, segment.parents, 1)
            self.step.send([segment], rows)
            apart, fused = stopwatch.best_times(steps)
            if fused >= apart:
                break
            most = rows
        return most

    def _usual_graphs(self) -> list[_GraphKey]:
        least = ROW_BUCKETS[0]
        sizes = [(rows, selected) for rows in ROW_BUCKETS for selected in (least, rows * (rows in SELECTED_BUCKETS))]
        decoding = [name for name in self.programs if not name.startswith(VISION)]
        graphs = [key for name in decoding for size in dict.fromkeys(sizes) for key in self._keys(name, *size)]
        graphs += [self._keys(name, MAX_ROWS, 0)[-1] for name in self.programs if name not in decoding]
        graphs += [_PROBING] * bool(self.graphs[TARGET].budgeted)
        return graphs + [_GraphKey(name, least, least, True) for name in decoding if self.tuning.fused_rows]

    def _keys(self, name: str, rows: int, selected: int) -> list[_GraphKey]:
        """A run without logits needs only the caches, unless it puts out hidden states."""
        cuts = [False] if selected else [True, False] if self.graphs[name].outputs else [True]
        return [_GraphKey(name, rows, selected, only_caches=cut) for cut in cuts]

    def _stages(self, graph: _GraphKey) -> list[Stage]:
        return list(self.programs[graph.name].stages(graph.rows, graph.selected, self.tuning, *graph[3:]))

    def _launches(self, graph: _GraphKey) -> list[Launch]:
        return self.programs[graph.name].launches(graph.rows, graph.selected, self.tuning, *graph[3:])

    def _capture(self, graphs: list[_GraphKey]) -> None:
        def captured(launches: list[Launch]) -> Any:
            return self.device.capture(launches) if launches else None

        missing = {graph: self._stages(graph) for graph in graphs if graph not in self._captured}
        self.library.prepare(stage.launch for stages in missing.values() for stage in stages)
        for graph, stages in missing.items():
            legs = legs_of(stages)
            self._captured[graph] = [Leg(captured(before), part, captured(beside)) for before, part, beside in legs]

    def _start(self, legs: list[Leg], run_on_host: Callable[[int], None] | None) -> None:
        device = self.device
        for before, part, beside in legs:
            if before is not None:
                device.start(before)
            if part and run_on_host:
                device.wait()
                if beside is not None:
                    device.start(beside)
                run_on_host(part)

    def _upload_inputs(self, program: Program, segments: list[Segment]) -> None:
        if segments[0].is_probe and (importance := program.attention.importance).size:
            self.device.clear(importance.address, importance.size)
        for name, block in program.looked_up.items():
            tokens = np.array([token for segment in segments for token in segment.tokens])
            self.device.upload(block.address, self._weights.floats(name, tokens))
        for value, asked in program.asked.items():
            if changes := asked.changes(segments):
                self.device.upload(program.activations.floats(value), np.frombuffer(changes, np.uint8))

    def _run(self, graph: str, segments: list[Segment]) -> list[Scores]:
        rows = selected = 0
        for segment in segments:
            rows += len(segment.tokens)
            selected += len(segment.selected)
        only_caches = not selected and not (self.graphs[graph].outputs and any(each.writes for each in segments))
        key = _GraphKey(graph, BUCKET_OF[rows], BUCKET_OF[selected], rows <= self.tuning.fused_rows, only_caches)
        key = _PROBING if segments[0].is_probe else key
        with self.device as device:
            if key not in self._captured and not self._audit:
                self._capture([key])
            try:
                self._upload_inputs(self.programs[graph], segments)
                self.step.send(segments, rows)
                start, run_on_host = time.perf_counter(), self.host.runner(graph, segments) if self.host else None
                if self._audit:
                    stages = self._stages(key)
                    self.library.prepare(stage.launch for stage in stages)
                    self._audit.run(self.programs[graph], stages, segments, run_on_host)
                else:
                    self._start(self._captured[key], run_on_host)
                self._do_chores()
            finally:  # whatever happens, the table must have left before the next is written
                if device.is_open:
                    device.wait()
            self.busy_seconds += time.perf_counter() - start
        self.experts_read = self.step.count_experts(self.programs[graph].counted_routers)
        if self.host:
            self.experts_read += self.host.take_experts_read(graph)
        scores = self.step.receive(segments, self._logits[graph])
        if self._audit:
            check_choices(segments, scores)
        return scores
