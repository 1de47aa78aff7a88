"""Predicts the memory and speed of one configuration on one device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.vocab_trim import trim_draft
from edgekit.exporters.model import Model
from edgekit.exporters.quantization.precision import Precision, apply_precision
from edgekit.planning.assumed_acceptance import Acceptance, AssumedAcceptance
from edgekit.planning.expected_tokens import LARGEST_TREE, best_trees
from edgekit.planning.planned_vision import PlannedVision
from edgekit.planning.usage import SERVER_BYTES, Usage
from edgekit.planning.workload import workload_of
from edgekit.profiles.cost import prefill_seconds, runtime_bytes, step_cost
from edgekit.profiles.device import Device
from edgekit.runtimes.backends import BACKENDS
from edgekit.runtimes.backends.memory import RUNTIME_BYTES, longest_context
from edgekit.runtimes.bundle.cache_options import with_budget, with_quantized_caches
from edgekit.runtimes.drafters.cost_benefit import MARGIN
from edgekit.runtimes.ir.cache_kinds import FullCache
from edgekit.runtimes.ir.formats import loaded_bytes
from edgekit.runtimes.ir.graph import TARGET, Graph, mapped_weights, only_used
from edgekit.runtimes.ir.shapes import shortlist_bytes

_PROMPT_TOKENS, _QUESTION_TOKENS = 512, 32
_DEEPEST = 8
_ODDS_ERROR = 1.5
_TIME_ERROR = {True: 1.15, False: 1.25}
"""The factor by which a predicted time may be wrong, by whether the device was measured."""
_ROUND_SECONDS, _NODE_SECONDS, _CALL_SECONDS = 1.5e-4, 1e-5, 1e-4
"""Python's overhead for a round, a tree node and a call of a drafter."""


class Speed(NamedTuple):
    tokens_per_second: float
    tree_size: int
    tokens_per_round: float


@dataclass(frozen=True)
class Prediction:
    """A configuration's predicted speed, with the context half full, and memory, with it full."""

    precision: Precision
    context: int
    drafter: str | None
    """The draft model or head that is used beside the training-free drafters, if any."""
    draft_vocab: int | None
    acceptance: Acceptance
    memory_bytes: int
    cache_bytes: int
    prefix_bytes: int
    """Both are among `memory_bytes`."""
    plain: float
    speed: Speed
    speed_range: tuple[float, float]
    prefill_rate: float
    """Tokens a second, over a prompt of 512."""
    limit: str
    """What bounds a plain decoding step: bandwidth or compute."""
    picture_seconds: float | None = None
    """To the first token, after one picture and a short question."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "quant": self.precision.quant,
            "head_quant": self.precision.head_quant,
            "context": self.context,
            "drafter": self.drafter or "training-free",
            "draft_vocab": self.draft_vocab,
            "assumed_acceptance": self.acceptance.rate,
            "acceptance_measured_on": self.acceptance.text,
            "tree_size": self.speed.tree_size,
            "limit": self.limit,
            "predicted_memory_bytes": self.memory_bytes,
            "predicted_cache_bytes": self.cache_bytes,
            "predicted_prefix_cache_bytes": self.prefix_bytes,
            "predicted_plain_tokens_per_second": self.plain,
            "predicted_tokens_per_second": self.speed_range,
            "predicted_tokens_per_round": self.speed.tokens_per_round,
            "predicted_prefill_tokens_per_second": self.prefill_rate,
            "predicted_first_token_seconds_with_picture": self.picture_seconds,
        }


class Configuration:
    """A model in one precision, with its drafters."""

    def __init__(
        self,
        device: Device,
        model: Model,
        precision: Precision,
        drafts: Sequence[Draft] = (),
        vocab: int | None = None,
        vision: PlannedVision | None = None,
        usage: Usage = Usage(),  # noqa: B008  (it is frozen)
    ) -> None:
        """`model` is already in that precision. Drafters take it here, and their heads are trimmed to `vocab`."""
        self.device, self.precision, self._vocab = device, precision, vocab
        self._full_vocab = model.graphs[TARGET].vocabulary
        self._drafts = [_trimmed(draft, vocab, model) for draft in drafts]
        graphs, weights = {TARGET: model.graphs[TARGET]}, dict(model.weights)
        for_drafts = precision.for_drafts()
        for draft in self._drafts:
            narrowed = apply_precision(replace(model, graphs=draft.graphs, weights=draft.weights), for_drafts, {})
            graphs |= {name: _as_loaded(graph, graphs[TARGET]) for name, graph in narrowed.graphs.items()}
            weights |= narrowed.weights
        self._usage, graphs = usage, with_quantized_caches(graphs, usage.kv) if usage.kv else graphs
        if usage.kv_budget:
            graphs = with_budget(graphs, (draft.spec for draft in self._drafts), usage.kv_budget)
        self._works = {name: workload_of(graph, weights) for name, graph in graphs.items()}
        self.max_context = model.max_context
        mapped, used = mapped_weights(graphs), only_used(weights, graphs)
        self.weight_bytes = loaded_bytes(weight for name, weight in used.items() if name not in mapped)
        """The weights that take memory. A mapped table stays in the file."""
        self.weight_bytes += shortlist_bytes(graphs.values(), weights)
        self._largest_tree = min(LARGEST_TREE, graphs[TARGET].tree_rows)
        self.refusal = BACKENDS[device.backend].refusal(graphs.values(), weights)
        self._cache_owners = {graph.layout: graph for graph in graphs.values()}.values()
        self._runtime_bytes = runtime_bytes(device.traits, self._works[TARGET], self._full_vocab, device.shares_memory)
        self._runtime_bytes += SERVER_BYTES * bool(usage.max_batch and device.shares_memory)
        self._vision = vision
        if vision:
            self.weight_bytes += vision.memory_bytes
            self.refusal = self.refusal or BACKENDS[device.backend].refusal(vision.graphs.values(), vision.weights)

    def cache_bytes(self, context: int) -> int:
        return (self._usage.max_batch or 1) * sum(graph.sequence_bytes(context) for graph in self._cache_owners)

    def memory(self, context: int) -> int:
        """Without the prefix cache, which shrinks to fit."""
        return self.weight_bytes + self._runtime_bytes + self.cache_bytes(context)

    def prefix_bytes(self, context: int) -> int:
        """It is in the host's memory, so it takes none of a card's."""
        room = max(-self.shortfall(context), 0) * self.device.shares_memory
        return min(self._usage.prefix_bytes(self.device.memory_bytes), room)

    def layer_bytes(self, context: int) -> float:
        """The memory that is proportional to the number of layers: their weights and KV cache."""
        layers = (each.size_bytes / each.active_share for each in self._works[TARGET].matrices if not each.on_selected)
        return sum(layers) + self.cache_bytes(context)

    def shortfall(self, context: int) -> int:
        """The bytes that the device lacks, negative if there is room. It includes the margin that loading asks for."""
        margin = max(0, RUNTIME_BYTES - self._runtime_bytes) if self.device.shares_memory else 0
        return self.memory(context) + margin - self.device.memory_bytes

    def longest_context(self) -> int:
        """The longest context that fits: the model's own, or a multiple of 512."""
        if self.shortfall(self.max_context) <= 0:
            return self.max_context
        return longest_context(self.cache_bytes, self.cache_bytes(0) - self.shortfall(0), self.max_context, 512)

    def predict(self, context: int, assumed: AssumedAcceptance, last_only: bool = False) -> Prediction:
        """Predicts with the fastest drafter, as decoding would choose, or with the last one if `last_only`."""
        device, cached, target = self.device, min(context // 2, self._usage.kv_budget or context), self._works[TARGET]
        options: list[tuple[Draft | None, Acceptance]] = [(None, assumed.training_free)]
        options += [(draft, assumed.of(draft, self._full_vocab)) for draft in self._drafts]
        draft, rated = max(options[-1:] if last_only else options, key=lambda x: self.speed(x[0], x[1], cached))
        low, high = (self.speed(draft, rated.with_odds(odds), cached) for odds in (1 / _ODDS_ERROR, _ODDS_ERROR))
        error, plain = _TIME_ERROR[device.is_measured], device.step(target, 1, cached)
        return Prediction(
            precision=self.precision,
            context=context,
            drafter=draft.spec.name if draft else None,
            draft_vocab=self._vocab,
            acceptance=rated,
            memory_bytes=self.memory(context) + self.prefix_bytes(context),
            cache_bytes=self.cache_bytes(context),
            prefix_bytes=self.prefix_bytes(context),
            plain=1 / (plain.seconds + _ROUND_SECONDS),
            speed=self.speed(draft, rated, cached),
            speed_range=(low.tokens_per_second / error, high.tokens_per_second * error),
            prefill_rate=_PROMPT_TOKENS / prefill_seconds(device.rates, device.traits, target, _PROMPT_TOKENS),
            limit="bandwidth" if plain.reading_seconds >= plain.computing_seconds else "compute",
            picture_seconds=self._first_token_seconds(self._vision) if self._vision else None,
        )

    def _first_token_seconds(self, vision: PlannedVision) -> float:
        device, tokens = self.device, vision.layout.rows + _QUESTION_TOKENS
        return vision.seconds(device) + prefill_seconds(device.rates, device.traits, self._works[TARGET], tokens)

    def speed(self, draft: Draft | None, acceptance: Acceptance, cached: int) -> Speed:
        """The speed with the best tree. A draft network runs in every round, which shows whether it would lose.

        Where the training-free drafters are known to carry on below it, it goes only as deep as decoding would let it.
        """
        verifying = [
            self.device.step(self._works[TARGET], size, cached).seconds + _ROUND_SECONDS + (size - 1) * _NODE_SECONDS
            for size in range(1, self._largest_tree + 1)
        ]
        drafting: dict[tuple[int, ...], float] = {(): 0.0}
        speeds, margin = [], MARGIN if acceptance.without_it else 1
        for deepest in range(1, self._depth(draft) + 1) if draft else [LARGEST_TREE]:
            trees = best_trees(acceptance.rate, deepest, acceptance.without_it)
            for size, tree in enumerate(trees[: self._largest_tree], 1):
                if tree.levels not in drafting:
                    drafting[tree.levels] = self._drafting_seconds(draft, tree.levels, cached) if draft else 0.0
                if size > 1 or not draft:
                    verify, own = verifying[size - 1], drafting[tree.levels]
                    speed = Speed(tree.tokens / (verify + own), size, tree.tokens)
                    speeds.append((tree.tokens / (verify + margin * own), speed))
        return max(speeds)[1]

    def _depth(self, draft: Draft) -> int:
        spec = draft.spec
        if spec.method in ("medusa", "hydra"):
            return len(spec.levels)
        return min(_DEEPEST, spec.settings.get("block_size", _DEEPEST) - spec.settings.get("first_row", 0))

    def _drafting_seconds(self, draft: Draft, levels: tuple[int, ...], cached: int) -> float:
        spec, device = draft.spec, self.device
        names = [spec.levels[min(depth, len(spec.levels) - 1)] for depth in range(len(levels))]
        runs = [(name, rows, rows) for name, rows in zip(names, levels, strict=True)]
        committed = math.ceil(len(levels) / 2) + 1  # about what the last round committed
        if spec.method == "medusa":
            runs = [(name, 1, 1) for name in names]
        elif spec.method == "dflash" and spec.context:
            runs = [(spec.context, committed, 0), (names[0], spec.settings["block_size"], spec.settings["block_size"])]
        elif spec.block and spec.context:
            runs = [(spec.levels[0], rows, rows) for rows in levels]
            runs += [(spec.context, committed, 0), (spec.block, spec.settings["block_size"], 0)]
        elif spec.context and draft.graphs[spec.context].vocabulary:
            runs[0] = spec.context, committed, 1
        costs = (step_cost(device.rates, device.traits, self._works[x], n, m, cached) for x, n, m in runs)
        return sum(cost.seconds + _CALL_SECONDS for cost in costs)


def _as_loaded(graph: Graph, target: Graph) -> Graph:
    """A drafter's graph as a bundle opens it. Caches of its own are never rings."""
    if graph.caches == target.caches:
        return graph
    return replace(graph, caches=tuple(FullCache(c.name, c.heads, c.head_size, c.element) for c in graph.caches))


def _trimmed(draft: Draft, size: int | None, model: Model) -> Draft:
    kept = draft.head_size
    draft = draft.with_facts(came_with=kept)
    if not size or size >= kept or draft.ends_in_trimmed_target:
        return draft
    ids = np.arange(size) if draft.vocabulary is None else draft.vocabulary[:size]
    return trim_draft(draft, ids, model.weights | draft.weights)
