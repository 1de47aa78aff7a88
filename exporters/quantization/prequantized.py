"""Imports a quantized checkpoint's matrices with their exact values, or says why it cannot."""

import logging
import re
from dataclasses import replace
from typing import Any

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.vector_steps import VectorStep, with_vector_steps
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.quantization.precision import check_range
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import Config, read_json
from edgekit.exporters.sources.expert_stacks import is_stack, made_when_read, stack_name
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.sources.packed_layouts import Layout, Packed, integer_element
from edgekit.runtimes.ir.elements import INT4, Array
from edgekit.runtimes.ir.formats import GROUP_SIZES, QUANTIZED_FORMATS, WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_TABLES = ("model.embed_tokens", "lm_head.")
_MODEL_OPTIMIZER_FILE = "hf_quant_config.json"
_CODE_ENDINGS = (".qweight", ".weight_packed", "_blocks")
_OF_ACTIVATIONS = re.compile(
    r".*\.((input|output|activation|q|k|v|kv)_(scale|global_scale|zero_point)|[kv]_proj\.[kv]_bias)"
)

log = logging.getLogger("edgekit")


def quantization_settings(source: Source, config: Config) -> dict[str, Any]:
    """The checkpoint's quantization config, which is empty for a float one."""
    settings = config.section("quantization_config")
    for name, method in _OLDER_FILES.items():
        if path := source.find(name):
            settings = {"quant_method": method} | read_json(path) | settings
    if path := source.find(_MODEL_OPTIMIZER_FILE):
        settings = {"quant_method": "modelopt"} | Config(read_json(path), path.name).section("quantization") | settings
    return settings


def import_model(architecture: Decoder, checkpoint: Checkpoint, layout: Layout, widens: bool) -> Model:
    unused = [name for name in checkpoint if _OF_ACTIVATIONS.fullmatch(name)]
    checkpoint.skip(*unused)
    tensors = _Unpacked(checkpoint, layout, widens, architecture)
    model = architecture.build(tensors)
    if not tensors.has_packed:
        raise CheckpointError(
            "The checkpoint holds only floats, yet says that it is quantized. Remove quantization_config from its "
            f"config.json, and any {', '.join(_OLDER_FILES)} or {_MODEL_OPTIMIZER_FILE}."
        )
    if unused and not widens:
        log.info(
            "The checkpoint's scales for activations and the KV cache are left out: only its weights are quantized."
        )
    if tensors.worst_scale_error:
        log.warning(
            "Bundles hold scales in fp16, and some of this checkpoint's are finer. They move by up to %.1g of "
            "their row's largest. `--quant fp32` keeps them exactly.",
            tensors.worst_scale_error,
        )
    stored = {name: architecture.storage.locate(name)[0] for name in model.weights}
    steps = {name: tensors.input_steps[own] for name, own in stored.items() if own in tensors.input_steps}
    return with_vector_steps(model, steps, {})


class _Unpacked:
    def __init__(self, checkpoint: Checkpoint, layout: Layout, widens: bool, architecture: Decoder) -> None:
        self._checkpoint, self._layout, self._widens = checkpoint, layout, widens
        self._mlp_headroom, self._routers = architecture.mlp_headroom, architecture.routers
        self.input_steps: dict[str, VectorStep] = {}
        self.has_packed, self.worst_scale_error = False, 0.0

    def __contains__(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return name in self._checkpoint or any(module + ending in self._checkpoint for ending in _CODE_ENDINGS)

    def check_all_used(self) -> None:
        self._checkpoint.check_all_used()

    def take(self, name: str, *shape: int) -> LazyWeight:
        return made_when_read(lambda: self._read(name, shape)) if stack_name(name) != name else self._read(name, shape)

    def _read(self, name: str, shape: tuple[int, ...]) -> LazyWeight:
        module, checkpoint = name.removesuffix(".weight"), self._checkpoint
        if is_stack(name) and name in checkpoint and checkpoint.dtype(name).startswith(("F8", "U8")):
            raise CheckpointError(
                f"{checkpoint.stored_name(name)} holds all of a layer's experts in {checkpoint.dtype(name)}. Quantized "
                "experts are imported with a module for each, or as gpt-oss's blocks. Export the float model."
            )
        if len(shape) != 2 or not (packed := self._layout.read(checkpoint, module, *shape)):
            return checkpoint.take(name, *shape)
        self.has_packed = True
        if (bias := f"{module}.bias") in checkpoint and not checkpoint.as_stored(bias).any():
            checkpoint.skip(bias)  # some tools give every module one
        widens = self._widens or name in self._routers
        if isinstance(packed, LazyWeight):
            return self._in_small_floats(name, packed, widens)
        return _in_floats(packed, shape) if widens else self._in_integers(name, packed, shape)

    def _add_input_step(self, name: str, step: VectorStep, cause: str) -> None:
        if is_stack(stack_name(name)):
            raise _inexact(name, f"experts share their input, so one cannot have {cause}")
        self.input_steps[name] = step

    def _in_small_floats(self, name: str, matrix: LazyWeight, widens: bool) -> LazyWeight:
        """AWQ's scales for the inputs remain where Model Optimizer found no norm to fold them into."""
        inputs, factors = matrix.shape[1], None
        if (awq := f"{name.removesuffix('.weight')}.pre_quant_scale") in self._checkpoint:
            factors = self._checkpoint.take(awq, inputs).whole()
        if widens:
            return matrix.map(lambda values: values if factors is None else values * factors)
        if matrix.format not in QUANTIZED_FORMATS or inputs % matrix.format.input_multiple:
            raise _inexact(name, f"its rows or blocks are not multiples of {GROUP_SIZES[0]} weights")
        if factors is not None:
            if name.startswith(_TABLES):
                raise _inexact(name, "an embedding or a head cannot have scales for its inputs")
            self._add_input_step(name, VectorStep("Multiply", factors), "scales for it (pre_quant_scale)")

        def rows(start: int, stop: int) -> Weight:
            part = matrix.rows(start, stop)
            assert isinstance(part, QuantizedMatrix)
            check_range(name, as_floats(part.scales))
            return part

        return replace(matrix, rows=rows)

    def _in_integers(self, name: str, packed: Packed, shape: tuple[int, ...]) -> LazyWeight:
        order = np.argsort(packed.groups, kind="stable")
        size, groups = _whole_groups(name, packed.groups[order])
        scales, zeros = self._in_fp16(name, packed.scales)[:, groups], packed.zeros[:, groups]
        is_symmetric = bool((zeros == 2 ** (packed.bits - 1)).all())
        if stack_name(name) != name and self._layout.format.has_zero_points and packed.bits <= INT4.bits:
            is_symmetric = False  # an expert that happens to be must still have its neighbours' format
        element = integer_element(packed.bits, is_symmetric)
        keeps_zeros = element is INT4 and not is_symmetric
        if is_scattered := bool((np.diff(order) < 0).any()):
            # Kernels need a group side by side.
            self._add_input_step(name, VectorStep("Spread", order), "its own order of it (act-order)")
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
        f"No backend can hold {name} exactly as it is: {cause}. `--quant fp32` widens it exactly, "
        "and `--quant fp16` nearly so."
    )


def _in_floats(packed: Packed, shape: tuple[int, ...]) -> LazyWeight:
    def rows(start: int, stop: int) -> Array:
        centred = packed.codes(start, stop).astype(np.float32) - packed.zeros[start:stop, packed.groups]
        values: Array = centred * packed.scales[start:stop, packed.groups]
        return values

    return LazyWeight(shape, rows)
