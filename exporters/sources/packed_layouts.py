"""Reads quantization configs, and unpacks the integer matrices of GPTQ, AWQ and compressed-tensors checkpoints."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import Config
from edgekit.exporters.sources.float_layouts import MXFP4, NVFP4, fp8_format, read_floats
from edgekit.runtimes.ir.elements import FP16, INT4, INT8, Array, Element
from edgekit.runtimes.ir.formats import GROUP_SIZES, WIDTHS, WeightFormat

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""The position within a word of each of eight consecutive outputs."""
_MODEL_OPTIMIZER = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), fp8_format()),
    "MXFP8": fp8_format(32),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
}
_COMPRESSED_FLOATS = (
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
_FOLDED = "weight_input", "weight_output"
_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class Packed(NamedTuple):
    """weight[n, k] = scales[n, groups[k]] * (codes[n, k] - zeros[n, groups[k]]), with no code or zero negative."""

    bits: int
    codes: Callable[[int, int], Array]
    """Unpacks the rows [start:stop]."""
    scales: Array
    zeros: Array
    groups: Array


class Layout(Protocol):
    format: WeightFormat
    """What the config promises for its matrices, or for most of them."""

    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Packed | LazyWeight | None:
        """The module's integers or small floats, or None if it is not quantized."""


def layout_of(settings: dict[str, Any]) -> Layout:
    layouts: dict[str, Callable[[Config], Layout]] = {"gptq": _Gptq, "awq": _Awq, "compressed-tensors": _Compressed}
    layouts |= {"modelopt": _model_optimizer, "fp8": _fp8, "mxfp4": lambda config: _Floats(MXFP4, [])}
    method = str(settings.get("quant_method")).lower()
    _require("quant_method", method, *layouts)
    return layouts[method](Config(settings))


def integer_element(bits: int, is_symmetric: bool) -> Element:
    """The type that holds such codes. Only INT4 has zero points, and INT8 has room to subtract narrower ones."""
    return next(element for element in (WIDTHS if is_symmetric else (INT4, INT8)) if element.bits >= bits)


@dataclass
class _Floats:
    format: WeightFormat
    blocks: list[tuple[int, int]]

    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> LazyWeight | None:
        return read_floats(checkpoint, module, outputs, inputs, self.blocks)


def _fp8(config: Config) -> _Floats:
    block = _block("weight_block_size", config.values.get("weight_block_size") or (128, 128))
    return _Floats(fp8_format(block[1]), [block])


def _model_optimizer(config: Config) -> _Floats:
    layers = Config(config.section("quantized_layers"))
    schemes = [Config(layers.section(name)) for name in layers.values] or [config]
    for scheme in schemes:
        _require("quant_algo", scheme.values.get("quant_algo"), *_MODEL_OPTIMIZER)
    ((format, _),) = Counter(_MODEL_OPTIMIZER[scheme.values["quant_algo"]] for scheme in schemes).most_common(1)
    sides = {scheme.integer("group_size", 128) for scheme in schemes if scheme.values["quant_algo"] == "FP8_PB_WO"}
    return _Floats(format, [(side, side) for side in sides])


class _Gptq:
    def __init__(self, config: Config) -> None:
        values = config.values
        self._version = values.get("checkpoint_format") or values.get("format") or "gptq"
        _require("checkpoint_format", "marlin" if values.get("is_marlin_format") else self._version, "gptq", "gptq_v2")
        _require("pack_dtype", values.get("pack_dtype") or "int32", "int32")
        self._group_size, self._is_symmetric = values.get("group_size"), values.get("sym") is True
        self._is_symmetric &= not values.get("dynamic")  # which can say otherwise for some modules
        self._borrows = "gptqmodel" in str(config.section("meta").get("quantizer")).lower()
        """GPTQModel subtracts 1 from whole words, so a zero point of 0 borrows from its neighbour."""
        self.format = _integer_format(config.integer("bits", 4), self._group_size, values.get("sym") is not False)

    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Packed | None:
        if (name := f"{module}.qweight") not in checkpoint:
            return None
        bits, count = _bits(checkpoint, name, 0, inputs), _length(checkpoint, f"{module}.scales", 0)
        words = checkpoint.take_packed(name, _words(inputs, bits), outputs)
        stored = checkpoint.take_packed(f"{module}.qzeros", count, _words(outputs, bits))[:]
        if self._version == "gptq" and self._borrows and 32 % bits == 0:
            zeros = _fields(stored.view(np.uint32) + np.uint32((2**32 - 1) // (2**bits - 1)), bits, outputs)
        else:
            zeros = (_fields(stored, bits, outputs) + np.uint8(self._version == "gptq")) & (2**bits - 1)
        if self._is_symmetric and (zeros != 2 ** (bits - 1)).any():
            raise CheckpointError(
                f"The zero points of {module} are not symmetric, as its config says they are. "
                f"Is its checkpoint_format really {self._version}?"
            )
        scales = checkpoint.take(f"{module}.scales", count, outputs).whole().T
        groups = _groups(checkpoint, f"{module}.g_idx", inputs, count, [self._group_size])
        return Packed(bits, lambda start, stop: _fields(words[:, start:stop].T, bits, inputs), scales, zeros.T, groups)


class _Awq:
    def __init__(self, config: Config) -> None:
        values = config.values
        _require("version", str(values.get("version") or "gemm").lower(), "gemm")
        _require("bits", values.get("bits", values.get("w_bit", 4)), 4)
        self._group_size = values.get("group_size", values.get("q_group_size"))
        self.format = _integer_format(4, self._group_size, values.get("zero_point") is False)

    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Packed | None:
        if (name := f"{module}.qweight") not in checkpoint:
            return None
        count, width = _length(checkpoint, f"{module}.scales", 0), _words(outputs, 4)
        words = checkpoint.take_packed(name, inputs, width)
        zeros = self._outputs(checkpoint.take_packed(f"{module}.qzeros", count, width)[:])[:outputs]

        def codes(start: int, stop: int) -> Array:
            return self._outputs(words[:, start // 8 : _words(stop, 4)])[start % 8 :][: stop - start]

        scales = checkpoint.take(f"{module}.scales", count, outputs).whole().T
        groups = _groups(checkpoint, f"{module}.g_idx", inputs, count, [self._group_size])
        return Packed(4, codes, scales, zeros, groups)

    @staticmethod
    def _outputs(words: Array) -> Array:
        fields = _fields(words, 4, 8 * words.shape[1]).reshape(*words.shape, 8)
        return fields[..., _AWQ_FIELDS].reshape(len(words), -1).T


class _Compressed:
    def __init__(self, config: Config) -> None:
        schemes = Config(config.section("config_groups"))
        self._group_sizes: list[object] = []
        self._blocks: list[tuple[int, int]] = []
        formats = Counter[WeightFormat]()
        for scheme in map(schemes.section, schemes.values):
            if weights := Config(scheme).section("weights"):  # or else it is about activations alone
                format = self._read_scheme(scheme.get("format") or config.values.get("format"), Config(weights))
                targets = scheme.get("targets")
                formats[format] += len(targets) if isinstance(targets, list) else 1
        _require_folded(Config(config.section("transform_config")))
        self.format = max(formats, key=formats.__getitem__, default=WeightFormat(FP16))

    def _read_scheme(self, layout: object, weights: Config) -> WeightFormat:
        values = weights.values
        _require("type", values.get("type", "int"), "int", "float")
        bits, is_symmetric = weights.integer("num_bits", 4), weights.flag("symmetric", True)
        if values.get("type") != "float":
            _require("format", layout, "pack-quantized")
            _require("strategy", values.get("strategy") or "group", "group", "channel")
            self._group_sizes.append(values.get("group_size"))
            return _integer_format(bits, values.get("group_size"), is_symmetric)
        _require("format", layout, *_COMPRESSED_FLOATS)
        _require("num_bits", bits, 4, 8)
        _require("symmetric", is_symmetric, True)
        if bits == 4:
            return MXFP4 if layout == "mxfp4-pack-quantized" else NVFP4
        if not (block := values.get("block_structure")):
            return fp8_format(max(weights.integer("group_size", 0, least=-1), 0))
        self._blocks.append(_block("block_structure", block))
        return fp8_format(self._blocks[-1][1])

    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Packed | LazyWeight | None:
        if floats := read_floats(checkpoint, module, outputs, inputs, self._blocks):
            return floats
        if (name := f"{module}.weight_packed") not in checkpoint:
            return None
        if (shape := checkpoint.take_integers(f"{module}.weight_shape", 2).tolist()) != [outputs, inputs]:
            raise CheckpointError(f"{module} has shape {shape}, but config.json implies {[outputs, inputs]}.")
        bits, count = _bits(checkpoint, name, 1, inputs), _length(checkpoint, f"{module}.weight_scale", 1)
        words = checkpoint.take_packed(name, outputs, _words(inputs, bits))
        zeros = np.full((outputs, count), 2 ** (bits - 1), np.uint8)
        if (points := f"{module}.weight_zero_point") in checkpoint:
            zeros = _fields(checkpoint.take_packed(points, _words(outputs, bits), count)[:].T, bits, outputs).T
        scales = checkpoint.take(f"{module}.weight_scale", outputs, count).whole()
        groups = _groups(checkpoint, f"{module}.weight_g_idx", inputs, count, self._group_sizes)
        return Packed(bits, lambda start, stop: _fields(words[start:stop], bits, inputs), scales, zeros, groups)


def _require_folded(transforms: Config) -> None:
    groups = Config(transforms.section("config_groups"))
    for name in groups.values:
        places = groups.section(name).get("apply") or []
        for place in places if isinstance(places, list) else [places]:
            if (location := place.get("location") if isinstance(place, dict) else place) not in _FOLDED:
                raise CheckpointError(
                    f"The checkpoint's transform {name} rotates at {location!r}, while the model runs. Only rotations "
                    f"that are folded into the weights, at {' or '.join(map(repr, _FOLDED))}, can be imported."
                )


def _integer_format(bits: int, group_size: object, is_symmetric: bool) -> WeightFormat:
    element = integer_element(min(bits, INT8.bits), is_symmetric)
    size = math.gcd(max(GROUP_SIZES), group_size if type(group_size) is int and group_size > 0 else 0)
    return WeightFormat(element, size, element is INT4 and not is_symmetric)


def _block(key: str, value: object) -> tuple[int, int]:
    try:
        return msgspec.convert(value, tuple[_Size, _Size])
    except msgspec.ValidationError as error:
        raise CheckpointError(f"In the quantization config, {key} must be two sizes, not {value!r}.") from error


def _require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise CheckpointError(
            f"The checkpoint is quantized with {key} {value!r}, and only {' or '.join(map(repr, supported))} "
            "can be imported. Export the float model, with --calibrate."
        )


def _length(checkpoint: Checkpoint, name: str, axis: int) -> int:
    if len(shape := checkpoint.shape(name)) != 2 or 0 in shape:
        raise CheckpointError(f"The tensor {name} has shape {list(shape)}, and should be a matrix.")
    return shape[axis]


def _bits(checkpoint: Checkpoint, name: str, axis: int, values: int) -> int:
    """A module's bit width. It comes from the shape, since a config can give modules widths of their own."""
    return min(8, max(1, _length(checkpoint, name, axis) * 32 // values))


def _words(values: int, bits: int) -> int:
    return -(-values * bits // 32)


def _fields(words: Array, bits: int, count: int) -> Array:
    """Unpacks `count` fields from each row of words, which is one stream of bits from the lowest."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=-1)
    else:
        stream = np.unpackbits(octets, axis=1, count=count * bits, bitorder="little")
        fields = np.packbits(stream.reshape(len(words), count, bits), axis=2, bitorder="little")
    return fields.reshape(len(words), -1)[:, :count]


def _groups(checkpoint: Checkpoint, name: str, inputs: int, count: int, sizes: list[object]) -> Array:
    if name in checkpoint:
        groups = checkpoint.take_integers(name, inputs)
        if groups.min() < 0 or groups.max() >= count:
            raise CheckpointError(f"The tensor {name} names groups that its module does not have.")
        return groups
    fitting = (size for size in sizes if type(size) is int and size > 0 and -(-inputs // size) == count)
    return np.arange(inputs) // next(fitting, -(-inputs // count))
