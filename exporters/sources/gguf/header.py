"""A GGUF file's settings, and where its tensors lie. The package's reader takes seconds, and trusts every count."""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.runtimes.ir.elements import Array

_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_UINT32, _FLOAT32, _STRING, _ARRAY, _UINT64 = 4, 6, 8, 9, 10
_MOST_ENTRIES, _MOST_ITEMS, _MOST_BYTES, _MOST_DIMENSIONS = 1 << 16, 1 << 22, 1 << 27, 4
"""Several times what any model has: Gemma 4's header holds 1.3 million items in 16 MB."""
_FIRST_READ = 1 << 20


class Blob(Protocol):
    """A file, of which parts can be read before it is downloaded."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def path(self) -> Path: ...

    def read(self, start: int, stop: int) -> bytes: ...


@dataclass(frozen=True)
class LocalBlob:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, start: int, stop: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    type: Any
    """A `gguf.GGMLQuantizationType`."""
    blob: Blob
    start: int
    nbytes: int

    @cached_property
    def rows(self) -> Array:
        """Its bytes, with a row for each run of the last dimension."""
        mapped = np.memmap(self.blob.path, np.uint8, "r", self.start, self.nbytes)
        return np.asarray(mapped).reshape(math.prod(self.shape[:-1]), -1)


def read_header(blob: Blob) -> tuple[dict[str, Any], list[Tensor]]:
    reader = _Reader(blob)
    if blob.read(0, len(_MAGIC)) != _MAGIC:
        raise CheckpointError(f"{blob.name} is not a GGUF file. For a checkpoint in another format, name its folder.")
    reader.skip(len(_MAGIC))
    if (version := reader.value(_UINT32)) not in _VERSIONS:
        kind = f"version {version} of GGUF" if version & 0xFFFF else "big-endian"
        raise CheckpointError(f"{blob.name} is {kind}. Only little-endian files of versions 2 and 3 are supported.")
    tensor_count, setting_count = reader.count(_MOST_ENTRIES), reader.count(_MOST_ENTRIES)
    settings = {reader.string(): reader.value(reader.value(_UINT32)) for _ in range(setting_count)}
    entries = [
        (reader.string(), reader.shape(), reader.value(_UINT32), reader.value(_UINT64)) for _ in range(tensor_count)
    ]
    alignment = settings.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise _damaged(blob, "its alignment is not a power of two")
    start = reader.at + -reader.at % alignment
    tensors = [_tensor(blob, name, shape, kind, start + offset) for name, shape, kind, offset in entries]
    if (end := max((each.start + each.nbytes for each in tensors), default=0)) > blob.size:
        raise _damaged(blob, f"it has {blob.size} bytes, and its tensors end at {end}")
    if sum(each.nbytes for each in tensors) > blob.size:
        raise _damaged(blob, "its tensors overlap")
    return settings, tensors


def shortest(value: float) -> float:
    """The shortest decimal that fp32 rounds to this value, which is what the checkpoint's config had."""
    return float(str(np.float32(value)))


def _tensor(blob: Blob, name: str, shape: tuple[int, ...], kind: int, start: int) -> Tensor:
    from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

    if kind not in GGML_QUANT_SIZES:
        raise CheckpointError(f"In {blob.name}, {name} has the type {kind}, which the gguf package does not know.")
    values, size = GGML_QUANT_SIZES[known := GGMLQuantizationType(kind)]
    if not shape or not all(shape) or shape[-1] % values:
        raise _damaged(blob, f"{name} cannot have the shape {list(shape)} in {known.name}")
    return Tensor(name, shape, known, blob, start, math.prod(shape) // values * size)


def _damaged(blob: Blob, cause: str) -> CheckpointError:
    return CheckpointError(f"{blob.name} is truncated or damaged ({cause}). Download it again.")


class _Reader:
    def __init__(self, blob: Blob) -> None:
        self._blob, self._bytes, self._items_left = blob, b"", _MOST_ITEMS
        self.at = 0

    def skip(self, count: int) -> int:
        """Returns where those bytes start, having read them."""
        start, self.at = self.at, self.at + count
        if self.at > len(self._bytes):
            if self.at <= (limit := min(self._blob.size, _MOST_BYTES)):
                self._bytes += self._blob.read(len(self._bytes), min(max(2 * self.at, _FIRST_READ), limit))
            if self.at > len(self._bytes):
                raise _damaged(self._blob, "its header does not end")
        return start

    def count(self, most: int, kind: int = _UINT64) -> int:
        count: int = self.value(kind)
        if count > most:
            raise _damaged(self._blob, f"its header counts {count} of something")
        return count

    def shape(self) -> tuple[int, ...]:
        return tuple(self.value(_UINT64) for _ in range(self.count(_MOST_DIMENSIONS, _UINT32)))[::-1]

    def string(self) -> str:
        start = self.skip(8)
        start = self.skip(int.from_bytes(self._bytes[start : self.at], "little"))
        return self._bytes[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            kind, count = self.value(_UINT32), self.count(self._items_left)
            self._items_left -= count
            return self._items(kind, count)
        (value,) = self._items(kind, 1)
        return shortest(value) if kind == _FLOAT32 else value

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise _damaged(self._blob, f"its header has a value of the type {kind}")
        start = self.skip(struct.calcsize(layout := f"<{count}{_NUMBERS[kind]}"))
        return list(struct.unpack_from(layout, self._bytes, start))
