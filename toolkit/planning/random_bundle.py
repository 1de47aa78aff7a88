"""Models of real shapes with random weights, made in memory. They are good for timing and nothing else."""

import functools
from pathlib import Path

import numpy as np

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.quantization.precision import Precision, choose_formats
from edgekit.planning.workload import ShapesOnly, workload_of
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.cost import Workload
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import Manifest
from edgekit.runtimes.bundle.weight_file import WeightFile
from edgekit.runtimes.ir.elements import FP16, INT4, Array, Element
from edgekit.runtimes.ir.formats import MOST_STAGED_CODE, WeightFormat
from edgekit.runtimes.ir.graph import TARGET, mapped_weights
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight

_HEAD_GAIN = 8  # so that the logits are as peaked as a trained model's, and drafters find something to propose
_STEP_BIAS = -4  # so that a recurrent head keeps about 95% of its state at each token


def llama_shape(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int, vocabulary: int) -> Decoder:
    rope = {"rope_type": "default", "rope_theta": 5e5}
    sizes = vocabulary, hidden, intermediate, heads, kv_heads, hidden // heads
    return Decoder(*sizes, epsilon=1e-5, max_context=4096, tied=False, rope=rope, windows=(0,) * layers)


class RandomBundle(Bundle):
    def __init__(
        self,
        decoder: Decoder,
        group_size: int | None,
        head: Element | None,
        signed: bool = True,
        layers: Element = INT4,
    ) -> None:
        """Without a group size and a head's type, it has the formats of a default export."""
        model = decoder.build(ShapesOnly())
        is_quantized = layers.is_integer or (head or layers).is_integer
        formats = choose_formats(
            model, Precision(layers.value, group_size if is_quantized else None, head.value if head else None)
        )
        shapes = [weight.shape for weight in model.weights.values()]
        self._identity = fingerprint(model.graphs, shapes, formats, decoder.max_context, signed)
        self.folder, self.manifest = Path(), Manifest({}, {}, decoder.max_context, [], {}, {})
        self.weight_file = WeightFile(Path(__file__))  # there are no pages to release
        self.graphs = {TARGET: model.graphs[TARGET].with_caches(FP16)}
        self.weights: dict[str, Weight] = {}
        self.drafts = {}
        shared_matrix = functools.cache(_random_matrix)  # it may have over 8 shapes
        mapped = mapped_weights(model.graphs)
        for name, weight in model.weights.items():
            if name in mapped:
                self.weights[name] = _repeated(
                    _random_matrix(1, weight.shape[1], formats[name], 1, signed), weight.shape[0]
                )
            elif name in formats:
                gain = _HEAD_GAIN if name == model.head.writer else 1
                self.weights[name] = shared_matrix(*weight.shape, formats[name], gain, signed)
            else:
                self.weights[name] = weight.whole() * (_STEP_BIAS if name.endswith(".dt_bias") else 1)

    @property
    def identity(self) -> str:
        return self._identity

    def workload(self) -> Workload:
        return workload_of(self.target, {name: LazyWeight.of(weight) for name, weight in self.weights.items()})

    def read_arrays(self, name: str) -> dict[str, Array]:
        return {}


@functools.lru_cache(maxsize=8)  # layers share their values on the host, and have copies of their own on the GPU
def _random_matrix(outputs: int, inputs: int, format: WeightFormat, gain: float, signed: bool) -> Weight:
    random, element, group_size = np.random.default_rng(0), format.element, format.group_size
    if not element.is_integer:
        return np.asarray(random.standard_normal((outputs, inputs), np.float32) * gain / inputs**0.5, np.float16)
    groups = outputs, inputs // group_size
    codes = random.integers(256, size=(*groups, group_size * element.bits // 8), dtype=np.uint8)
    scale = gain * (12 / inputs) ** 0.5 / 2**element.bits
    scales = random.choice(np.array([-scale if signed else scale, scale], np.float16), groups)
    codes = codes.clip(max=MOST_STAGED_CODE) if format.has_two_stages else codes
    return QuantizedMatrix(codes, scales, element, has_two_stages=format.has_two_stages)


def _repeated(row: Weight, count: int) -> Weight:
    """A table of equal rows, in the memory of one."""
    if not isinstance(row, QuantizedMatrix):
        return np.broadcast_to(row, (count, *row.shape[1:]))
    parts = row.parts
    return QuantizedMatrix.from_parts(
        row.format, lambda name: np.broadcast_to(parts[name], (count, *parts[name].shape[1:]))
    )
