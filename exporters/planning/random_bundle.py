"""Models of real shapes with random weights, made in memory. They are good for timing and nothing else."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.model import LazyWeight
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import LOGITS, TARGET
from edgekit.runtimes.bundle.weights import Array, QuantizedMatrix, Weight, WeightFile

_ROPE = {"rope_type": "default", "rope_theta": 5e5}
_LLAMA_8B = Decoder(128256, 4096, 14336, 32, 8, 128, 1e-5, 4096, False, _ROPE, (0,) * 32)
SHAPES = {
    "8B": _LLAMA_8B,
    "3B": replace(_LLAMA_8B, hidden=3072, intermediate=8192, heads=24, tied=True, windows=(0,) * 28),
    "tiny": Decoder(500, 128, 256, 4, 2, 32, 1e-5, 4096, True, _ROPE, (0,)),
}
"""Llama-3.1-8B, Llama-3.2-3B, and one for trying the benchmark on the host twin."""

_HEAD_GAIN = 8  # so that the logits are as peaked as a trained model's, and drafters find something to propose


class _Ones:
    """Takes a checkpoint's place while the graph is built."""

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> LazyWeight:
        return LazyWeight.of(np.broadcast_to(np.float32(1), shape))

    def check_all_used(self) -> None:
        pass


class RandomBundle(Bundle):
    def __init__(self, decoder: Decoder, group_size: int, head_bits: int, signed: bool = True) -> None:
        self._identity = fingerprint(decoder, group_size, head_bits, signed)
        model = decoder.build(_Ones())
        graph = model.graphs[TARGET]
        head = next(call.inputs[1] for call in graph.calls if call.output == LOGITS)
        self.folder = Path()
        self.weight_file = WeightFile(Path(__file__))  # there are no pages to release
        self.graphs = {TARGET: replace(graph, caches=tuple(replace(cache, dtype="float16") for cache in graph.caches))}
        self.weights: dict[str, Weight] = {}
        for name, weight in model.weights.items():
            if len(weight.shape) == 1:
                self.weights[name] = weight.floats(0, weight.shape[0])
            else:
                bits, gain = (head_bits, _HEAD_GAIN) if name == head else (4, 1)
                self.weights[name] = _random_matrix(*weight.shape, bits, group_size, gain, signed)

    @property
    def identity(self) -> str:
        return self._identity

    def read_arrays(self, name: str) -> dict[str, Array]:
        return {}


@functools.lru_cache(maxsize=8)  # layers share their values on the host, and have copies of their own on the GPU
def _random_matrix(outputs: int, inputs: int, bits: int, group_size: int, gain: float, signed: bool) -> QuantizedMatrix:
    random, groups = np.random.default_rng(0), (outputs, inputs // group_size)
    codes = random.integers(256, size=(*groups, group_size * bits // 8), dtype=np.uint8)
    scale = gain * (12 / inputs) ** 0.5 / 2**bits
    return QuantizedMatrix(
        codes, random.choice(np.array([-scale if signed else scale, scale], np.float16), groups), bits
    )
