"""A checkpoint's tensors. Each must be used, and have the shape that the config implies."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from edgekit.errors import CheckpointError
from edgekit.exporters.config import read_json
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.source import Source
from edgekit.runtimes.bundle.weights import Array

_INDEX = "model.safetensors.index.json"
_IGNORED = ".rotary_emb.inv_freq"  # old checkpoints saved this buffer
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self._slices: dict[str, Any] = {}
        for path in _tensor_files(source):
            try:
                file: Any = safe_open(path, framework="numpy")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from error
            for name in file.keys():  # noqa: SIM118  (not a dictionary)
                if name in self._slices:
                    raise CheckpointError(f"The tensor {name} is in more than one of the checkpoint's files.")
                self._slices[name] = file.get_slice(name)
        self._unused = {name for name in self._slices if not name.endswith(_IGNORED)}

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def take(self, name: str, *shape: int) -> LazyWeight:
        if name not in self._slices:
            raise CheckpointError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        tensor = self._slices[name]
        if tensor.get_dtype() not in _FLOAT_TYPES:
            raise CheckpointError(f"The tensor {name} is {tensor.get_dtype()}. Only float checkpoints can be exported.")
        if tuple(tensor.get_shape()) != shape:
            raise CheckpointError(
                f"The tensor {name} has shape {tensor.get_shape()}, but config.json implies {list(shape)}."
            )
        self._unused.discard(name)

        def rows(start: int, stop: int) -> Array:
            values: Array = tensor[start:stop].astype(np.float32)
            if not np.isfinite(values).all():
                raise CheckpointError(f"The tensor {name} holds NaN or infinity.")
            return values

        return LazyWeight(shape, rows)

    def check_all_used(self) -> None:
        if unused := sorted(self._unused):
            more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
            raise CheckpointError(
                f"The checkpoint has tensors that its config.json does not account for: {', '.join(unused[:3])}{more}."
            )


def _tensor_files(source: Source) -> list[Path]:
    if single := source.find("model.safetensors"):
        return [single]
    index = source.find(_INDEX)
    if not index:
        raise CheckpointError(f"{source.name} has no model.safetensors or {_INDEX}. Only safetensors can be exported.")
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise CheckpointError(f"{index} must have a weight_map that names files beside it.")
    return [source.require(name, f"{_INDEX} lists it.") for name in sorted(set(shards.values()))]
