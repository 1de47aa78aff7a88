"""The base of the tensorrt and ort-cuda backends, which run graphs on our buffers and stream by I/O binding."""

import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Mapping
from typing import NamedTuple

import numpy as np

from edgekit.runtimes.backends.contract import Backend, BackendOptions, Segment
from edgekit.runtimes.backends.cuda.device import Device, Rows
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.gpu import find_gpu
from edgekit.runtimes.backends.cuda.kv_cache import CudaStates
from edgekit.runtimes.backends.cuda.sampler import DeviceLogits
from edgekit.runtimes.backends.encoder_passes import encoder_bytes
from edgekit.runtimes.backends.io_binding.frame import Frame, Tensor, all_shapes, shape_for
from edgekit.runtimes.backends.io_binding.kv_cache import CachePool, IoBindingSequence
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.backends.memory import BANDWIDTH_TEST_BYTES, check_fit
from edgekit.runtimes.backends.states import States
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects import interface as names
from edgekit.runtimes.dialects.forms import Form, held_bytes
from edgekit.runtimes.dialects.interface import CacheForm, Interface, Shape, capacity_for
from edgekit.runtimes.ir.cache_kinds import LOG_ROWS
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import NEW_STATES, STATES, TARGET, VISION
from edgekit.runtimes.ir.operations.vision import PICTURES
from edgekit.runtimes.ir.weights import Weight
from edgekit.runtimes.sampling.scores import Scores

_LIBRARY_BYTES = 400_000_000
"""An allowance for the runtime's own kernels and activations."""


class Binding(NamedTuple):
    """The key of an I/O binding. Runs with equal keys have the same shapes and addresses."""

    graph: str
    shape: Shape
    cache: int


class IoBindingBackend(Backend):
    max_rows = names.MAX_ROWS
    max_selected = names.MAX_SELECTED
    uses_gpu = rewrites_model = True
    is_exact = False
    warm_up_runs = 2

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        self._find_library(bundle)
        driver = Driver()
        self.device = Device(driver, find_gpu(driver, options.gpu or 0))
        self.device_name = self.device.gpu.description
        self.capacity = capacity_for(options.context)
        self._pool = CachePool(self.device, self.capacity)
        self._frames: dict[tuple[str, Shape], Frame] = {}
        with self.closed_on_failure(), self.device as device:
            self.interfaces = self._load(bundle)
            self.takes_trees = all(each.form is not CacheForm.GROUPED_CHAINS for each in self.interfaces.values())
            self.max_rows = self.interfaces[TARGET].most_rows
            frames = [Frame(x, Shape(x.most_rows, self.max_selected, self.capacity)) for x in self.interfaces.values()]
            self._address = device.allocate(max(frame.size for frame in frames))
            self._mirror, _ = device.allocate_pinned(max(frame.mirrored_bytes for frame in frames))

    @abstractmethod
    def _find_library(self, bundle: Bundle) -> None:
        """Looks for the library before the GPU is touched, so that `auto` skips a missing one at no cost."""

    @abstractmethod
    def _load(self, bundle: Bundle) -> dict[str, Interface]:
        """Calls `_check_fit` before it takes any memory."""

    @abstractmethod
    def _start(self, binding: Binding, sequence: IoBindingSequence, frame: Frame) -> None:
        """Queues the graph on the device's stream."""

    def tensors(self, graph: str, sequence: IoBindingSequence, frame: Frame) -> dict[str, Tensor]:
        """The address, type and shape of each of the graph's inputs and outputs."""
        interface = self.interfaces[graph]
        caches = {
            name: Tensor(sequence.addresses[name], port.dtype, port.shape(frame.shape))
            for name, port in interface.caches.items()
        }
        return frame.tensors | caches | {output: caches[name] for output, name in interface.updated.items()}

    def new_states(self, rows: int, width: int) -> States:
        return CudaStates(self.device, rows, width)

    def run_rows(self, graph: str, rows: Array) -> Generator[None, None, Array]:
        """In one run of that very shape, since padding would be attended to."""
        interface, sequence = self.interfaces[graph], IoBindingSequence(self._pool, self.graphs[graph], len(rows))
        frame = Frame(interface, Shape(len(rows), 1, self.capacity)).attach(self._address, self._mirror)
        outputs = np.empty((len(rows), interface.graph.output_width), np.float32)
        with self.device as device:
            began = time.perf_counter()
            device.upload(frame.tensors[STATES].address, np.ascontiguousarray(rows))
            self._start(Binding(graph, frame.shape, sequence.address), sequence, frame)
            device.wait()
            device.download(frame.tensors[NEW_STATES].address, outputs)
            self.busy_seconds += time.perf_counter() - began
        yield
        return outputs

    def compile_all(self) -> None:
        """Runs every shape that decoding uses, on blank rows."""
        for name, interface in self.interfaces.items():
            if name.startswith(VISION):
                continue
            graph, sequence = interface.graph, self.new_sequence(name)
            states = self.new_states(1, graph.input_width) if graph.input_width else None
            for shape in all_shapes(interface, self.options.context):
                sequence.fill(min(shape.span, sequence.capacity) - shape.rows)
                selected = list(range(shape.selected if graph.vocabulary else 0))
                segment = Segment.chain(sequence, [0] * shape.rows, selected)
                self.run(name, [segment._replace(reads=(states, [0] * shape.rows) if states else None)])

    def measure_bandwidth(self) -> float:
        """Times a copy, which reads and writes each byte, since these backends load no kernel of ours."""
        half, times = BANDWIDTH_TEST_BYTES // 2, []
        with self.device as device:
            address = device.allocate(2 * half)
            for _ in range(4):
                device.wait()
                start = time.perf_counter()
                self._copy(address + half, address, half)
                device.wait()
                times.append(time.perf_counter() - start)
            device.free(address)
        return 2 * half / min(times)

    def close(self) -> None:
        self._frames.clear()
        self.device.close()

    def _check_fit(
        self, bundle: Bundle, form_of: Callable[[Weight], Form], fused: Mapping[str, Form] | None = None
    ) -> None:
        """Checks that the model fits, with its matrices in the library's forms."""
        weights = held_bytes(bundle, form_of, fused)
        graphs, context = bundle.cache_holders, self.options.context
        runtime = _LIBRARY_BYTES + sum(
            graph.cache_bytes(self.capacity) - graph.cache_bytes(context) for graph in graphs
        )
        runtime += max(graph.state_bytes + self.max_rows * graph.record_bytes for graph in graphs)  # in the frame
        runtime += encoder_bytes(bundle.graphs, bundle.weights, bundle.most_patches)
        self.room = check_fit(self.options, weights, bundle.cache_bytes, runtime, self.device.own_free_bytes())

    def _new_sequence(self, graph: str, capacity: int) -> Sequence:
        return IoBindingSequence(self._pool, self.graphs[graph], capacity)

    def _run(self, graph: str, segments: list[Segment]) -> list[Scores]:
        """Runs the segments in turn. The logits of all but the last are copied before they are overwritten."""
        results = [self._run_segment(graph, segments[0])]
        for segment in segments[1:]:
            results[-1] = results[-1]._replace(buffer=results[-1].logits)
            results.append(self._run_segment(graph, segment))
        return results

    def _run_segment(self, graph: str, segment: Segment) -> Scores:
        interface, sequence = self.interfaces[graph], segment.sequence
        assert isinstance(sequence, IoBindingSequence)
        if interface.form is CacheForm.GROUPED_CHAINS and sequence.parents != [*range(-1, len(sequence.parents) - 1)]:
            raise ValueError("this backend takes chains, and not trees")
        shape = shape_for(interface, segment)
        start = len(sequence.tokens) + len(sequence.provisional) - len(segment.tokens)
        sequence.written = max(sequence.written, start + shape.rows)
        with self.device as device:
            if (graph, shape) not in self._frames:
                self._frames[graph, shape] = Frame(interface, shape).attach(self._address, self._mirror)
            frame, mirror = self._frames[graph, shape], self._mirror.ctypes.data
            frame.fill(segment)
            began, sent = time.perf_counter(), frame.sent_bytes
            try:
                device.start_upload(self._address, mirror, sent)
                self._gather_states(segment, frame)
                self._start(Binding(graph, shape, sequence.address), sequence, frame)
                self._store_outputs(interface, segment, frame, start)
                device.start_download(self._address + sent, mirror + sent, frame.mirrored_bytes - sent)
                self._do_chores()
            finally:  # whatever happens, the inputs must have left before the next are written
                device.wait()
            self.busy_seconds += time.perf_counter() - began
        return self._scores(interface, frame, len(segment.selected))

    def _gather_states(self, segment: Segment, frame: Frame) -> None:
        if not (tensor := frame.tensors.get(STATES) or frame.tensors.get(PICTURES)):
            return
        address, _, (count, width) = tensor
        self.device.clear(address, 4 * count * width)
        if not segment.reads:
            return
        source, rows = segment.reads
        firsts = [index for index, row in enumerate(rows) if not index or row != rows[index - 1] + 1]
        for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=True):
            origin = Rows(source.address + 4 * rows[first] * source.width, 4 * source.width)
            self.device.copy_rows(Rows(address + 4 * first * width, 4 * width), origin, 4 * width, end - first)

    def _store_outputs(self, interface: Interface, segment: Segment, frame: Frame, start: int) -> None:
        sequence, count = segment.sequence, len(segment.tokens)
        assert isinstance(sequence, IoBindingSequence)
        for name, run in interface.appended.items():
            strip = sequence.strip(run)
            for first, size in strip.runs(start, start + count):
                address = frame.tensors[name].address + (first - start) * strip.slot_bytes
                self.device.copy_rows(
                    strip.at(first), Rows(address, frame.shape.rows * strip.slot_bytes), size, strip.heads
                )
        if states := interface.graph.recurrent:  # the new ones lie in the frame as the old ones do in the sequence
            self._copy(sequence.address, frame.tensors[states[0].name + names.NEW].address, sequence.state_bytes)
            if (end := len(sequence.provisional)) <= LOG_ROWS:
                record, new = interface.graph.record_bytes, frame.tensors[names.LOG + names.NEW].address
                self._copy(sequence.addresses[names.LOG] + (end - count) * record, new, count * record)
        if segment.writes and NEW_STATES in frame.tensors:
            (sink, first), size = segment.writes, 4 * interface.graph.output_width
            place = Rows(sink.address + 4 * first * sink.width, 4 * sink.width)
            self.device.copy_rows(place, Rows(frame.tensors[NEW_STATES].address, size), size, count)

    def _copy(self, to: int, source: int, size: int) -> None:
        self.device.copy_rows(Rows(to, size), Rows(source, size), size, 1)

    def _scores(self, interface: Interface, frame: Frame, selected: int) -> Scores:
        logits = DeviceLogits(self.device, frame.logits, interface.graph.vocabulary)
        if not selected:
            return Scores([], [], logits)
        best, probs = frame.arrays[names.TOP_IDS][:selected], frame.arrays[names.TOP_PROBS][:selected]
        order = np.lexsort((best, -probs))  # fp16 logits often tie, and TopK may put either first
        candidates = np.take_along_axis(best, order, 1).tolist()
        if columns := interface.columns:  # the graph gives token ids, and a backend the places of logits
            candidates = [[columns.get(token, 0) for token in row] for row in candidates]
        return Scores(candidates, probs.tolist(), logits)
