"""A network as a list of calls to the `edgekit` ONNX functions, which docs/bundles.md describes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

DOMAIN = "edgekit"
FUNCTIONS_VERSION = 1
TARGET = "target"
"""The name of the graph whose text is the output."""

TOKENS, POSITIONS, KEY_POSITIONS, VISIBLE, SELECTED = "tokens", "positions", "key_positions", "visible", "selected"
LOGITS = "logits"


@dataclass(frozen=True)
class Call:
    """Inputs name graph inputs, caches, weights or earlier outputs. A quantized matrix is one input."""

    function: str
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, int | float] = field(default_factory=dict)


@dataclass(frozen=True)
class Cache:
    """One layer's keys or values."""

    name: str
    heads: int
    head_size: int
    dtype: str

    @property
    def new_rows(self) -> str:
        """The ONNX output that holds the rows which a step adds."""
        return f"{self.name}.new"

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.head_size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Graph:
    calls: tuple[Call, ...]
    caches: tuple[Cache, ...]
    vocabulary: int

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(cache.bytes_per_token for cache in self.caches)
