"""A sequence's caches on the GPU, laid out as kernels/cuda/kv_cache.cuh describes, and its hidden states."""

import math
import weakref

import numpy as np

from edgekit.runtimes.backends.cache_layout import NEVER_WRAPS, CacheLayout, Region
from edgekit.runtimes.backends.checkpoints import Extent
from edgekit.runtimes.backends.cpu.kv_cache import HostCache
from edgekit.runtimes.backends.cuda import arguments as structs
from edgekit.runtimes.backends.cuda.arguments import CACHE_BLOCK, MAX_MOVES, STRIP, CompactArguments, KeepArguments
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.kernels import EVICTION, MEMORY, Kernels, blocks_for
from edgekit.runtimes.backends.eviction import survivors
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.backends.states import States
from edgekit.runtimes.ir.cache_kinds import KEYS, RecurrentCache
from edgekit.runtimes.ir.elements import FP16, Array, Element
from edgekit.runtimes.ir.graph import Graph

_SEEN_BYTES = 8  # for each token, in the table of seen tokens that penalties read
_ROWS_AT_ONCE = 512


def head_strips(head_size: int) -> int:
    return blocks_for(head_size, STRIP)


def cache_element(graph: Graph) -> Element:
    """The KV cache's element type on the GPU, where floats are always fp16."""
    return next((cache.element for cache in graph.caches if cache.element.is_integer), FP16)


def sequence_bytes(graph: Graph, length: int) -> int:
    return cache_layout(graph, length).size(length) + length * _SEEN_BYTES


def strip_bytes(element: Element) -> int:
    """The bytes of one strip for a block of slots: their values, or their codes and then their fp16 scales."""
    return CACHE_BLOCK * (STRIP * element.bits // 8 + 2 * element.is_integer)


def record_bytes(state: RecurrentCache) -> int:
    """A matrix's record has each key only once, however many heads share it."""
    if len(state.shape) == 2:
        return state.record_bytes
    return 4 * (state.shape[0] * state.shape[2] + math.prod(state.shape[:2]) * (state.shape[3] + 1))


def cache_layout(graph: Graph, context: int) -> CacheLayout:
    strip = strip_bytes(cache_element(graph))
    return CacheLayout(graph, context, CACHE_BLOCK, lambda c: c.heads * head_strips(c.head_size) * strip, record_bytes)


def describe_region(region: Region) -> structs.Region:
    wraps = 1 < region.blocks < NEVER_WRAPS
    return structs.Region(region.start // 16, *((region.blocks, -(-(1 << 32) // region.blocks)) if wraps else (0, 0)))


class CudaStates(States):
    def __init__(self, device: Device, rows: int, width: int) -> None:
        super().__init__(rows, width)
        with device:
            self._device, self.address = device, device.allocate(4 * rows * width)
        weakref.finalize(self, device.abandoned.append, self.address)

    def read(self, rows: list[int]) -> Array:
        first = min(rows)
        span = np.empty((max(rows) + 1 - first, self.width), np.float32)
        with self._device as device:
            return device.download(self.address + 4 * first * self.width, span)[np.subtract(rows, first)]

    def write(self, rows: Array) -> None:
        with self._device as device:
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                padded = np.pad(rows[first : first + _ROWS_AT_ONCE], ((0, 0), (0, self.width - rows.shape[1])))
                device.upload(self.address + 4 * first * self.width, padded)


class CudaSequence(Sequence):
    borrows = True

    def __init__(
        self,
        kernels: Kernels,
        graph: Graph,
        capacity: int,
        layout: CacheLayout,
        on_host: HostCache | None,
        on_gpu: Graph,
        importance: int,
    ) -> None:
        """`on_host` has the caches of any offloaded layers. `layout`, `on_gpu` and `importance` are of the others."""
        super().__init__(graph, capacity)
        self.on_host, self._on_gpu, self._importance = on_host, on_gpu, importance
        self._device, self.layout, self._element = kernels.device, layout, cache_element(graph)
        self._regions = [region for region in (layout.ring, layout.full) if region.block_bytes]
        self._compact_kernel = kernels.get(EVICTION, "compact")
        with self._device as device:  # it comes zeroed, so a snapshot of whole blocks holds nothing of another text
            self.address = device.allocate(layout.size(capacity) + capacity * _SEEN_BYTES)
        self.seen_address = self.address + layout.size(capacity)
        weakref.finalize(self, device.abandoned.append, self.address)
        self._keeps: list[Launch] = []
        """One for each region. The driver copies a launch's arguments, so they are filled in anew for each."""
        for region in self._regions:
            strips = region.block_bytes // strip_bytes(self._element)
            arguments = KeepArguments(self.address, describe_region(region), self._element.bits, strips)
            self._keeps.append(Launch(kernels.get(MEMORY, "keep"), (strips // 32 + 1, 1, 1), 128, arguments))

    def _move(self, path: list[int]) -> None:
        """Does not wait, so the GPU moves rows while the host drafts."""
        kept = len(self.tokens)
        with self._device as device:
            for first in range(0, len(path), MAX_MOVES):
                slots = [kept + row for row in path[first : first + MAX_MOVES]]
                for launch in self._keeps:
                    arguments = launch.arguments
                    arguments.first_slot, arguments.count = kept + first, len(slots)
                    arguments.slots[: len(slots)] = slots
                    device.launch(launch)
        if self.on_host:
            self.on_host.move(kept, path)

    def _compact(self, first_slot: int) -> None:
        if cache := self._on_gpu.budgeted:
            with self._device as device:
                importance = device.download(self._importance, np.empty(self._on_gpu.importance_shape, np.float32))
            self._gather(first_slot + survivors(importance, cache), first_slot + cache.budget)
        if self.on_host:
            self.on_host.compact(first_slot)

    def _gather(self, slots: Array, end: int) -> None:
        """Moves each head's slots to those just before `end`. Their list takes the place of the importance."""
        region, strip, count = self.layout.full, strip_bytes(self._element), slots.shape[1]
        layers = (c for c in self._on_gpu.caches if c.name.endswith(KEYS) and c.name in self._on_gpu.budgeted_heads)
        with self._device as device:
            device.upload(self._importance, slots)
            for keys in layers:
                listed = self._importance + 4 * count * self._on_gpu.budgeted_heads[keys.name].start
                strips = (
                    region.block_bytes // strip,
                    self.layout.offsets[keys.name] // strip,
                    head_strips(keys.head_size),
                )
                layout = describe_region(region), self._element.bits, *strips, keys.heads
                arguments = CompactArguments(self.address, listed, *layout, count, end)
                device.launch(
                    Launch(self._compact_kernel, (blocks_for(keys.heads * strips[2], 4), 1, 1), 32, arguments)
                )

    def _read(self, extent: Extent) -> list[Array]:
        with self._device as device:
            runs = self.layout.runs(extent)
            own = [device.download(self.address + run.start, np.empty(run.stop - run.start, np.uint8)) for run in runs]
        return own + [view.copy() for view in (self.on_host.views(extent) if self.on_host else ())]

    def _write(self, extent: Extent, saved: list[Array] | None) -> None:
        runs, views = self.layout.runs(extent), self.on_host.views(extent) if self.on_host else []
        sizes = [run.stop - run.start for run in runs] + [view.nbytes for view in views]
        if saved is not None and [part.nbytes for part in saved] != sizes:
            raise ValueError("the snapshot is of another model or backend")
        for index, view in enumerate(views, len(runs)):
            view[:] = saved[index] if saved else 0
        with self._device as device:
            for index, run in enumerate(runs):
                if saved:
                    device.upload(self.address + run.start, saved[index])
                else:
                    device.clear(self.address + run.start, run.stop - run.start)
