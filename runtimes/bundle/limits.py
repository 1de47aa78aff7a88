"""Limits on a bundle's contents. A bundle is untrusted, so anything beyond them is refused before it is used."""

import math

from edgekit.runtimes.ir.elements import Array

MOST_FILES, MOST_CALLS, DEEPEST = 256, 50_000, 16
_LARGEST_FILES = {
    "edgekit.json": 1 << 20,
    "response_template.json": 1 << 20,
    ".jinja": 1 << 20,
    ".onnx": 64 << 20,
    ".json": 128 << 20,
    ".safetensors": 256 << 20,
}


def largest_size(name: str) -> float:
    """The size limit in bytes for a file that is read whole. Weights have none, since they are memory-mapped."""
    return next((size for ending, size in _LARGEST_FILES.items() if name.endswith(ending)), math.inf)


def check_tables(arrays: dict[str, Array], token_limit: int, is_by_drafter: bool) -> None:
    """Checks a safetensors file's arrays. All hold token ids, padded with -1, but for four that hold floats."""
    for name, array in arrays.items():
        is_floats = name in ("chances", "counts", "log_probabilities", "positions") and not is_by_drafter
        dimensions = 1 if is_by_drafter or name in ("tokens", "counts") else 2
        if (array.dtype.kind, array.ndim) != ("f" if is_floats else "i", dimensions):
            raise ValueError(f"{name} has the wrong type or shape")
        if not is_floats and array.size and not -1 <= array.min() <= array.max() < token_limit:
            raise ValueError(f"{name} has tokens that the model lacks")


def nesting(value: object) -> int:
    """The depth of a JSON value, which is 1 for a scalar."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(nesting, children), default=0)
