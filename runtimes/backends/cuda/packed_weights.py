"""Copies a bundle's weights to the device, in the layout that kernels/cuda/matrix.cuh describes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edgekit.runtimes.backends.cuda.arena import Arena, Block
from edgekit.runtimes.backends.cuda.arguments import CHUNK, GATE, PLACE_HEADS, Matrix, PackArguments, PackedItems
from edgekit.runtimes.backends.cuda.device import Launch
from edgekit.runtimes.backends.cuda.kernels import MEMORY, Kernels, blocks_for, threads_for
from edgekit.runtimes.backends.cuda.matrix_layout import Records, Shape, is_interleaved
from edgekit.runtimes.backends.derived_matrices import KernelWeight
from edgekit.runtimes.backends.kernel_formats import code_table, group_values
from edgekit.runtimes.bundle.weight_file import WeightFile
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import Experts
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

STAGING_BYTES = 16 << 20
"""The size of the staging buffer, which is the most of the weights that is ever held twice."""


class Projection(NamedTuple):
    weight: str
    bias: str | None = None


class PackedMatrix:
    """One or more projections of one input, as one matrix. `lines` has the packed row of each one's outputs."""

    def __init__(
        self,
        arena: Arena,
        weights: list[KernelWeight],
        lines: list[Array],
        biases: list[Array | None],
        experts: Experts | None,
    ) -> None:
        self.weights, self.lines, self.biases = weights, lines, biases
        tiles, chunks = blocks_for(sum(map(len, lines)), 16), blocks_for(weights[0].shape[1], CHUNK)
        self.shape = Shape(WeightFormat.of(weights[0]), tiles, chunks, experts)
        self._parts = [arena.reserve(size) for size in self.shape.part_bytes]
        self.bias = arena.reserve(tiles * 16 * 4 if any(bias is not None for bias in biases) else 0)

    def describe(self) -> Matrix:
        form, tiles, chunks, _ = self.shape
        table = tuple(word ^ 0x80808080 for word in code_table(form))
        return Matrix(*(part.address for part in self._parts), tiles, chunks, table)


class PackedWeights:
    def __init__(self, stored: Mapping[str, KernelWeight], file: WeightFile) -> None:
        self.arena = Arena()
        self.stored, self.file = stored, file
        self._matrices: dict[object, PackedMatrix] = {}
        self._vectors: dict[str, Block] = {}

    def floats(self, name: str, rows: slice | Array = slice(None)) -> Array:
        """A weight's values on the host."""
        return as_floats(self.stored[name][rows])

    def vector(self, name: str) -> Block:
        if name not in self._vectors:
            self._vectors[name] = self.arena.reserve(self.floats(name).nbytes)
        return self._vectors[name]

    def matrix(
        self, projections: tuple[Projection, ...], epilogue: int, head_size: int = 0, experts: Experts | None = None
    ) -> PackedMatrix:
        """The packed matrix of these projections. It is shared, so an LM head tied to the embedding is held once."""
        key = projections, epilogue == GATE, head_size, experts
        if key not in self._matrices:
            weights = [self.stored[projection.weight] for projection in projections]
            lines = _arrange([weight.shape[0] for weight in weights], epilogue, head_size)
            biases = [self.floats(bias) if bias else None for _, bias in projections]
            self._matrices[key] = PackedMatrix(self.arena, weights, lines, biases, experts)
        return self._matrices[key]

    def upload(self, kernels: Kernels) -> None:
        device = kernels.device
        for name, block in self._vectors.items():
            device.upload(block.address, self.floats(name))
        size = max(max(STAGING_BYTES, _staged_row_bytes(matrix.weights[0])) for matrix in self._matrices.values())
        staging = Block(size, device.allocate(size))
        for matrix in self._matrices.values():
            bias = np.zeros(matrix.shape.tiles * 16, np.float32)
            for weight, lines, own_bias in zip(matrix.weights, matrix.lines, matrix.biases, strict=True):
                at_once = staging.size // _staged_row_bytes(weight)
                for rows in (slice(first, first + at_once) for first in range(0, len(lines), at_once)):
                    _pack(kernels, matrix, weight[rows], lines[rows], staging.address)
                    self.file.release_pages()
                bias[lines] = 0 if own_bias is None else own_bias
            if matrix.bias.size:
                device.upload(matrix.bias.address, bias)
        device.free(staging.address)


def _pack(kernels: Kernels, matrix: PackedMatrix, rows: Weight, lines: Array, staging: int) -> None:
    def stage(part: Array) -> int:
        nonlocal staging
        if part.size:
            kernels.device.upload(staging, part)
        staging += part.nbytes
        return staging - part.nbytes

    def items(part: Array, to: int, layout: Records) -> PackedItems:
        return PackedItems(stage(part), to, part[0].size, *layout)

    (codes, scales, factors), shape, packed = _parts(rows), matrix.shape, matrix.describe()
    arguments = PackArguments(
        matrix=packed,
        lines=stage(lines),  # first, where it is aligned
        codes=stage(codes),
        scales=items(scales, packed.scales, shape.scales),
        factors=items(factors, packed.factors, shape.factors),
        row_bytes=codes[0].nbytes,
        bits=shape.format.bits,
        is_interleaved=is_interleaved(shape.format),
    )
    threads = threads_for(4 * shape.chunks, 128)
    kernels.device.launch(Launch(kernels.get(MEMORY, "pack"), (len(lines), 1, 1), threads, arguments))


def _parts(rows: Weight) -> tuple[Array, Array, Array]:
    """Their codes, scales and factors."""
    return (rows.codes, *group_values(rows)) if isinstance(rows, QuantizedMatrix) else (rows, rows[:, :0], rows[:, :0])


def _staged_row_bytes(weight: KernelWeight) -> int:
    return 4 + sum(part.nbytes for part in _parts(weight[:1]))


def _arrange(counts: list[int], epilogue: int, head_size: int) -> list[Array]:
    """Each projection's packed rows. What the epilogue combines is adjacent: gate and up, or a RoPE pair."""
    outputs = [np.arange(count, dtype=np.int32) for count in counts]
    if epilogue == GATE:
        return [2 * outputs[0], 2 * outputs[1] + 1]
    if epilogue == PLACE_HEADS:
        for lines in outputs[:-1]:
            lines[:] = lines.reshape(-1, head_size // 2, 2).transpose(0, 2, 1).ravel()
    return [lines + sum(counts[:index]) for index, lines in enumerate(outputs)]
