"""Copies a bundle's weights into the layout that the kernels read."""

from pathlib import Path

import numpy as np

from edgekit.runtimes.backends.cpu.library import TILE, Machine, Matrix
from edgekit.runtimes.backends.memory import allocate
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.formats import Array, WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix

_BYTES_AT_ONCE = 32 << 20  # of the bundle's file, so that two copies of a large matrix are never held


class PackedWeights:
    def __init__(self, bundle: Bundle, machine: Machine, spill_folder: Path | None) -> None:
        self.vectors: dict[str, Array] = {}
        self.matrices: dict[str, Matrix] = {}
        self.mapped = {name: bundle.weights[name] for name in bundle.mapped_tables}
        for name, weight in bundle.weights.items():
            if name in self.mapped:
                continue
            if isinstance(weight, np.ndarray) and weight.ndim == 1:
                self.vectors[name] = np.pad(weight, (0, -len(weight) % TILE))
            else:
                form = WeightFormat.of(weight)
                self.matrices[name] = Matrix(0, *weight.shape, form.bits, form.group_size, form.has_zero_points)

        sizes = [-(-machine.library.edgekit_packed_bytes(matrix) // 64) * 64 for matrix in self.matrices.values()]
        self.memory = allocate(sum(sizes), spill_folder)
        address = self.memory.ctypes.data
        for (name, matrix), size in zip(self.matrices.items(), sizes, strict=True):
            matrix.data = address
            address += size
            weight = bundle.weights[name]
            parts = (weight.codes, weight.group_values()) if isinstance(weight, QuantizedMatrix) else (weight, weight)
            tiles = -(-matrix.outputs // TILE)
            at_once = max(1, tiles * _BYTES_AT_ONCE // size)
            for first in range(0, tiles, at_once):
                machine.library.edgekit_pack(machine.handle, matrix, *(x.ctypes.data for x in parts), first, at_once)
                bundle.weight_file.release_pages()
