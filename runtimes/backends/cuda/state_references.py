"""NumPy references for the recurrent kernels. They start from the state and the log that the GPU held before."""

import math
from collections.abc import Iterable

import numpy as np

from edgekit.runtimes.backends.cuda.device import Device
from edgekit.runtimes.backends.cuda.kv_cache import CudaSequence, record_bytes
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.cache_kinds import LOG_ROWS, RecurrentCache
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import path_to
from edgekit.runtimes.ir.lineage import lineage_inputs


class StateBefore:
    """One sequence's state and log in one layer, read before the layer runs."""

    def __init__(self, device: Device, sequence: CudaSequence, cache: RecurrentCache) -> None:
        self._sequence, self._shape, layout = sequence, cache.shape, sequence.layout
        self._state = read_state(device, sequence, cache)
        first = sequence.address + layout.log_start + layout.record_offsets[cache.name]
        self._log = np.empty((LOG_ROWS, record_bytes(cache) // 4), np.float32)
        for row, record in enumerate(self._log):
            device.download(first + row * layout.log_stride, record)

    def after(self, rows: Iterable[int] = ()) -> Array:
        """The state after the accepted rows of the log, and then these."""
        state, shape = self._state, self._shape
        for record in self._log[[*self._sequence.pending, *rows]]:
            if len(shape) == 2:
                state = np.vstack([record, state[:-1]])
                continue
            keys, updates, decays = np.split(record, [shape[0] * shape[2], len(record) - math.prod(shape[:2])])
            written = keys.reshape(shape[0], 1, -1, 1) * updates.reshape(*shape[:2], 1, -1)
            state = state * decays.reshape(*shape[:2], 1, 1) + written
        return state

    def outputs(self, layer: Instruction, rows: list[Array], vectors: list[Array]) -> Array:
        """The layer's results for the sequence's new rows. Those below each earlier row are computed together."""
        assert layer.call
        parents, count, call = self._sequence.parents, len(rows[0]), layer.call
        earlier, result = len(parents) - count, np.zeros((count, layer.output.width), np.float32)
        tree = lineage_inputs([max(parent - earlier, -1) for parent in parents[earlier:]], count)[call.inputs[-1]]
        above = [tuple(node for node in path_to(earlier + row, parents) if node < earlier) for row in range(count)]
        for nodes in set(above):
            own = [each == nodes for each in above]
            result[own] = call.operation.reference(*rows, *vectors, self.after(nodes), tree, **call.attributes)[own]
        return result


def read_state(device: Device, sequence: CudaSequence, cache: RecurrentCache) -> Array:
    """The state in the registry's layout. The GPU keeps each matrix transposed."""
    address, shape = sequence.address + sequence.layout.offsets[cache.name], cache.shape
    if len(shape) == 2:
        return device.download(address, np.empty(shape, np.float32))
    return device.download(address, np.empty((*shape[:2], shape[3], shape[2]), np.float32)).swapaxes(2, 3)
