"""A GGUF model, whole or split: its settings and its tensors, under llama.cpp's names."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.config import Config
from edgekit.exporters.sources.gguf.blocks import FLOAT_TYPES, can_dequantize, dequantize
from edgekit.exporters.sources.gguf.header import Blob, LocalBlob, Tensor, read_header
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.files import remembered_digest
from edgekit.runtimes.ir.elements import Array

GGUF = "gguf"
_MOST_SMALL_BYTES = 1 << 16
_PROJECTOR = "a vision or audio encoder (an mmproj). Name the language model's own file"
_NOT_MODELS = {
    "adapter": "a LoRA adapter. Merge it with llama-export-lora, or name PEFT's own adapter with --adapter",
    "imatrix": "an importance matrix, and holds no model",
    **dict.fromkeys(("mmproj", "clip-vision", "clip"), _PROJECTOR),
}


class ModelFile:
    def __init__(self, parts: Sequence[Blob]) -> None:
        """Reads only the headers."""
        self.name, self._parts = parts[0].name, parts
        headers = [read_header(part) for part in parts]
        values = headers[0][0]
        self.architecture = str(values.get("general.architecture"))
        self.settings = Config({key.removeprefix(f"{self.architecture}."): values[key] for key in values}, self.name)
        """Without the architecture's name, which starts many keys."""
        self.tensors = {tensor.name: tensor for _, tensors in headers for tensor in tensors}
        for kind in (str(values.get("general.type")), self.architecture):
            if kind in _NOT_MODELS:
                raise CheckpointError(f"{self.name} is {_NOT_MODELS[kind]}.")
        self._check_parts([Config(own, self.name) for own, _ in headers], sum(len(own) for _, own in headers))
        if unknown := sorted(x.name for x in {each.type for each in self.tensors.values()} if not can_dequantize(x)):
            raise CheckpointError(f"{self.name} has tensors in {unknown[0]}, which the gguf package cannot read.")

    @property
    def is_quantized(self) -> bool:
        return any(tensor.type.name not in FLOAT_TYPES for tensor in self.tensors.values())

    @property
    def identity(self) -> str:
        """A hash of every tensor, which is the same however the file is split."""
        digests = (json.loads(remembered_digest(path, GGUF, _digest_tensors)) for path in self.download())
        return fingerprint(sorted(item for each in digests for item in each.items()))

    def download(self) -> list[Path]:
        return [part.path for part in self._parts]

    def require(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise CheckpointError(f"{self.name} lacks the tensor {name}.")
        return self.tensors[name]

    def small(self, name: str) -> Array:
        """A vector that stands for settings. It is read without a download."""
        if (tensor := self.require(name)).nbytes > _MOST_SMALL_BYTES:
            raise CheckpointError(f"In {self.name}, {name} cannot have the shape {list(tensor.shape)}.")
        content = tensor.blob.read(tensor.start, tensor.start + tensor.nbytes)
        return dequantize(np.frombuffer(content, np.uint8), tensor.type)

    def _check_parts(self, headers: list[Config], tensors: int) -> None:
        for place, (part, own) in enumerate(zip(self._parts, headers, strict=True)):
            number, count = own.integer("split.no", 0, least=0), max(own.integer("split.count", 1, least=0), 1)
            if (number, count) != (place, len(headers)):
                raise CheckpointError(
                    f"{part.name} is part {number + 1} of {count}. All parts must lie side by side, with names "
                    f"that end like -{number + 1:05}-of-{count:05}.gguf."
                )
        if {tensors, self.settings.integer("split.tensors.count", tensors, least=0)} != {len(self.tensors)}:
            raise CheckpointError(f"{self.name} holds a tensor twice, or its parts belong to different models.")


def _digest_tensors(path: Path) -> str:
    _, tensors = read_header(LocalBlob(path))
    return json.dumps({x.name: [x.type.name, x.shape, hashlib.sha256(x.rows.data).hexdigest()] for x in tensors})
