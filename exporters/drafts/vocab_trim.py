"""Vocabulary trimming, as in FR-Spec (Zhao et al., 2025): an LM head keeps only its most frequent tokens' rows."""

import logging
import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.synthetic_text import Sample
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.ir.weights import Weight

DEFAULT_SIZE = 32_768

_CHARACTER = re.compile(r"[\x00-\u017f\u2010-\u2026\u2581]")
_TIE_BREAK = 1e-6
_HELD_OUT = 5  # one text in so many, to measure coverage on
_SIZES = [1 << power for power in range(10, 17)]
_DEPTH, _ACCEPTANCE = 3, 0.6
"""A typical drafter's depth and acceptance rate, for choosing a size."""

log = logging.getLogger("edgekit")


class TokenCounts:
    def __init__(self, vocabulary: int, special: Iterable[int], characters: Iterable[int] = ()) -> None:
        self.vocabulary = vocabulary
        self._special = [token for token in special if token < vocabulary]
        self._counted, self._held_out = np.zeros((2, vocabulary))
        self._counted[[token for token in characters if token < vocabulary]] = _TIE_BREAK
        self._texts = 0

    def add_text(self, tokens: Array) -> None:
        self._texts += 1
        counts = self._counted if self._texts % _HELD_OUT else self._held_out
        np.add.at(counts, tokens[tokens < len(counts)], 1)

    def add_sample(self, sample: Sample) -> None:
        """Counts a generated text, and also its top candidates by probability, which makes a short text go further."""
        self.add_text(sample.generated)
        if self._texts % _HELD_OUT:
            np.add.at(self._counted, sample.candidates, np.nan_to_num(sample.probs))

    def commonest(self, size: int, among: Array | None = None, with_held_out: bool = True) -> Array:
        """The most frequent ids, sorted. Special tokens stay. Characters win ties, and then low ids."""
        among = np.arange(len(self._counted)) if among is None else among
        counts = self._counted + self._held_out * with_held_out
        counts[self._special] = np.inf
        size = max(size, np.isinf(counts[among]).sum())
        return np.sort(among[np.argsort(-counts[among], kind="stable")[:size]])

    def coverage(self, size: int, among: Array | None = None) -> float | None:
        """The share of held-out tokens that a vocabulary of this size, chosen without them, covers."""
        kept, total = self._held_out[self.commonest(size, among, with_held_out=False)].sum(), self._held_out.sum()
        return float(kept / total) if total else None


def special_tokens(tokenizer: Tokenizer, stop_tokens: list[int]) -> list[int]:
    return [*stop_tokens, *tokenizer.get_added_tokens_decoder()]


def common_characters(tokenizer: Tokenizer) -> list[int]:
    """The tokens of one Latin letter, digit or mark. Low ids are common pieces, but SentencePiece puts these last."""
    return [token for text, token in tokenizer.get_vocab().items() if _CHARACTER.fullmatch(text)]


def default_size(draft: Draft) -> int | None:
    """What a new drafter is trimmed to unasked. These are published with whole heads, which would be most of a step."""
    is_whole = draft.spec.method in ("mtp", "assistant") and draft.vocabulary is None
    return DEFAULT_SIZE if is_whole and draft.head_size > DEFAULT_SIZE else None


def trim_to(size: int | str, draft: Draft, counts: TokenCounts, target: Target) -> Draft:
    """Trims a drafter's LM head to `size`, or "auto". One that ends in the target's trimmed head stays as it is."""
    if draft.ends_in_trimmed_target:
        return draft
    weights, whole = target.model.weights | draft.weights, draft.head_size
    if isinstance(size, str):
        size = _best_size(draft, counts, weights, _parameters_read(target.graph, weights))
    among = np.arange(min(whole, target.vocabulary)) if draft.vocabulary is None else draft.vocabulary
    ids, coverage = counts.commonest(size, among), counts.coverage(size, among)
    covered = "an unmeasured share" if coverage is None else f"{coverage:.1%}"
    log.info("%s keeps %d of its %d tokens. They cover %s of held-out text.", draft.spec.name, len(ids), whole, covered)
    trimmed = trim_draft(draft, ids, weights) if len(ids) < whole else draft
    return trimmed.with_facts(coverage=coverage and round(coverage, 4))


def _parameters_read(graph: Graph, weights: dict[str, LazyWeight]) -> int:
    return sum(math.prod(weights[call.inputs[1]].shape) for call in graph.matmuls)


def _best_size(draft: Draft, counts: TokenCounts, weights: dict[str, LazyWeight], target_values: int) -> int:
    """The vocabulary size with the best expected speed-up, if time is proportional to the weights read."""
    graph = draft.graphs[draft.spec.levels[0]]
    head = graph.head_calls[0].inputs[1]
    body = _parameters_read(graph, weights) - math.prod(weights[head].shape)

    def speed_up(size: int) -> float:
        hit = _ACCEPTANCE * (counts.coverage(size, draft.vocabulary) or 0)
        cost = _DEPTH * (body + size * weights[head].shape[1]) / target_values
        return sum(hit**depth for depth in range(_DEPTH + 1)) / (1 + cost)

    sizes = [size for size in _SIZES if size < graph.vocabulary] if counts.coverage(1) is not None else []
    return max([graph.vocabulary, *sizes], key=speed_up)


def trim_draft(draft: Draft, ids: Array, weights: dict[str, LazyWeight]) -> Draft:
    """Trims a drafter's LM head to `ids`, target tokens that it scores. `weights` are all that its graphs name."""
    rows = ids if draft.vocabulary is None else np.searchsorted(draft.vocabulary, ids)
    graphs, trimmed = dict(draft.graphs), {}
    # An MTP layer was trained through the target's head, and loses 2 points of acceptance if that is rounded again.
    select = _stored_rows if draft.spec.method == "mtp" else select_rows
    for name, graph in draft.graphs.items():
        calls = {call.output: call for call in graph.calls}
        for call in (call for call in graph.head_calls if call.inputs[-1] in weights):  # matrices, and any bias
            weight = f"{draft.spec.name}/{len(ids)}/{call.inputs[1]}"
            trimmed[weight] = select(weights[call.inputs[1]], rows)
            calls[call.output] = replace(call, inputs=(call.inputs[0], weight))
        for call in (call for call in graph.head_calls if call.function == "KeepLargest"):
            calls[call.output] = replace(call, attributes={"count": min(call.attributes["count"], len(ids))})
        graphs[name] = replace(graph, calls=tuple(calls.values()), vocabulary=graph.vocabulary and len(ids))
    return replace(draft, graphs=graphs, weights=draft.weights | trimmed, vocabulary=ids)


def _stored_rows(weight: LazyWeight, rows: Array) -> LazyWeight:
    def gather(start: int, stop: int) -> Weight:
        return weight.rows(0, weight.shape[0])[rows[start:stop]]

    is_rounded = weight.format.element.is_coded
    return (
        LazyWeight((len(rows), *weight.shape[1:]), gather, weight.format) if is_rounded else select_rows(weight, rows)
    )


def select_rows(weight: LazyWeight, rows: Array) -> LazyWeight:
    return LazyWeight((len(rows), *weight.shape[1:]), lambda start, stop: weight.take(rows[start:stop].tolist()))
