"""SWIFT (Xia et al., 2024): self-speculative decoding, in which the target drafts with some sublayers skipped."""

import itertools
from contextlib import suppress

import numpy as np

from edgekit.errors import InputError
from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.measurement import best_effort
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.export_backend import open_for_export, with_graphs
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.progress import Advance
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.time_budget import timed_steps
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.ir.graph import TARGET, graph_inputs
from edgekit.runtimes.sampling.scores import Scores

LEAST_ROUNDS = 1
_DEFAULT_SHARE = 0.45
_NEIGHBOURS = 8
_TEXTS, _TOKENS, _RUN = 3, 32, 4


def skipped_share(source: str) -> float | None:
    """The share of sublayers to skip, from `swift` or `swift:0.3`. None for any other source."""
    method, _, share = source.partition(":")
    if method != "swift":
        return None
    with suppress(ValueError):
        if 0 < (value := float(share or _DEFAULT_SHARE)) < 1:
            return value
    raise InputError(f"In {source!r}, the share of sublayers to skip must lie between 0 and 1.")


def search(
    name: str, share: float, bundle: Bundle, target: Target, samples: list[Sample], seconds: float, advance: Advance
) -> Draft:
    """Hill-climbs from skipping the most redundant sublayers, keeping each swap that agrees better with the target."""
    if len(target.skippable) < 2:
        raise InputError("swift skips attention and MLPs that no other layer depends on, and this model has too few.")
    samples = sorted(samples, key=lambda sample: -len(sample.candidates))[:_TEXTS]
    order = _most_redundant_first(target, samples[0].tokens[-_TOKENS:].tolist() if samples else [0, 1, 2, 3])
    best = set(order[: min(max(1, round(share * len(order))), len(order) - 1)])
    random = np.random.default_rng(0)
    with best_effort("The layers to skip will not be searched further."):
        for _ in timed_steps(seconds, LEAST_ROUNDS, advance) if samples else ():
            masks = [best, *_neighbours(best, order, random)]
            graphs = {str(index): target.without(skipped) for index, skipped in enumerate(masks)}
            trial = with_graphs(bundle, {TARGET: target.without(set()), **graphs})
            with open_for_export(trial, None, 2 * _TOKENS) as backend:
                in_time = zip(timed_steps(seconds, 1, lambda _: None), samples, strict=False)
                scores = [_agreement(backend, list(graphs), sample) for _, sample in in_time]
            best = masks[np.argmax(np.sum(scores, axis=0))]
    graph = f"{name}.skipping"
    draft = Draft(DraftSpec(name, "swift", None, [graph]), {graph: target.without(best)}, {})
    blocks = target.model.sublayers
    layers = sorted({block.layer for block in blocks})
    skips = [f"{blocks[index].kind} {layers.index(blocks[index].layer)}" for index in sorted(best)]
    return draft.with_facts(skips=skips)


def _neighbours(best: set[int], order: list[int], random: np.random.Generator) -> list[set[int]]:
    """Skip sets one swap away from `best`, mostly for a sublayer that is early in `order`."""
    kept = [index for index in order if index not in best]
    picks = np.minimum(random.geometric(0.15, _NEIGHBOURS), len(kept)) - 1
    return [best ^ {int(random.choice(sorted(best))), kept[pick]} for pick in picks]


def _most_redundant_first(target: Target, tokens: list[int]) -> list[int]:
    """The sublayers that can be skipped, by the cosine similarity of the residual stream before and after each."""
    model, inputs = target.model, graph_inputs(0, tokens, list(range(-1, len(tokens) - 1)), [0])
    names = {block.output for block in model.blocks[:-1]}
    streams = [output for call, _, output in evaluate(target.graph, model.weights, inputs) if call.output in names]
    cosines: dict[str, dict[int, float]] = {}
    for index in target.skippable:
        before, after = streams[index : index + 2]
        lengths = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
        cosines.setdefault(model.sublayers[index].kind, {})[index] = np.median((before * after).sum(axis=1) / lengths)
    # Attention and MLPs alternate. Attention always changes the stream less, but a model without it forgets the text.
    orders = (sorted(own, key=own.__getitem__)[::-1] for own in cosines.values())
    return [index for turn in itertools.zip_longest(*orders) for index in turn if index is not None]


def _agreement(backend: Backend, graphs: list[str], sample: Sample) -> list[float]:
    """Each graph's probability overlap with the target at the text's end, in short runs on the target's KV cache."""
    tokens, sequence, shared = sample.tokens[-2 * _TOKENS :].tolist(), backend.new_sequence(TARGET), [0.0] * len(graphs)
    half = len(tokens) // 2
    backend.extend(TARGET, sequence, tokens[:half])
    for first in range(half, len(tokens), _RUN):
        rows = list(range(len(tokens[first : first + _RUN])))
        segment, rankings = Segment.chain(sequence, tokens[first : first + _RUN], rows), []
        for graph in (*graphs, TARGET):
            rankings += backend.run(graph, [segment])
            sequence.keep(rows if graph == TARGET else [])
        shared = [total + _overlap(own, rankings[-1]) for total, own in zip(shared, rankings, strict=False)]
    return shared


def _overlap(first: Scores, second: Scores) -> float:
    is_same = np.array(first.candidates)[:, :, None] == np.array(second.candidates)[:, None]
    return float(np.nansum(is_same * np.minimum(np.array(first.probs)[:, :, None], np.array(second.probs)[:, None])))
