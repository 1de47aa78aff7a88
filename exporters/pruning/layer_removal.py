"""A model with some of its layers left out."""

from dataclasses import replace

from edgekit.errors import InputError
from edgekit.exporters.model import Model
from edgekit.runtimes.ir.graph import TARGET, only_used


def count_dropped(model: Model, share: float) -> int:
    layers = model.head.layer
    if not 0 < (count := int(share * layers + 0.5)) < layers:
        raise InputError(f"depth:{share} would drop {count} of the model's {layers} layers. Choose another share.")
    dropped: list[int] = []
    while len(dropped) < count:
        if not (free := droppable(model, dropped)):
            raise InputError(
                f"depth:{share} would drop {count} of the model's {layers} layers, and it can lose only "
                f"{len(dropped)}, since the others hold caches that later layers share. Choose another share."
            )
        dropped.append(free[0])
    return count


def droppable(model: Model, dropped: list[int]) -> list[int]:
    """The layers that can go after `dropped`: all but those that lend values, and the only attention that is left."""
    blocks = [block for block in model.sublayers if block.layer not in dropped]
    needed = {block.layer for block in blocks if model.graphs[TARGET].lent_by(block)}
    if len(attending := {block.layer for block in blocks if block.kind == "attention"}) == 1:
        needed |= attending
    return sorted({block.layer for block in blocks} - needed)


def without_layers(model: Model, dropped: list[int]) -> Model:
    graph = model.graphs[TARGET].without([block for block in model.sublayers if block.layer in dropped])
    graphs = {TARGET: replace(graph, caches=tuple(graph.written_caches))}
    facts = model.facts | {"layers": model.facts["layers"] - len(dropped), "dropped_layers": dropped}
    return replace(model, graphs=graphs, weights=only_used(model.weights, graphs), facts=facts)
