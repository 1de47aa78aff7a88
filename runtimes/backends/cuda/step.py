"""What passes between host and device in a step: the table of kernels/cuda/step.cuh, and the results."""

import ctypes
import math
from array import array

import numpy as np

from edgekit.runtimes.backends.contract import Segment
from edgekit.runtimes.backends.cuda.activations import MAX_ROWS
from edgekit.runtimes.backends.cuda.arena import Arena
from edgekit.runtimes.backends.cuda.arguments import CACHE_BLOCK, MAX_SELECTED, DrawArguments, StepHeader, StepRow
from edgekit.runtimes.backends.cuda.device import Device
from edgekit.runtimes.backends.cuda.kv_cache import CudaSequence
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.cache_kinds import LOG_ROWS
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.sampling.params import COLDEST
from edgekit.runtimes.sampling.scores import CANDIDATES, Draw, LogitBuffer, Scores

_HEADER_WORDS, _ROW_WORDS = ctypes.sizeof(StepHeader) // 4, ctypes.sizeof(StepRow) // 4
_BLANK_HEADER = array("I", [0] * _HEADER_WORDS)
_TABLE_WORDS = 1 << 18
"""The table's size, enough for any one run's tree. Only rows that stay provisional over many runs need more."""
_RANKED_BYTES = MAX_SELECTED * CANDIDATES * 4
_ALL_BITS = 2**32 - 1


class Step:
    def __init__(self, arena: Arena) -> None:
        self.table = arena.reserve(4 * _TABLE_WORDS)

    def attach(self, device: Device, routers: int = 0, staging_width: int = 0) -> None:
        """Allocates pinned memory for the table and the results, which kernels write straight to the host."""
        self._device = device
        table, _ = device.allocate_pinned(self.table.size)
        self._host_table = table.ctypes.data
        results, self.candidates = device.allocate_pinned(2 * _RANKED_BYTES + 4 * MAX_SELECTED)
        self.probs, self.chosen = self.candidates + _RANKED_BYTES, self.candidates + 2 * _RANKED_BYTES
        self._candidates = results[:_RANKED_BYTES].view(np.int32).reshape(-1, CANDIDATES)
        self._probs = results[_RANKED_BYTES : 2 * _RANKED_BYTES].view(np.float32).reshape(-1, CANDIDATES)
        self._chosen = results[2 * _RANKED_BYTES :].view(np.int32)
        counts, self.experts_read = device.allocate_pinned(4 * routers + 4)
        self._experts_read = counts.view(np.int32)
        staging, self._staging_address = device.allocate_pinned(4 * MAX_ROWS * staging_width + 4)
        self._staging = staging.view(np.float32)

    def crossing_address(self, crossing: Instruction) -> int:
        """Where the GPU finds the rows of a send or a receive."""
        return self._staging_address + 4 * MAX_ROWS * crossing.piece

    def crossing_rows(self, crossing: Instruction) -> Array:
        """The same rows, on the host."""
        return self._staging[MAX_ROWS * crossing.piece :][: MAX_ROWS * crossing.output.width].reshape(MAX_ROWS, -1)

    def count_experts(self, routers: list[int]) -> int:
        return int(self._experts_read[routers].sum()) if routers else 0

    def count_address(self, selected: bool) -> int:
        """The device address of the number of rows, or of selected rows."""
        return self.table.address + 4 * selected

    def send(self, segments: list[Segment], row_count: int) -> None:
        header, rows, tail = [row_count, 0], array("I"), array("I")
        tail_start = _HEADER_WORDS + _ROW_WORDS * row_count
        for segment in segments:
            first_row, draw = len(rows) // _ROW_WORDS, 0
            _add_rows(segment, first_row, rows, tail, tail_start)
            if segment.draw:
                tail.extend([0] * (len(tail) % 2))  # it holds 64-bit fields
                draw = tail_start + len(tail)
                tail.frombytes(self._send_draw(segment, segment.draw))
            for row in segment.selected:
                header += (first_row + row, draw)
        header[1] = len(header) // 2 - 1
        self.send_words(array("I", header) + _BLANK_HEADER[len(header) :] + rows + tail)

    def send_words(self, words: "array[int]") -> None:
        address, count = words.buffer_info()
        if count > _TABLE_WORDS:
            raise ValueError("the provisional rows form too deep a tree")
        ctypes.memmove(self._host_table, address, 4 * count)
        self._device.start_upload(self.table.address, self._host_table, 4 * count)

    def receive(self, segments: list[Segment], logits: LogitBuffer) -> list[Scores]:
        scores, first = [], 0
        for segment in segments:
            rows = slice(first, first + len(segment.selected))
            chosen = self._chosen[rows].tolist() if segment.draw else None
            scores.append(Scores(self._candidates[rows].tolist(), self._probs[rows].tolist(), logits, first, chosen))
            first = rows.stop
        return scores

    def _send_draw(self, segment: Segment, draw: Draw) -> bytes:
        sequence, settings, seen = segment.sequence, draw.settings, (0, 0)
        assert isinstance(sequence, CudaSequence)
        if draw.seen:
            address, words = draw.seen.buffer_info()
            if words > 2 * sequence.capacity:
                raise ValueError("the draw has seen more tokens than the sequence holds")
            self._device.start_upload(sequence.seen_address, address, 4 * words)
            seen = sequence.seen_address, words // 2
        arguments = DrawArguments(
            int(settings.seed),
            *seen,
            known=draw.known,
            top_k=int(settings.top_k) if settings.top_k < sequence.graph.vocabulary else 0,
            temperature=settings.temperature and max(settings.temperature, COLDEST),
            top_p=settings.top_p,
            log_min_p=math.log(settings.min_p) if settings.min_p else -math.inf,
            repetition_penalty=settings.repetition_penalty,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
        )
        return bytes(arguments)


def _state_addresses(segment: Segment) -> list[tuple[int, ...]]:
    """The addresses of the hidden states that each row reads and writes, as low and high 32-bit words."""
    reads = writes = [0] * len(segment.tokens)
    if not segment.reads and not segment.writes:
        return [(0, 0, 0, 0)] * len(reads)
    if segment.reads:
        source, rows = segment.reads
        reads = [source.address + 4 * source.width * row for row in rows]
    if segment.writes:
        sink, first = segment.writes
        writes = [sink.address + 4 * sink.width * row for row in range(first, first + len(reads))]
    pairs = zip(reads, writes, strict=True)
    return [(read & _ALL_BITS, read >> 32, write & _ALL_BITS, write >> 32) for read, write in pairs]


def _history(sequence: CudaSequence, earlier: int) -> list[int]:
    ancestors: list[int] = []
    for parent in sequence.parents if len(sequence.parents) <= LOG_ROWS else ():
        ancestors.append(ancestors[parent] | 1 << parent if parent >= 0 else 0)
    return [earlier, sum([1 << row for row in sequence.pending]), *ancestors[earlier:]]


def _add_rows(segment: Segment, first_row: int, rows: "array[int]", tail: "array[int]", tail_start: int) -> None:
    """Appends the segment's rows as the words of StepRow, since a flat list is built far faster than structs."""
    sequence = segment.sequence
    assert isinstance(sequence, CudaSequence)
    kept, earlier = len(sequence.tokens), len(sequence.parents) - len(segment.tokens)
    high, low = divmod(sequence.address, 1 << 32)
    lender = sequence.lender.address if isinstance(sequence.lender, CudaSequence) else 0
    loan, blocks = (lender & _ALL_BITS, lender >> 32), (sequence.borrowed // CACHE_BLOCK, sequence.evictions.dropped)
    table = sequence.block_weights.address if sequence.block_weights else 0
    halves = table & _ALL_BITS, table >> 32
    first_tables, tables = ((0, 0, *halves),) * 2 if segment.skims else ((*halves, 0, 0), (0, 0, 0, 0))
    states, last_row = _state_addresses(segment), first_row + len(segment.tokens) - 1
    history, is_causal = tail_start + len(tail), sequence.graph.has_picture_attention and not segment.is_picture
    if sequence.graph.recurrent:
        tail.fromlist(_history(sequence, earlier))
    root: tuple[int, tuple[int, ...]] = kept, ()
    paths: list[tuple[int, tuple[int, ...]]] = []
    words: list[int] = []
    branches: list[int] = []
    branch_start, tokens, offset = tail_start + len(tail), sequence.provisional, first_row - earlier
    after_states, for_later_rows = (*loan, *first_tables, *blocks), (*loan, *tables, *blocks)
    for row, parent in enumerate(sequence.parents):
        trunk, branch = paths[parent] if parent >= 0 else root
        slot = kept + row
        if slot == trunk:
            trunk += 1
        else:
            branch += (slot,)
        paths.append((trunk, branch))
        if row >= earlier:
            words += (low, high)
            words += states[row - earlier]
            words += after_states
            words += (
                tokens[row],
                trunk + len(branch) - 1,  # its position
                slot,
                trunk,
                branch_start + len(branches),
                offset + parent if parent >= earlier else _ALL_BITS,  # -1
                offset + row if is_causal else last_row,
                history,
            )
            after_states = for_later_rows
            branches += branch
    rows.fromlist(words)
    tail.fromlist(branches)
