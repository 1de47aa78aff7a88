"""The runs of tokens that a bundle stores for its training-free drafters."""

from collections.abc import Iterable

import numpy as np

from edgekit.runtimes.ir.elements import Array


def padded(rows: Iterable[tuple[int, ...]], width: int) -> Array:
    return np.array([row + (-1,) * (width - len(row)) for row in rows], np.int32).reshape(-1, width)


def unpadded(rows: Array) -> list[tuple[int, ...]]:
    lengths = (rows >= 0).sum(axis=1).tolist()
    return [tuple(row[:length]) for row, length in zip(rows.astype(int).tolist(), lengths, strict=True)]
