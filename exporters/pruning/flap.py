"""FLAP (An et al., 2023): prunes the MLP channels and head groups that fluctuate least, with their mean as a bias."""

from dataclasses import replace

import numpy as np
import torch

from edgekit.errors import InputError
from edgekit.exporters.calibration.hessians import Hessians, cholesky
from edgekit.exporters.calibration.stages import Network, Stage, bias_of
from edgekit.exporters.model import LazyWeight, Model
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, Call
from edgekit.runtimes.ir.operations.attention import sink_attention
from edgekit.runtimes.ir.operations.definition import Tensor


def choose_units(network: Network, share: float, multiple: int, saliency: dict[str, Array]) -> dict[str, list[int]]:
    """The head groups or channels to keep, for each sublayer that loses any.

    `saliency` scores the inputs of each sublayer's writer. An MLP keeps a multiple of `multiple` channels.
    Mixtures of experts do not count towards the share, since they would leave nothing of the rest.
    """
    cuts, orders, total = [], {}, 0
    for stage in (stage for stage in network.sublayers if stage.block.kind != "experts"):
        values = sum(int(np.prod(network.model.weights[name].shape)) for name in stage.block.matrices)
        total += values
        if not is_prunable(stage):
            continue
        units, step = _units(stage, network.model), 1 if stage.keys else multiple
        scores = saliency[stage.block.writer].reshape(units, -1).sum(axis=1)
        orders[stage.name] = np.argsort(-scores, kind="stable")
        for kept in range(step, units, step):
            lost = scores[orders[stage.name][kept : kept + step]]
            cuts.append((lost.mean() * units / values, -kept, stage.name, len(lost) * values / units))
    chosen, removed = {}, 0.0
    for _, kept, name, size in sorted(cuts):
        chosen[name], removed = sorted(orders[name][:-kept].tolist()), removed + size
        if removed >= share * total:
            return chosen
    raise InputError(f"width:{share} is too much. This model can lose at most {int(100 * removed / total) / 100}.")


def input_saliency(writer: Array, fluctuation: Array, sensitivity: Array) -> Array:
    """The KL divergence to expect if each of the writer's inputs were replaced by its mean."""
    saliency: Array = fluctuation * (sensitivity.astype(np.float64) @ np.square(writer))
    return saliency


def prune_weights(stage: Stage, weights: dict[str, Tensor], hessians: Hessians, kept: list[int]) -> None:
    """Prunes a sublayer in place. Kept inputs are refitted to predict the pruned ones, and a bias takes the rest."""
    units = stage.keys.heads if stage.keys else len(hessians.mean)
    for name in _by_unit(stage):
        if name in weights:
            weights[name] = weights[name][_places(len(weights[name]), units, kept)]
    writer, mean = weights[stage.block.writer], hessians.mean
    stay = _places(len(mean), units, kept)
    go = np.setdiff1d(np.arange(len(mean)), stay)
    rows = hessians.covariance()[stay]
    taken = torch.cholesky_solve(rows[:, go] @ writer[:, go].T, cholesky(rows[:, stay])).T
    weights[stage.block.writer] = writer[:, stay] + taken
    missed = writer @ mean - weights[stage.block.writer] @ mean[stay]
    weights[bias_of(stage.block.writer)] = weights.get(bias_of(stage.block.writer), 0) + missed
    hessians.written, hessians.mean = hessians.written[stay][:, stay], mean[stay]


def prune_model(network: Network, kept: dict[str, list[int]]) -> Model:
    """The model with the pruned shapes and KV caches, and new biases of zero. Weights are sliced, not refitted."""
    model, graph = network.model, network.model.graphs[TARGET]
    weights = dict(model.weights)
    heads: dict[str, int] = {}
    calls: list[Call] = []
    for stage in network.stages:
        calls += stage.graph.calls
        if stage.name not in kept:
            continue
        units, stay = _units(stage, model), kept[stage.name]
        heads |= {cache.name: len(stay) for cache in stage.graph.written_caches}
        for name in set(weights) & {*_by_unit(stage), stage.block.writer}:
            axis = int(name == stage.block.writer)
            weights[name] = _cut(weights[name], _places(weights[name].shape[axis], units, stay), axis)
        if (bias := bias_of(stage.block.writer)) not in weights:
            weights[bias] = LazyWeight.of(np.zeros(weights[stage.block.writer].shape[0], np.float32))
            product = stage.matmuls[-1]
            unbiased, place = replace(product, output=f"{product.output}_unbiased"), calls.index(product)
            calls[place : place + 1] = [unbiased, Call("Add", (unbiased.output, bias), product.output)]
    caches = tuple(replace(cache, heads=heads.get(cache.name, cache.heads)) for cache in graph.caches)
    facts = model.facts | {"unpruned_layer": model.layer_sizes}
    graphs = {TARGET: replace(graph, calls=tuple(calls), caches=caches)}
    return replace(model, graphs=graphs, weights=weights, facts=facts)


def _by_unit(stage: Stage) -> list[str]:
    """The weights with rows for each head group or channel. The biases need not exist."""
    sinks = (call.inputs[-1] for call in stage.graph.calls if call.function == sink_attention.name)
    return [*stage.block.readers, *map(bias_of, stage.block.readers), *sinks]


def _cut(weight: LazyWeight, places: Array, axis: int) -> LazyWeight:
    shape = (*weight.shape[:axis], len(places), *weight.shape[axis + 1 :])
    if axis:
        return LazyWeight(shape, lambda start, stop: weight.floats(start, stop)[:, places])
    return LazyWeight(shape, lambda start, stop: weight.whole()[places[start:stop]])


def is_prunable(stage: Stage) -> bool:
    """Whether its units stand alone. Heads do not if their cache is shared, or if a table spreads gates over them."""
    spreads = any(call.function == "Spread" for call in stage.graph.calls)
    return stage.block.kind == "mlp" or bool(stage.keys and not stage.lends and not spreads)


def _units(stage: Stage, model: Model) -> int:
    return stage.keys.heads if stage.keys else model.weights[stage.block.writer].shape[1]


def _places(size: int, units: int, kept: list[int]) -> Array:
    return np.arange(size).reshape(units, -1)[kept].ravel()
