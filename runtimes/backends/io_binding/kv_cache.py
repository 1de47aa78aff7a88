"""A sequence's caches on the GPU: any recurrent states, their log, and then one [heads, slots, head size] array after
another, so that strided copies span them."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgekit.runtimes.backends.checkpoints import Extent
from edgekit.runtimes.backends.cuda.device import Device, Rows
from edgekit.runtimes.backends.io_binding.frame import aligned
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.dialects.interface import LOG, adjacent_runs, slots_of
from edgekit.runtimes.ir.cache_kinds import LOG_ROWS, Cache
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Graph


class Strip(NamedTuple):
    """The heads of adjacent caches, which one strided copy can reach."""

    address: int
    heads: int
    slot_bytes: int
    slots: int
    is_window: bool

    def at(self, slot: int) -> Rows:
        return Rows(self.address + slot % self.slots * self.slot_bytes, self.slots * self.slot_bytes)

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """These slots in runs that do not wrap around, each as its first slot and its bytes in a head."""
        while start < stop:
            end = min(stop, start - start % self.slots + self.slots)
            yield start, (end - start) * self.slot_bytes
            start = end


class CachePool:
    """A pool of KV cache buffers. They are reused, since a CUDA graph works only at the addresses it captured."""

    def __init__(self, device: Device, slots: int) -> None:
        self.device, self.slots = device, slots
        self._idle: dict[int, list[int]] = defaultdict(list)

    def take(self, owner: object, size: int) -> int:
        """The address of a zeroed buffer, which returns to the pool when its owner is collected."""
        with self.device as device:
            if self._idle[size]:
                device.clear(address := self._idle[size].pop(), size)
            else:
                address = device.allocate(size)
        weakref.finalize(owner, self._idle[size].append, address)
        return address


class IoBindingSequence(Sequence):
    """Unused slots and records are kept finite. A failed request may leave NaN, which a mask does not hide."""

    def __init__(self, pool: CachePool, graph: Graph, capacity: int) -> None:
        super().__init__(graph, capacity)
        self._device, self._slots = pool.device, pool.slots
        sizes = {state.name: state.state_bytes for state in graph.recurrent} | {LOG: LOG_ROWS * graph.record_bytes}
        sizes |= {cache.name: slots_of(cache, pool.slots) * cache.bytes_at(1) for cache in graph.caches}
        self.address = pool.take(self, sum(map(aligned, sizes.values()))) if graph.layout else 0
        self.addresses, address = {}, self.address
        for name, size in sizes.items():
            self.addresses[name], address = address, address + aligned(size)
        self.state_bytes = self.addresses[LOG] - self.address
        self._strips = [self.strip(run) for run in adjacent_runs(graph.caches, list(graph.caches))]
        self.written = 0
        """The slots from here on hold zeros."""

    def strip(self, run: list[Cache]) -> Strip:
        heads, first = sum(cache.heads for cache in run), run[0]
        slots = slots_of(first, self._slots)
        return Strip(self.addresses[first.name], heads, first.bytes_at(1) // first.heads, slots, bool(first.ring_slots))

    def _rewound(self) -> None:
        kept, record = len(self.tokens), self.graph.record_bytes
        with self._device as device:
            for strip in self._strips:
                end = min(self.written, self.reach) if strip.slots < self._slots else self.written
                for first, size in strip.runs(kept, end):
                    device.clear_rows(strip.at(first), size, strip.heads)
            for row in set(range(LOG_ROWS)).difference(self.pending) if record else ():
                device.clear(self.addresses[LOG] + row * record, record)
        self.written = kept

    def _move(self, path: list[int]) -> None:
        kept = len(self.tokens)
        with self._device as device:
            for place, row in enumerate(path):
                for strip in self._strips if row != place else ():
                    device.copy_rows(strip.at(kept + place), strip.at(kept + row), strip.slot_bytes, strip.heads)

    def _parts(self, extent: Extent) -> list[tuple[Rows, int, int]]:
        """Each run of memory, with its number of rows and their bytes."""
        parts = [
            (strip.at(0), strip.heads, (extent.ring_slots if strip.is_window else extent.slots) * strip.slot_bytes)
            for strip in self._strips
        ]
        if extent.log_rows is not None:
            parts.append((Rows(self.address, 0), 1, self.state_bytes + extent.log_rows * self.graph.record_bytes))
        return [part for part in parts if part[2]]

    def _read(self, extent: Extent) -> list[Array]:
        saved = []
        with self._device as device:
            for (address, stride), count, size in self._parts(extent):
                saved.append(np.empty((count, size), np.uint8))
                for index, row in enumerate(saved[-1]):
                    device.download(address + index * stride, row)
        return saved

    def _write(self, extent: Extent, saved: list[Array] | None) -> None:
        """Full caches need no zeroing, since `rewind` does that."""
        parts = self._parts(extent)
        self.written = max(self.written, extent.slots, self.reach)
        if saved is not None and [part.shape for part in saved] != [part[1:] for part in parts]:
            raise ValueError("the snapshot is of another model or backend")
        with self._device as device:
            if extent.log_rows is not None:
                device.clear(self.address, self.state_bytes + LOG_ROWS * self.graph.record_bytes)
                for strip in (strip for strip in self._strips if strip.is_window):
                    device.clear(strip.address, strip.heads * strip.slots * strip.slot_bytes)
            for ((address, stride), *_), rows in zip(parts, saved or (), strict=False):
                for index, row in enumerate(rows):
                    device.upload(address + index * stride, row)
