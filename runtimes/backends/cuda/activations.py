"""Device memory for a graph's activations. A buffer is reused after its last reader."""

from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

from edgekit.runtimes.backends.cuda.arena import Arena, Block
from edgekit.runtimes.backends.cuda.arguments import CHUNK, MAX_SELECTED, OPERAND_ROWS, SLAB, Output, Source
from edgekit.runtimes.backends.cuda.fusion import Matmul, Operation, PlaceHeads, asked_tiles, floats_read_by
from edgekit.runtimes.backends.cuda.kernels import blocks_for
from edgekit.runtimes.backends.cuda.tasks import TASK_BYTES, experts_of, most_tasks
from edgekit.runtimes.backends.cuda.views import View
from edgekit.runtimes.ir.shapes import Value

ROW_BUCKETS = (8, 16, 32, 64, 512)
"""A step runs the CUDA graph of the smallest bucket that holds its rows."""
MAX_ROWS = ROW_BUCKETS[-1]
BUCKET_OF = [0, *(ROW_BUCKETS[bisect_left(ROW_BUCKETS, rows)] for rows in range(1, MAX_ROWS + 1))]
SELECTED_BUCKETS = tuple(rows for rows in ROW_BUCKETS if rows <= MAX_SELECTED)


def most_rows(value: Value) -> int:
    return MAX_SELECTED if value.selected else MAX_ROWS


class _Buffer(NamedTuple):
    """A value in one of its two forms: fp32 rows, or the fp16 operand of a matmul."""

    value: Value
    is_operand: bool

    @property
    def kind(self) -> tuple[int, int, bool, bool]:
        """Only buffers of one kind share memory, so that the padding of a matmul's fp16 operand stays zero."""
        return self.value.width, self.value.experts, self.value.selected, self.is_operand

    @property
    def size(self) -> int:
        if self.is_operand:  # the last chunk of an expert's slot may reach a slab beyond the row
            return 2 * blocks_for(self.value.width + SLAB, CHUNK) * CHUNK * OPERAND_ROWS
        tasks = most_tasks(experts_of(self.value), MAX_ROWS) if self.value.experts else 0
        return 4 * self.value.width * most_rows(self.value) + tasks * TASK_BYTES


class Activations:
    def __init__(self, arena: Arena, operations: list[Operation], views: dict[Value, View], result: Value) -> None:
        self._views = views
        last_reader = {buffer: index for index, operation in enumerate(operations) for buffer in self._reads(operation)}
        last_reader[_Buffer(result, False)] = len(operations)
        self._blocks: dict[_Buffer, Block] = {}
        spare: dict[object, list[Block]] = defaultdict(list)
        made: Counter[object] = Counter()
        for index, operation in enumerate(operations):
            if asked := asked_tiles(operation):  # the host writes only what changes, so nothing else may
                buffer = _Buffer(asked.output, False)
                self._blocks[buffer], last_reader[buffer] = arena.reserve(buffer.size), len(operations)
                continue
            for buffer in _could_write(operation):
                if buffer not in last_reader and not (buffer.value.experts and not buffer.is_operand):
                    continue
                if not spare[buffer.kind]:
                    made[buffer.kind] += 1
                    spare[buffer.kind].append(arena.share(buffer.size, buffer.kind, made[buffer.kind]))
                self._blocks[buffer] = spare[buffer.kind].pop()
            for buffer in self._reads(operation):
                if last_reader[buffer] == index:
                    spare[buffer.kind].append(self._blocks[buffer])

    def floats(self, value: Value | None) -> int:
        """The address of the value's fp32 rows, or null if nothing reads them."""
        whole, start = self.view(value) if value else (None, 0)
        return self._address(_Buffer(whole, False)) + 4 * start if whole else 0

    def tasks(self, routes: Value) -> int:
        """They lie after the routes' rows."""
        return self.floats(routes) + 4 * routes.width * MAX_ROWS

    def view(self, value: Value) -> View:
        return self._views.get(value) or View(value)

    def source(self, value: Value | None) -> Source:
        return Source(self.floats(value), self.view(value).whole.width if value else 0)

    def operand(self, value: Value) -> int:
        return self._address(_Buffer(value, True))

    def output(self, value: Value) -> Output:
        return Output(self.floats(value), self.operand(value), value.width)

    def _address(self, buffer: _Buffer) -> int:
        return self._blocks[buffer].address if buffer in self._blocks else 0

    def _reads(self, operation: Operation) -> list[_Buffer]:
        wholes = dict.fromkeys(self.view(value).whole for value in floats_read_by(operation))
        buffers = [_Buffer(value, False) for value in wholes]
        return [*buffers, _Buffer(operation.input, True)] if isinstance(operation, Matmul) else buffers


def _could_write(operation: Operation) -> list[_Buffer]:
    return [] if isinstance(operation, PlaceHeads) else [_Buffer(operation.output, form) for form in (False, True)]
