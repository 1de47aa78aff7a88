"""Streams a model's weights into one file."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edgekit.exporters.model import LazyWeight
from edgekit.profiles.host import default_threads
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.weights import CODES, QuantizedMatrix, Weight

_ALIGNMENT = 4096
_VALUES_AT_ONCE = 1 << 20
_MOST_THREADS = 8  # more only wait for the interpreter's lock


@dataclass(frozen=True)
class StoredArray:
    offset: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class StoredMatrix:
    parts: dict[str, StoredArray]
    shape: tuple[int, ...]
    format: WeightFormat


def stored_bytes(values: int, format: WeightFormat) -> int:
    """An upper bound on a weight's bytes in the file, with the padding after each part."""
    codes = values * format.bits // 8
    parts = codes, math.ceil(values * format.bytes_per_weight) - codes
    return sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in parts) + _ALIGNMENT * format.scale_type.is_coded


def write_weights(
    weights: dict[str, LazyWeight], path: Path, advance: Callable[[int], None]
) -> dict[str, StoredArray | StoredMatrix]:
    """Returns where each weight lies in the file. Calls `advance` with the number of values in each block written."""
    stored: dict[str, StoredArray | StoredMatrix] = {}
    threads = min(default_threads(), _MOST_THREADS)
    with path.open("wb") as file, ThreadPoolExecutor(threads) as pool:
        for name, weight in weights.items():
            offset, small_parts = _align(file), defaultdict[str, list[Array]](list)
            for block in _compute_ahead(weight, pool, 2 * threads):
                parts = block.parts if isinstance(block, QuantizedMatrix) else {CODES: block}
                file.write((values := np.ascontiguousarray(parts.pop(CODES))).data)
                for ending, part in parts.items():
                    small_parts[ending].append(part)
                advance(math.prod(block.shape))
            stored[name] = array = StoredArray(offset, values.dtype.name, (weight.shape[0], *values.shape[1:]))
            if isinstance(block, QuantizedMatrix):
                others = {ending: _append(file, blocks) for ending, blocks in small_parts.items()}
                stored[name] = StoredMatrix({CODES: array} | others, weight.shape, block.format)
    return stored


def _compute_ahead(weight: LazyWeight, pool: ThreadPoolExecutor, ahead: int) -> Iterator[Weight]:
    rows = weight.shape[0]
    step = max(1, _VALUES_AT_ONCE // math.prod(weight.shape[1:]))
    waiting: deque[Future[Weight]] = deque()
    for start in range(0, rows, step):
        waiting.append(pool.submit(weight.rows, start, min(start + step, rows)))
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _align(file: BinaryIO) -> int:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    return file.tell()


def _append(file: BinaryIO, blocks: list[Array]) -> StoredArray:
    offset, array = _align(file), np.ascontiguousarray(np.concatenate(blocks))
    file.write(array.data)
    return StoredArray(offset, array.dtype.name, array.shape)
