"""Copies a bundle's weights to the device, in the layout that kernels/cuda/matrix.cuh describes."""

from typing import NamedTuple

import numpy as np

from edgekit.runtimes.backends.cuda.arena import Arena, Block
from edgekit.runtimes.backends.cuda.arguments import CHUNK, GATE, PLACE_HEADS, Matrix, PackArguments
from edgekit.runtimes.backends.cuda.device import Launch
from edgekit.runtimes.backends.cuda.kernels import MEMORY, Kernels, blocks_for
from edgekit.runtimes.backends.kernel_formats import group_values
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

STAGING_BYTES = 16 << 20
"""The size of the staging buffer, which is the most of the weights that is ever held twice."""


class Projection(NamedTuple):
    weight: str
    bias: str | None = None


class Shape(NamedTuple):
    """All that a matmul's speed depends on, apart from its rows."""

    format: WeightFormat
    tiles: int
    chunks: int


class PackedMatrix:
    """One or more projections of one input, as one matrix. `lines` has the packed row of each one's outputs."""

    def __init__(self, arena: Arena, weights: list[Weight], lines: list[Array], biases: list[Array | None]) -> None:
        self.weights, self.lines, self.biases = weights, lines, biases
        form, self.inputs = WeightFormat.of(weights[0]), weights[0].shape[1]
        tiles, chunks = blocks_for(sum(map(len, lines)), 16), blocks_for(self.inputs, CHUNK)
        self.shape = Shape(form, tiles, chunks)
        self._groups = chunks * CHUNK // form.group_size << form.has_zero_points if form.group_size else 0
        self.codes = arena.reserve(tiles * 16 * chunks * CHUNK * form.bits // 8)
        self.scales = arena.reserve(tiles * 16 * self._groups * 2)
        self.bias = arena.reserve(tiles * 16 * 4 if any(bias is not None for bias in biases) else 0)

    def describe(self) -> Matrix:
        form, tiles, chunks = self.shape
        layout = self._groups, form.bits, (form.group_size // 64).bit_length(), form.has_zero_points
        return Matrix(self.codes.address, self.scales.address, tiles, chunks, *layout)


class PackedWeights:
    def __init__(self, bundle: Bundle) -> None:
        self.arena = Arena()
        self._bundle, self.stored = bundle, bundle.weights
        self._matrices: dict[object, PackedMatrix] = {}
        self._vectors: dict[str, Block] = {}

    def vector(self, name: str) -> Block:
        if name not in self._vectors:
            self._vectors[name] = self.arena.reserve(self._bundle.weights[name].nbytes)
        return self._vectors[name]

    def matrix(self, projections: tuple[Projection, ...], epilogue: int, head_size: int = 0) -> PackedMatrix:
        """The packed matrix of these projections. It is shared, so an LM head tied to the embedding is held once."""
        key = projections, epilogue, head_size
        if key not in self._matrices:
            weights = [self._bundle.weights[projection.weight] for projection in projections]
            lines = _arrange([weight.shape[0] for weight in weights], epilogue, head_size)
            biases = [as_floats(self._bundle.weights[bias]) if bias else None for _, bias in projections]
            self._matrices[key] = PackedMatrix(self.arena, weights, lines, biases)
        return self._matrices[key]

    def upload(self, kernels: Kernels) -> None:
        device = kernels.device
        for name, block in self._vectors.items():
            device.upload(block.address, as_floats(self._bundle.weights[name]))
        size = max(max(STAGING_BYTES, _staged_row_bytes(matrix.weights[0])) for matrix in self._matrices.values())
        staging = Block(size, device.allocate(size))
        for matrix in self._matrices.values():
            bias = np.zeros(matrix.shape.tiles * 16, np.float32)
            for weight, lines, own_bias in zip(matrix.weights, matrix.lines, matrix.biases, strict=True):
                self._pack(kernels, matrix, weight, lines, staging)
                bias[lines] = 0 if own_bias is None else own_bias
            if matrix.bias.size:
                device.upload(matrix.bias.address, bias)
        device.free(staging.address)

    def _pack(self, kernels: Kernels, matrix: PackedMatrix, weight: Weight, lines: Array, staging: Block) -> None:
        device, at_once = kernels.device, staging.size // _staged_row_bytes(weight)
        for first in range(0, len(lines), at_once):
            rows, own_lines = weight[first : first + at_once], lines[first : first + at_once]
            arguments, address = PackArguments(matrix.describe(), inputs=matrix.inputs), staging.address
            for name, part in {"lines": own_lines, **_parts(rows)}.items():  # the widest type first keeps each aligned
                device.upload(address, part)
                setattr(arguments, name, address)
                address += part.nbytes
            device.launch(Launch(kernels.get(MEMORY, "pack"), (len(own_lines), 1, 1), 128, arguments))
            self._bundle.weight_file.release_pages()


def _parts(x: Weight) -> dict[str, Array]:
    return {"scales": group_values(x).groups, "codes": x.codes} if isinstance(x, QuantizedMatrix) else {"codes": x}


def _staged_row_bytes(weight: Weight) -> int:
    return 4 + sum(part.nbytes for part in _parts(weight[:1]).values())


def _arrange(counts: list[int], epilogue: int, head_size: int) -> list[Array]:
    """Each projection's packed rows. What the epilogue combines is adjacent: gate and up, or a RoPE pair."""
    outputs = [np.arange(count, dtype=np.int32) for count in counts]
    if epilogue == GATE:
        return [2 * outputs[0], 2 * outputs[1] + 1]
    if epilogue == PLACE_HEADS:
        for lines in outputs[:-1]:
            lines[:] = lines.reshape(-1, head_size // 2, 2).transpose(0, 2, 1).ravel()
    return [lines + sum(counts[:index]) for index, lines in enumerate(outputs)]
