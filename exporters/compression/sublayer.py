"""Compresses one sublayer: width pruning, 2:4 sparsity, AWQ and then GPTQ, as its recipe asks."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from edgekit.errors import NumericalError
from edgekit.exporters.calibration.hessians import Hessians
from edgekit.exporters.calibration.stages import Network, Stage
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.pruning.flap import prune_weights
from edgekit.exporters.pruning.sparsity import sparsified
from edgekit.exporters.quantization.awq import apply_awq
from edgekit.exporters.quantization.gptq import Gptq
from edgekit.exporters.quantization.precision import check_range, gate_matrices
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.host import default_threads
from edgekit.runtimes.ir.elements import FP32, Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class SublayerRecipe:
    formats: dict[str, list[WeightFormat]]
    """Each matrix is stored in all of its formats."""
    positive: bool
    kept: list[int] | None = None
    """The head groups or MLP channels that width pruning keeps."""
    sparsifies: bool = False
    keeps_zeros: bool = False


class CompressedSublayer:
    """A sublayer's compressed weights, in the store. Variants with the same recipe share the file."""

    def __init__(self, network: Network, stage: Stage, recipe: SublayerRecipe, store: Store) -> None:
        self._store, self._file = store, f"{stage.name}.{fingerprint(recipe)}"
        if self._file not in store:
            weights, hessians = network.load(stage), Hessians.load(store, stage, network.device)
            store.write(self._file, _compress(stage, weights, hessians, recipe))

    def vector(self, name: str) -> LazyWeight:
        return LazyWeight.of(self._store.read_rows(self._file, name))

    def matrix(self, name: str, shape: tuple[int, ...], format: WeightFormat) -> LazyWeight:
        return _read_matrix(self._store, self._file, name, shape, format)

    def errors(self, name: str, format: WeightFormat) -> Array:
        """The mean squared quantization error of each output."""
        return self._store.read_rows(self._file, _key(name, format, "errors"))


def stored_matrix(name: str, matrix: LazyWeight, positive: bool, store: Store) -> LazyWeight:
    """The same quantized matrix, computed once and then read from the store."""
    format, rows = matrix.format, matrix.shape[0]
    if (file := f"{name}.{fingerprint(format, positive)}") not in store:
        starts = range(0, rows, _ROWS_AT_ONCE)
        with ThreadPoolExecutor(default_threads()) as pool:
            parts = list(pool.map(matrix.rows, starts, [*starts[1:], rows]))
        whole = QuantizedMatrix.stacked([part for part in parts if isinstance(part, QuantizedMatrix)])
        store.write(file, {_key(name, format, kind): array for kind, array in whole.parts.items()})
    return _read_matrix(store, file, name, matrix.shape, format)


def _read_matrix(store: Store, file: str, name: str, shape: tuple[int, ...], format: WeightFormat) -> LazyWeight:
    def rows(start: int, stop: int) -> Weight:
        def part(kind: str) -> Array:
            return store.read_rows(file, _key(name, format, kind), start, stop)

        return QuantizedMatrix.from_parts(format, part) if format.group_size else part("values")

    return LazyWeight(shape, rows, format)


def _key(name: str, format: WeightFormat, kind: str) -> str:
    return f"{name}/{format}/{kind}"


def _compress(stage: Stage, weights: dict[str, Tensor], hessians: Hessians, recipe: SublayerRecipe) -> dict[str, Array]:
    if recipe.kept:
        prune_weights(stage, weights, hessians, recipe.kept)
    if recipe.sparsifies:
        for name in set(stage.block.matrices) - gate_matrices(stage.graph):
            weights[name] = sparsified(weights[name], hessians.written if name == stage.block.writer else hessians.read)
    if any(format.group_size for formats in recipe.formats.values() for format in formats):
        apply_awq(stage, weights, hessians)
    if not all(math.isfinite(weight.sum()) for weight in weights.values()):
        raise NumericalError(f"Calibration has left values in {stage.name} that are not finite.")
    arrays = {name: weight.cpu().numpy() for name, weight in weights.items() if name not in stage.block.matrices}
    for names, hessian in ((stage.block.readers, hessians.read), ([stage.block.writer], hessians.written)):
        gptq = Gptq(hessian, recipe.positive, recipe.keeps_zeros)
        for format in {format for name in names for format in recipe.formats[name]}:
            matrices = {name: weights[name] for name in names if format in recipe.formats[name]}
            arrays |= _in_format(matrices, format, gptq)
    return arrays


def _in_format(matrices: dict[str, Tensor], format: WeightFormat, gptq: Gptq) -> dict[str, Array]:
    """Quantizes matrices that share an input as one stack, since GPTQ's time goes by columns."""
    for name, matrix in matrices.items() if format.element is not FP32 else ():
        check_range(name, matrix)
    stacked = torch.cat(list(matrices.values()))
    if format.group_size:
        quantized, errors = gptq.quantize(stacked, format)
        parts = quantized.parts | {"errors": errors}
    else:
        parts = {"values": stacked.cpu().numpy().astype(format.element.dtype), "errors": np.zeros(len(stacked))}
    ends = np.cumsum([len(matrix) for matrix in matrices.values()])[:-1]
    return {
        _key(name, format, kind): rows
        for kind, part in parts.items()
        for name, rows in zip(matrices, np.split(part, ends), strict=True)
    }
