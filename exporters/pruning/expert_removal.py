"""A mixture with some of its routed experts left out. The weights that stay keep their formats and their bits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from edgekit.errors import InputError
from edgekit.exporters.model import LazyWeight, Model
from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, Call, Graph, only_used
from edgekit.runtimes.ir.operations.experts import ROUTERS, best_groups_bias, expert_bias, expert_linear

KEPT_EXPERTS = "kept_experts"
KeptExperts: TypeAlias = dict[str, list[int]]
"""The checkpoint's ids of the experts that stay, by the layer's number."""

_BY_EXPERT = (expert_linear.name, expert_bias.name, best_groups_bias.name, *ROUTERS)
_CONSTANT = "constant."


def choose_experts(model: Model, share: float, saliency: Mapping[str, Array] | None = None) -> KeptExperts:
    """The most salient experts of each layer, and of each group if its router has groups. By default, the first."""
    graph, kept = model.graphs[TARGET], {}
    for block in (block for block in model.sublayers if block.kind == "experts"):
        groups, size, count = _plan(graph.calls_of(block), share)
        scores = np.zeros(groups * size) if saliency is None else saliency[str(block.layer)]
        best = np.argsort(-scores.reshape(groups, size), kind="stable")[:, :count]
        kept[str(block.layer)] = sorted((best + size * np.arange(groups)[:, None]).ravel().tolist())
    if not kept:
        raise InputError(
            f"experts:{share} applies to a mixture of experts, and this model is dense. Try depth or width."
        )
    return kept


def _plan(calls: tuple[Call, ...], share: float) -> tuple[int, int, int]:
    """The router's groups, the experts in each, and how many of those stay."""
    sizes = next(call.attributes for call in calls if call.function == expert_linear.name)
    limit = next((call.attributes for call in calls if call.function == best_groups_bias.name), None)
    groups, open_groups = (int(limit["groups"]), int(limit["count"])) if limit else (1, 1)
    size, chosen = int(sizes["experts"]) // groups, int(sizes["count"])
    least = max(-(-chosen // open_groups), 2 if limit else 1)  # a group scores by its best two
    dropped, place = int(share * size + 0.5), "each of the router's groups" if limit else "each layer"
    if not 0 < dropped <= size - least:
        remedy = "Choose another share." if size > least else "It has none to spare."
        raise InputError(
            f"experts:{share} would drop {dropped} of the {size} experts in {place}. A token takes {chosen}, and at "
            f"least {least} must stay. {remedy}"
        )
    return groups, size, size - dropped


def weights_by_expert(graph: Graph) -> set[str]:
    """The routed experts' and the routers' weights, each of which has an equal run of rows for every expert."""
    routed = {name for call in graph.calls if call.function in _BY_EXPERT for name in call.inputs[1:]}
    logits = {call.inputs[0] for call in graph.calls if call.function in ROUTERS}
    biases = {call.inputs[1] for call in graph.calls if call.function == "Add" and call.output in logits}
    return (routed | biases | graph.router_matrices) - {call.output for call in graph.calls}


def without_experts(model: Model, kept: KeptExperts) -> Model:
    """`kept` may also name layers that the model has lost."""
    graph, weights = model.graphs[TARGET], dict(model.weights)
    pruned = {block: kept[str(block.layer)] for block in model.sublayers if block.kind == "experts"}
    calls: list[Call] = []
    for block in model.blocks:
        calls += _cut(model, block, pruned[block], weights) if block in pruned else graph.calls_of(block)
    graphs = {TARGET: replace(graph, calls=tuple(calls))}
    facts = model.facts | {KEPT_EXPERTS: {str(block.layer): ids for block, ids in pruned.items()}}
    return replace(model, graphs=graphs, weights=only_used(weights, graphs), facts=facts)


def _cut(model: Model, block: Block, ids: list[int], weights: dict[str, LazyWeight]) -> list[Call]:
    """The block's calls with only these experts. It puts their weights in `weights`."""
    own = replace(model.graphs[TARGET], calls=model.graphs[TARGET].calls_of(block), blocks=())
    total, names = next(iter(own.expert_matrices.values())).total, {}
    for name in sorted(weights_by_expert(own)):
        # A constant is named for its length, and anything else of that length may read it too.
        names[name] = f"{name.rpartition('.')[0]}.{len(ids)}" if name.startswith(_CONSTANT) else name
        weights[names[name]] = LazyWeight.stacked([model.weights[name].part(expert, total) for expert in ids])
    return [
        replace(call, attributes={**call.attributes, "experts": len(ids)}) if "experts" in call.attributes else call
        for call in own.renamed(names).calls
    ]
