"""Token Recycling (Luo et al., 2024): a warm start, from what the model predicts after its most frequent tokens."""

from collections.abc import Callable

import numpy as np

from edgekit.exporters.time_budget import timed_steps
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.sampling.scores import CANDIDATES

CONTEXT_TEXT = "Answer:\n"
"""The prompt before each token. Other prompts, or a choice among several, move tokens per round by about 1%."""
MAX_TOKENS = 16_384
LEAST_BATCHES = 1


def most_table_bytes(vocabulary: int) -> int:
    return min(vocabulary, MAX_TOKENS) * (4 + CANDIDATES * (4 + 2))


def make_recycling_table(
    backend: Backend, context: list[int], seconds: float, advance: Callable[[float], None]
) -> dict[str, Array]:
    """The model's top candidates after each frequent token. Calls `advance` with each batch's seconds."""
    sequence = backend.new_sequence(TARGET)
    vocabulary = sequence.graph.vocabulary
    # No corpus is at hand, so a token counts as frequent if the model often predicts it.
    frequency = _probability_mass(backend.extend(TARGET, sequence, context))
    tokens: list[int] = []
    candidates: list[list[int]] = []
    probs: list[list[float]] = []
    for _ in timed_steps(seconds, LEAST_BATCHES, advance):
        if not (count := min(backend.max_selected, sequence.tree_room, min(vocabulary, MAX_TOKENS) - len(tokens))):
            break
        batch = np.argpartition(frequency, -count)[-count:].tolist()
        (scores,) = backend.run(TARGET, [Segment(sequence, batch, [-1] * count, list(range(count)))])
        sequence.keep([])
        frequency += _probability_mass(scores.logits)
        frequency[batch] = -np.inf
        tokens += batch
        candidates += scores.candidates
        probs += scores.probs
    return {
        "tokens": np.array(tokens, np.int32),
        "candidates": np.array(candidates, np.int32),
        "chances": np.array(probs, np.float16),
    }


def _probability_mass(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    mass: Array = np.nansum(weights / weights.sum(axis=1, keepdims=True), axis=0)
    return mass
