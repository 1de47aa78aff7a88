"""Prunes and quantizes a model with calibration data. Each measurement is made once, and kept in the store."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from edgekit.exporters.calibration.fisher import measure_fisher
from edgekit.exporters.calibration.hessians import fluctuation, head_importance, measure_hessians
from edgekit.exporters.calibration.imatrix import input_importance
from edgekit.exporters.calibration.kl_probe import KlProbe
from edgekit.exporters.calibration.matmul_groups import matmul_groups
from edgekit.exporters.calibration.stages import Network, batches_of, first_batches
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.compression.size_estimate import Formats, channel_multiple, least_bytes
from edgekit.exporters.compression.sublayer import CompressedSublayer, SublayerRecipe, stored_matrix
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.progress import Progress
from edgekit.exporters.pruning import depth, flap, layer_removal, reap
from edgekit.exporters.pruning.expert_removal import KEPT_EXPERTS, choose_experts, without_experts
from edgekit.exporters.quantization import mixed_precision
from edgekit.exporters.quantization.mixed_precision import Option
from edgekit.exporters.quantization.precision import gate_matrices, in_format
from edgekit.exporters.variant import Variant
from edgekit.exporters.writers.weights import stored_bytes
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET, mapped_weights

_VERSION = 2
"""The version of the store's contents."""
_TABLE_TOKENS = 1024
_ROWS_AT_ONCE, _SAMPLED_ROWS = 1024, 128


def identify(model: Model) -> str:
    """A hash of the graphs and of every weight, since an adapter or a training run may change any few of them."""
    digest = hashlib.sha256(repr((_VERSION, model.graphs, model.max_context)).encode())
    for weight in model.weights.values():
        for block in weight.blocks(_ROWS_AT_ONCE):
            digest.update(block.tobytes())
    return digest.hexdigest()[:20]


def _fused_in_mixtures(network: Network) -> list[list[str]]:
    """Each expert's gate and up, which a backend runs as one matrix only if they have one format."""
    graph = network.model.graphs[TARGET]
    fixed = gate_matrices(graph) | graph.router_matrices
    mixtures = (stage for stage in network.sublayers if stage.block.kind == "experts")
    groups = (group.matrices for stage in mixtures for group in matmul_groups(stage.graph.calls))
    return [names for group in groups if len(names := [name for name in group if name not in fixed]) > 1]


class Candidates(NamedTuple):
    model: Model
    """The model with each matrix in its most precise format."""
    weights: dict[str, dict[WeightFormat, LazyWeight]]
    errors: dict[str, list[Array]]
    """For each sublayer matrix and each of its formats, the mean squared error of each output."""
    key: str


class Compressor:
    def __init__(self, model: Model, passages: list[list[int]], store: Store, progress: Progress) -> None:
        """`store` must hold no other model's results."""
        self._network = Network(model, "cuda" if torch.cuda.is_available() else "cpu")
        self._batches = list(batches_of(passages, self._network.device))
        self._store, self._progress = store.within(fingerprint(passages)), progress

    def pruned(self, variant: Variant) -> tuple[Model, dict[str, list[int]]]:
        """The pruned model before refitting, and the head groups or channels that each width-pruned sublayer keeps."""
        model, device, pruning = self._network.model, self._network.device, variant.pruning
        if pruning.depth:
            count = layer_removal.count_dropped(model, pruning.depth)
            dropped = depth.choose_layers(self._network, count, self._batches, self._store, self._progress)
            model = layer_removal.without_layers(model, dropped)
        if pruning.experts:
            scores = self._store.cached(
                "experts", lambda: reap.measure_saliency(self._network, self._batches, self._progress)
            )
            model = without_experts(model, choose_experts(self._network.model, pruning.experts, scores))
        if not pruning.width:
            return model, {}
        self._measure()
        sensitivity = self._sensitivity("sensitivity", self._network)
        network, saliency = Network(model, device), {}
        for stage in filter(flap.is_prunable, network.sublayers):
            name, variance = stage.block.writer, fluctuation(self._store, stage)
            saliency[name] = flap.input_saliency(model.weights[name].whole(), variance, sensitivity[name])
        kept = flap.choose_units(network, pruning.width, channel_multiple(variant), saliency)
        return flap.prune_model(network, kept), kept

    def compress(
        self, model: Model, formats: Formats, recipe: SublayerRecipe, kept: dict[str, list[int]]
    ) -> Candidates:
        """Refits and quantizes each matrix to all its `formats`. `model` and `kept` are from `pruned`."""
        self._measure()
        original = {stage.name: stage for stage in self._network.sublayers}
        pruned, kept_experts = Network(model, self._network.device), model.facts.get(KEPT_EXPERTS, {})
        stages, weights, candidates, errors = pruned.sublayers, dict(model.weights), {}, {}
        with self._progress("Fitting the layers", len(stages)) as advance:
            for stage in stages:
                own_formats = {name: formats[name] for name in stage.block.matrices}
                if stage.block.kind == "experts":
                    own = replace(recipe, formats=own_formats, kept=kept_experts.get(str(stage.block.layer)))
                    sublayer = CompressedSublayer(pruned, stage, own, self._store)
                else:
                    own = replace(recipe, formats=own_formats, kept=kept.get(stage.name))
                    sublayer = CompressedSublayer(self._network, original[stage.name], own, self._store)
                for name in stage.weights:
                    shape = weights[name].shape
                    if name not in formats:
                        weights[name] = sublayer.vector(name)
                        continue
                    candidates[name] = {format: sublayer.matrix(name, shape, format) for format in formats[name]}
                    errors[name] = [sublayer.errors(name, format) for format in formats[name]]
                advance(1)
        for name in [name for name in formats if name not in candidates]:
            importance, candidates[name] = self._importance(name), {}
            for format in formats[name]:
                table = in_format(name, weights[name], format, importance, recipe.positive)
                # A search reads each many times.
                if len(formats[name]) > 1 and name not in mapped_weights(model.graphs):
                    table = stored_matrix(name, table, recipe.positive, self._store)
                candidates[name][format] = table
        finest = {name: each[formats[name][-1]] for name, each in candidates.items()}
        key = fingerprint(formats, recipe, kept, kept_experts)
        return Candidates(replace(model, weights=weights | finest), candidates, errors, key)

    def allocator(self, candidates: Candidates, counts: dict[str, int], size: int) -> Callable[[int], Model]:
        """A function from a byte budget near `size` to the best model within it. `counts` are parameter counts."""
        model, key = candidates.model, candidates.key
        network = Network(model, self._network.device)
        sensitivity = self._sensitivity(f"sensitivity.{key}", network)
        options: dict[str, list[Option]] = {}
        for name, weights in candidates.weights.items():
            if name in sensitivity:
                kl = [float(sensitivity[name] @ errors) for errors in candidates.errors[name]]
            else:
                kl = self._table_kl(network, name, list(weights.values()), key)
            sizes = [stored_bytes(counts[name], format) for format in weights]
            options[name] = [
                Option({name: x}, size, harm) for x, size, harm in zip(weights.values(), sizes, kl, strict=True)
            ]
        vectors = least_bytes({name: count for name, count in counts.items() if name not in options}, {})
        for first, *others in _fused_in_mixtures(network):
            options[first] = mixed_precision.together([options[first], *map(options.pop, others)])
        found = self._store.cached(
            f"search.{fingerprint(key, counts, size)}",
            lambda: mixed_precision.search_factors(network, options, size - vectors, self._batches, self._progress),
        )
        factors = {name: float(factor[0]) for name, factor in found.items()}

        def fit(size: int) -> Model:
            chosen = mixed_precision.allocate(options, factors, size - vectors)
            return replace(model, weights=model.weights | mixed_precision.weights_of(chosen.values()))

        return fit

    def _importance(self, name: str) -> Array | None:
        """That of the inputs of a matrix outside the layers, or None for a table that is only looked up."""
        embedding = self._network.embedding
        if name == self._network.head.block.writer:
            return head_importance(self._store)
        if name not in embedding.graph.matrices:
            return None
        tokens = torch.cat([batch.tokens for batch in first_batches(self._batches, _TABLE_TOKENS)])
        return input_importance(self._network.model.weights[embedding.block.writer].take(tokens.tolist()))

    def _table_kl(self, network: Network, name: str, weights: list[LazyWeight], key: str) -> list[float]:
        """The KL divergence of a matrix outside the layers in each format. One is run, and stands for the rest."""
        rows = np.linspace(0, weights[0].shape[0] - 1, _SAMPLED_ROWS).astype(int).tolist()
        exact, tried = self._network.model.weights[name].take(rows), min(weights, key=lambda x: abs(x.format.bits - 4))

        def measure() -> dict[str, Array]:
            probe = KlProbe(network, first_batches(self._batches, _TABLE_TOKENS))
            errors = np.array([np.square(weight.take(rows) - exact).sum() for weight in weights]) + 1e-30
            return {"harms": probe.divergences([{name: tried}])[0] * errors / errors[weights.index(tried)]}

        return list(self._store.cached(f"{name}.{key}", measure)["harms"].tolist())

    def _measure(self) -> None:
        measure_hessians(self._network, self._batches, self._store, self._progress)

    def _sensitivity(self, name: str, network: Network) -> dict[str, Array]:
        return self._store.cached(name, lambda: measure_fisher(network, self._batches, self._progress))
