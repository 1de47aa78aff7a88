"""Compresses one sublayer: width pruning, 2:4 sparsity, AWQ and then GPTQ, as its recipe asks."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from edgekit.errors import NumericalError
from edgekit.exporters.calibration.expert_hessians import GroupHessians, MixtureHessians
from edgekit.exporters.calibration.hessians import Hessians
from edgekit.exporters.calibration.stages import Network, Stage, bias_of
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.pruning.flap import prune_weights
from edgekit.exporters.pruning.sparsity import sparsified
from edgekit.exporters.quantization.awq import apply_awq, scale_inner_channels
from edgekit.exporters.quantization.gptq import Gptq
from edgekit.exporters.quantization.precision import check_range, gate_matrices
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.host import default_threads
from edgekit.runtimes.ir.elements import FP32, Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class SublayerRecipe:
    formats: dict[str, list[WeightFormat]]
    """Each matrix is stored in all of its formats."""
    positive: bool
    kept: list[int] | None = None
    """The head groups or MLP channels that width pruning keeps, or the experts that a mixture has kept."""
    sparsifies: bool = False
    keeps_zeros: bool = False

    @property
    def quantizes(self) -> bool:
        return any(format.group_size for formats in self.formats.values() for format in formats)


class CompressedSublayer:
    """A sublayer's compressed weights, in the store. Variants with the same recipe share the file."""

    def __init__(self, network: Network, stage: Stage, recipe: SublayerRecipe, store: Store) -> None:
        """`network` is from before width pruning, which happens here, and from after that of experts."""
        self._store, self._file = store, f"{stage.name}.{fingerprint(recipe)}"
        if self._file in store:
            return
        weights, graph = network.load(stage), network.model.graphs[TARGET]
        dense = gate_matrices(graph) | graph.router_matrices
        if stage.block.kind == "experts":
            arrays = _compress_mixture(stage, weights, MixtureHessians(stage, weights, store), recipe, dense)
        else:
            arrays = _compress(stage, weights, Hessians.load(store, stage, network.device), recipe, dense)
        store.write(self._file, arrays)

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


def _compress(
    stage: Stage, weights: dict[str, Tensor], hessians: Hessians, recipe: SublayerRecipe, dense: set[str]
) -> dict[str, Array]:
    def groups() -> GroupHessians:
        return {stage.block.readers: hessians.read, (stage.block.writer,): hessians.written}

    if recipe.kept:
        prune_weights(stage, weights, hessians, recipe.kept)
    if recipe.sparsifies:
        _sparsify(weights, groups(), dense)
    if recipe.quantizes:
        apply_awq(stage, weights, hessians)
    return _rounded(stage, weights, groups(), recipe) | _vectors(stage, weights)


def _compress_mixture(
    stage: Stage, weights: dict[str, Tensor], hessians: MixtureHessians, recipe: SublayerRecipe, dense: set[str]
) -> dict[str, Array]:
    """The matrices that every token takes, and then an expert at a time."""

    def fitted(own: dict[str, Tensor], groups: GroupHessians) -> dict[str, Array]:
        if recipe.sparsifies:
            _sparsify(own, groups, dense)
        if recipe.quantizes:
            scale_inner_channels(stage, own, groups)
        return _rounded(stage, own, groups, recipe)

    routed = {name for matrix in stage.graph.expert_matrices for name in (matrix, bias_of(matrix))}
    arrays = fitted({name: weight for name, weight in weights.items() if name not in routed}, hessians.unrouted())
    views = {name: weights[name].chunk(hessians.experts) for name in routed & weights.keys()}
    experts = [
        fitted({name: parts[expert] for name, parts in views.items()}, groups)
        for expert, groups in enumerate(hessians.by_expert())
    ]
    arrays |= {key: np.concatenate([each.pop(key) for each in experts]) for key in list(experts[0])}
    return arrays | _vectors(stage, weights)


def _sparsify(weights: dict[str, Tensor], groups: GroupHessians, dense: set[str]) -> None:
    for names, hessian in groups.items():
        weights |= {name: sparsified(weights[name], hessian) for name in names if name not in dense}


def _vectors(stage: Stage, weights: dict[str, Tensor]) -> dict[str, Array]:
    return {name: weight.cpu().numpy() for name, weight in weights.items() if name not in stage.block.matrices}


def _rounded(
    stage: Stage, weights: dict[str, Tensor], groups: GroupHessians, recipe: SublayerRecipe
) -> dict[str, Array]:
    if not all(math.isfinite(weight.sum()) for weight in weights.values()):
        raise NumericalError(f"Calibration has left values in {stage.name} that are not finite.")
    arrays: dict[str, Array] = {}
    for names, hessian in groups.items():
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
