"""Unpacks the integer matrices of GPTQ, AWQ and compressed-tensors checkpoints."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.ir.elements import Array

_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""The position within a word of each of eight consecutive outputs."""


class Packed(NamedTuple):
    """weight[n, k] = scales[n, groups[k]] * (codes[n, k] - zeros[n, groups[k]]), with no code or zero negative."""

    bits: int
    codes: Callable[[int, int], Array]
    """Unpacks the rows [start:stop]."""
    scales: Array
    zeros: Array
    groups: Array


class Layout(Protocol):
    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Packed | None:
        """The module's quantized matrix, or None if it is stored in floats."""


def layout_of(settings: dict[str, Any]) -> Layout:
    layouts: dict[str, Callable[[Config], Layout]] = {"gptq": _Gptq, "awq": _Awq, "compressed-tensors": _Compressed}
    method = str(settings.get("quant_method")).lower()
    _require("quant_method", method, *layouts)
    return layouts[method](Config(settings))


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
        self._group_sizes = []
        for scheme in map(schemes.section, schemes.values):
            weights = Config(scheme).section("weights")
            _require("format", scheme.get("format") or config.values.get("format"), "pack-quantized")
            _require("type", weights.get("type", "int"), "int")
            _require("strategy", weights.get("strategy") or "group", "group", "channel")
            _require("input_activations", scheme.get("input_activations") or None, None)
            self._group_sizes.append(weights.get("group_size"))
        _require("transform_config", config.values.get("transform_config") or None, None)

    def read(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> Packed | None:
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
