"""Token Recycling's warm start: what the model predicts after frequent tokens, and within text of its own."""

import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.exporters.synthetic_text import Sample, TextGenerator
from edgekit.exporters.time_budget import Tally, timed_steps
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import NGRAM_TABLE, RECYCLING_TABLE
from edgekit.runtimes.drafters.contract import TopK
from edgekit.runtimes.drafters.ngrams import padded
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.sampling.scores import CANDIDATES

CONTEXT_TEXT = "Answer:\n"
"""The prompt before each token. Other prompts, or a choice among several, move tokens per round by about 1%."""
MAX_TOKENS, MAX_NGRAMS = 16_384, 32_768
LEAST_BATCHES = 1
WRITTEN_PER_NGRAM = 4
"""The most tokens that the model writes, for each n-gram that the table has room for."""
_PROBING_SHARE = 1 / 3
_TEXTS_AT_ONCE, _CACHE_BYTES = 32, 512 << 20
_LONGEST_NGRAM = 3
_LEAST_PROB = 0.01

log = logging.getLogger("edgekit")


def most_table_bytes(vocabulary: int) -> int:
    ranking = CANDIDATES * (4 + 2)
    return min(vocabulary, MAX_TOKENS) * (4 + ranking) + min(vocabulary, MAX_NGRAMS) * (
        4 * _LONGEST_NGRAM + 4 + ranking
    )


class MeanRankings:
    """The model's mean probabilities after each n-gram."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, ...]] = Counter()
        self._sums: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)

    def add(self, ngram: tuple[int, ...], ranking: TopK) -> None:
        self._counts[ngram] += 1
        sums = self._sums[ngram]
        for token, prob in zip(*ranking, strict=True):
            if prob > _LEAST_PROB:
                sums[token] = sums.get(token, 0.0) + prob

    def add_text(self, sample: Sample) -> None:
        tokens, rankings = sample.tokens.tolist(), zip(sample.candidates.tolist(), sample.probs.tolist(), strict=True)
        for end, ranking in enumerate(rankings, len(tokens) - len(sample.candidates)):
            for length in range(1, min(_LONGEST_NGRAM, end) + 1):
                self.add(tuple(tokens[end - length : end]), ranking)

    def tables(self, most_tokens: int, most_ngrams: int) -> dict[str, dict[str, Array]]:
        """The arrays of each file, for the contexts that were seen most often."""
        commonest = sorted(self._counts, key=lambda ngram: (-self._counts[ngram], len(ngram)))
        tokens = [ngram for ngram in commonest if len(ngram) == 1][:most_tokens]
        ngrams = [ngram for ngram in commonest if len(ngram) > 1][:most_ngrams]
        counts = np.array([self._counts[ngram] for ngram in ngrams], np.float32)
        return {
            RECYCLING_TABLE: {"tokens": padded(tokens, 1).ravel(), **self._means(tokens)},
            NGRAM_TABLE: {"ngrams": padded(ngrams, _LONGEST_NGRAM), "counts": counts, **self._means(ngrams)},
        }

    def _means(self, ngrams: Sequence[tuple[int, ...]]) -> dict[str, Array]:
        candidates, probs = (np.zeros((len(ngrams), CANDIDATES), kind) for kind in (np.int32, np.float16))
        for row, ngram in enumerate(ngrams):
            best = heapq.nlargest(CANDIDATES, sums := self._sums[ngram], key=sums.__getitem__)
            candidates[row, : len(best)] = best
            probs[row, : len(best)] = [sums[token] / self._counts[ngram] for token in best]
        return {"candidates": candidates, "chances": probs}


def make_warm_tables(
    bundle: Bundle, backend: Backend, context: list[int], seconds: float, advance: Callable[[float], None]
) -> dict[str, dict[str, Array]]:
    """Calls `advance` with each batch's seconds."""
    most_tokens, most_ngrams = (min(bundle.target.vocabulary, most) for most in (MAX_TOKENS, MAX_NGRAMS))
    means, spent = MeanRankings(), Tally(advance)
    probing = timed_steps(seconds * _PROBING_SHARE, LEAST_BATCHES, spent)
    for token, ranking in _probe_tokens(backend, context, most_tokens, probing):
        means.add((token,), ranking)
    generator = TextGenerator(bundle, backend, [], 0, _TEXTS_AT_ONCE, cache_bytes=_CACHE_BYTES)
    for sample in _write(generator, WRITTEN_PER_NGRAM * most_ngrams, timed_steps(seconds - spent.seconds, 0, advance)):
        means.add_text(sample)
    return means.tables(most_tokens, most_ngrams)


def _probe_tokens(backend: Backend, context: list[int], most: int, steps: Iterable[None]) -> Iterator[tuple[int, TopK]]:
    """Each token alone after the context. One counts as frequent, and goes first, if the model often predicts it."""
    sequence = backend.new_sequence(TARGET)
    frequency = _probability_mass(backend.extend(TARGET, sequence, context))
    for _ in steps:
        if not (count := min(backend.max_selected, sequence.tree_room, most)):
            break
        batch = np.argpartition(frequency, -count)[-count:].tolist()
        (scores,) = backend.run(TARGET, [Segment(sequence, batch, [-1] * count, list(range(count)))])
        sequence.keep([])
        frequency += _probability_mass(scores.logits)
        frequency[batch] = -np.inf
        most -= count
        yield from zip(batch, zip(scores.candidates, scores.probs, strict=True), strict=True)


def _write(generator: TextGenerator, tokens: int, steps: Iterable[None]) -> Iterator[Sample]:
    try:
        for _ in steps:
            if generator.unfinished_tokens >= tokens:
                break
            for sample in generator.step():
                tokens -= len(sample.candidates)
                yield sample
        yield from generator.unfinished()
    except EdgekitError as error:  # a table affects only speed, so it never fails an export
        log.warning("The model failed while it wrote text for the warm draft table. %s", error)


def _probability_mass(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    mass: Array = np.nansum(weights / weights.sum(axis=1, keepdims=True), axis=0)
    return mass
