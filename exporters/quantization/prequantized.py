"""Imports a quantized checkpoint's matrices with their exact values, or says why it cannot."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.quantization.precision import check_range
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import Config, read_json
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.sources.packed_layouts import Layout, Packed
from edgekit.runtimes.ir.elements import INT4, INT8, Array
from edgekit.runtimes.ir.formats import GROUP_SIZES, WeightFormat
from edgekit.runtimes.ir.graph import TARGET, Call
from edgekit.runtimes.ir.weights import QuantizedMatrix

_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_TABLES = ("model.embed_tokens", "lm_head.")

log = logging.getLogger("edgekit")


def quantization_settings(source: Source, config: Config) -> dict[str, Any]:
    """The checkpoint's quantization config, which is empty for a float one."""
    settings = config.section("quantization_config")
    for name, method in _OLDER_FILES.items():
        if path := source.find(name):
            settings = {"quant_method": method} | read_json(path) | settings
    return settings


def import_model(architecture: Decoder, checkpoint: Checkpoint, layout: Layout, as_floats: bool) -> Model:
    tensors = _Unpacked(checkpoint, layout, as_floats, architecture.mlp_headroom)
    model = architecture.build(tensors)
    if not tensors.has_packed:
        raise CheckpointError(
            "The checkpoint holds only floats, yet says that it is quantized. Remove quantization_config from its "
            f"config.json, and any {' or '.join(_OLDER_FILES)}."
        )
    if tensors.worst_scale_error:
        log.warning(
            "Bundles hold scales in fp16, and some of this checkpoint's are finer. They move by up to %.1g of "
            "their row's largest. `--quant fp32` keeps them exactly.",
            tensors.worst_scale_error,
        )
    stored = {name: architecture.storage.locate(name)[0] for name in model.weights}
    orders = {name: tensors.orders[own] for name, own in stored.items() if own in tensors.orders}
    return _with_input_orders(model, orders)


class _Unpacked:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, as_floats: bool, mlp_headroom: float) -> None:
        self._checkpoint, self._layout, self._as_floats = checkpoint, layout, as_floats
        self._mlp_headroom = mlp_headroom
        self.orders: dict[str, Array] = {}
        """The permutation of the inputs, for each matrix whose groups are scattered by activation order."""
        self.has_packed, self.worst_scale_error = False, 0.0

    def __contains__(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return any(each in self._checkpoint for each in (name, f"{module}.qweight", f"{module}.weight_packed"))

    def check_all_used(self) -> None:
        self._checkpoint.check_all_used()

    def take(self, name: str, *shape: int) -> LazyWeight:
        module, checkpoint = name.removesuffix(".weight"), self._checkpoint
        if len(shape) != 2 or not (packed := self._layout.read(checkpoint, module, *shape)):
            return checkpoint.take(name, *shape)
        self.has_packed = True
        if (bias := f"{module}.bias") in checkpoint and not checkpoint.as_stored(bias).any():
            checkpoint.ignore(bias)  # some tools give every module one
        return _in_floats(packed, shape) if self._as_floats else self._in_integers(name, packed, shape)

    def _in_integers(self, name: str, packed: Packed, shape: tuple[int, ...]) -> LazyWeight:
        order = np.argsort(packed.groups, kind="stable")
        size, groups = _whole_groups(name, packed.groups[order])
        element = INT4 if packed.bits <= INT4.bits else INT8
        scales, zeros = self._in_fp16(name, packed.scales)[:, groups], packed.zeros[:, groups]
        keeps_zeros = element is INT4 and bool((zeros != 2 ** (packed.bits - 1)).any())
        if is_scattered := bool((np.diff(order) < 0).any()):
            self.orders[name] = order
        if name.startswith(_TABLES) and (is_scattered or keeps_zeros):
            raise _inexact(name, "an embedding or a head cannot have zero points or scattered groups")
        read_codes = packed.codes  # so that the wide scales are not kept

        def rows(start: int, stop: int) -> QuantizedMatrix:
            codes = read_codes(start, stop)[:, order if is_scattered else slice(None)].reshape(stop - start, -1, size)
            if keeps_zeros:
                return QuantizedMatrix(INT4.pack(codes), scales[start:stop], INT4, INT4.pack(zeros[start:stop]))
            codes = codes.astype(np.int16) - zeros[start:stop, :, None] + element.middle
            if codes.min() < 0 or codes.max() >= 2 * element.middle:
                raise _inexact(name, "8-bit matrices cannot have zero points")
            return QuantizedMatrix(element.pack(codes), scales[start:stop], element)

        return LazyWeight(shape, rows, WeightFormat(element, size, keeps_zeros))

    def _in_fp16(self, name: str, scales: Array) -> Array:
        check_range(name, scales)
        headroom = self._mlp_headroom if name.endswith("mlp.up_proj.weight") else 1  # small scales lose bits to it
        fp16: Array = (scales / headroom).astype(np.float16) * headroom
        errors = np.abs(fp16 - scales) / np.maximum(np.abs(scales).max(axis=1, keepdims=True), 1e-30)
        self.worst_scale_error = max(self.worst_scale_error, float(errors.max()))
        return fp16


def _whole_groups(name: str, groups: Array) -> tuple[int, Array]:
    """A group size that the kernels take, and the checkpoint's group for each such group. Larger ones are split."""
    for size in reversed(GROUP_SIZES):
        if len(groups) % size == 0 and np.array_equal(groups[::size], groups[size - 1 :: size]):
            return size, groups[::size]
    raise _inexact(name, f"its groups are not multiples of {GROUP_SIZES[0]} weights")


def _inexact(name: str, cause: str) -> CheckpointError:
    return CheckpointError(
        f"No backend can hold {name} exactly in integers: {cause}. `--quant fp32` widens it exactly, "
        "and `--quant fp16` nearly so."
    )


def _in_floats(packed: Packed, shape: tuple[int, ...]) -> LazyWeight:
    def rows(start: int, stop: int) -> Array:
        centred = packed.codes(start, stop).astype(np.float32) - packed.zeros[start:stop, packed.groups]
        values: Array = centred * packed.scales[start:stop, packed.groups]
        return values

    return LazyWeight(shape, rows)


def _with_input_orders(model: Model, orders: dict[str, Array]) -> Model:
    """Permutes these matrices' inputs at run time, since kernels need a group's weights side by side."""
    graph, weights = model.graphs[TARGET], dict(model.weights)
    calls: dict[str, Call] = {}
    for call in graph.calls:
        if call.function == "Linear" and (order := orders.get(call.inputs[1])) is not None:
            places = f"order.{hashlib.sha256(order.tobytes()).hexdigest()[:12]}"  # siblings share theirs
            weights[places], ordered = LazyWeight.of(order.astype(np.float32)), f"{call.inputs[0]}_{places}"
            calls[ordered] = Call("Spread", (call.inputs[0], places), ordered)
            call = replace(call, inputs=(ordered, call.inputs[1]))
        calls[call.output] = call
    return replace(model, graphs={TARGET: replace(graph, calls=tuple(calls.values()))}, weights=weights)
