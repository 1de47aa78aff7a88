"""Token Recycling (arXiv:2408.08696): proposes what the target has ranked highest after the same few tokens."""

from math import sqrt
from typing import TypeAlias
from weakref import WeakKeyDictionary

from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.drafters.contract import AcceptanceOdds, Drafter, Node, Proposal, Round
from edgekit.runtimes.drafters.hidden_states import HiddenStates
from edgekit.runtimes.drafters.warm_table import WarmTable
from edgekit.runtimes.sampling.gumbel_noise import sharpen
from edgekit.runtimes.sampling.params import SamplingParams

STARTING_ODDS = {
    "rejected node": (2.5, 3.9, 8.3),  # whose last 1, 2 or 3 tokens were the same
    "accepted node": (0.52, 1.0, 1.9),  # the same. The suffix drafter knows much of this
    "warm pair": (0.3, 0.3, 0.5),  # by its reliability
    "warm triple": (0.7, 0.7, 3.5),
    "warm token": (0.86, 0.52),  # alone, or beside one other ranking
    "sibling": (0.29, 0.53),  # that the target found unlikely, or likely
    "runner-up": (0.41,),
}
"""For each source of a ranking, the odds of a token that it is sure of. benchmarks/starting_odds.py fits them."""
_POWER = 0.85
"""Odds grow with this power of the target's probability."""
_LEVELS, _STEPS = 6, 128  # probabilities are cut into levels by their square root, and looked up in steps
_LEAST_PROB, _LEAST_PATH_PROB = 0.02, 0.012
_SIBLINGS, _LIKELY_SIBLING = 4, 0.05
MAX_CONTEXTS = 24_576
"""Tokens, pairs and triples together."""
_CONTEXT_BYTES = 480

_Evidence: TypeAlias = tuple[list[int], list[float], list[AcceptanceOdds]]
"""A ranking's tokens and probabilities, and its source's odds for each step of probability."""


def _odds_by_step(sure: float) -> list[AcceptanceOdds]:
    middles = (((level + 0.5) / _LEVELS) ** 2 for level in range(_LEVELS))
    levels = [AcceptanceOdds(sure * middle**_POWER, "recycling") for middle in middles]
    return [levels[level] for level in _LEVEL_OF_STEP]


_LEVEL_OF_STEP = [min(int(sqrt((step + 0.5) / _STEPS) * _LEVELS), _LEVELS - 1) for step in range(_STEPS + 1)]


class _State:
    def __init__(self, text: list[int], sampling: SamplingParams) -> None:
        self.text, self.sampling = text, sampling
        self.at_root: list[_Evidence] = []


class RecyclingDrafter(Drafter):
    def __init__(self, bundle: Bundle) -> None:
        self.odds = {source: [*map(_odds_by_step, kinds)] for source, kinds in STARTING_ODDS.items()}
        self._seen: dict[int | tuple[int, ...], tuple[list[int], list[float], list[list[AcceptanceOdds]]]] = {}
        self._table = WarmTable.of(bundle)
        self._states: WeakKeyDictionary[Sequence, _State] = WeakKeyDictionary()

    @property
    def learnt_bytes(self) -> int:
        return len(self._seen) * _CONTEXT_BYTES

    def begin(
        self, sequence: Sequence, text: list[int], sampling: SamplingParams, features: HiddenStates | None
    ) -> None:
        """Prompts are not scored: their rankings measured as adding nothing to the suffix drafter."""
        self._states[sequence] = _State(text, sampling)

    def expand(self, sequence: Sequence, frontier: list[Node]) -> list[list[Proposal]]:
        state, results = self._states[sequence], []
        for node in frontier:
            evidence = self._evidence(node.recent) if node.parent else self._evidence(node.recent) + state.at_root
            if state.sampling.temperature:
                evidence = [_with_noise(each, state.sampling, len(state.text) + node.depth) for each in evidence]
            proposals, least = [], max(_LEAST_PROB, _LEAST_PATH_PROB / node.prob)
            for tokens, probs, odds in evidence:
                for rank, prob in enumerate(probs):
                    if not least <= prob <= 1.0:  # NaN too
                        break
                    proposals.append((tokens[rank], odds[int(prob * _STEPS)]))
            results.append(proposals)
        return results

    def observe(self, sequence: Sequence, outcome: Round) -> None:
        if len(self._seen) > MAX_CONTEXTS:
            self._seen = {key: ranking for key, ranking in self._seen.items() if isinstance(key, int)}
            if len(self._seen) > MAX_CONTEXTS // 2:
                self._seen.clear()
        seen, candidates, probs = self._seen, outcome.scores.candidates, outcome.scores.probs
        # What really happened is written last.
        for nodes, odds in (
            (outcome.nodes[:0:-1], self.odds["rejected node"]),
            (outcome.path, self.odds["accepted node"]),
        ):
            for node in nodes:
                recent, row = node.recent, node.row
                seen[node.token] = seen[recent[-2:]] = seen[recent[-3:]] = candidates[row], probs[row], odds
        self._states[sequence].at_root = self._after_a_miss(outcome)

    def _evidence(self, recent: tuple[int, ...]) -> list[_Evidence]:
        """The rankings for the longest contexts that have been seen, and that the table has."""
        seen, table, token, pair, triple = self._seen, self._table, recent[-1], recent[-2:], recent[-3:]
        evidence = []
        if found := seen.get(token):
            length = 2 if triple in seen else 1 if pair in seen else 0
            tokens, probs, by_length = seen[triple if length == 2 else pair] if length else found
            evidence.append((tokens, probs, by_length[length]))
        source, row = "warm triple", table.ngram_rows.get(hash(triple))
        if row is None:
            source, row = "warm pair", table.ngram_rows.get(hash(pair))
        if row is not None:
            odds = self.odds[source][table.reliability[row]]
            evidence.append((table.candidates[row].tolist(), table.probs[row].tolist(), odds))
        if len(evidence) < 2 and (row := table.token_rows.get(token)) is not None:
            odds = self.odds["warm token"][len(evidence)]
            evidence.append((table.candidates[row].tolist(), table.probs[row].tolist(), odds))
        return evidence

    def _after_a_miss(self, outcome: Round) -> list[_Evidence]:
        """What may follow the token that no draft held.

        The rejected drafts stood in its very place, so what followed them may follow it. And the tokens that it beat
        often come next instead, as LogitSpec (arXiv:2507.01449) observes.
        """
        candidates, probs, last = outcome.scores.candidates, outcome.scores.probs, outcome.path[-1]
        rivals = dict(zip(candidates[last.row], probs[last.row], strict=True))
        siblings = [(rivals.get(node.token, 0.0), node.row) for node in outcome.nodes if node.parent is last]
        rivals.pop(outcome.committed[-1], None)
        evidence = [([*rivals], [*rivals.values()], self.odds["runner-up"][0])]
        for prob, row in sorted(siblings, reverse=True)[:_SIBLINGS]:
            evidence.append((candidates[row], probs[row], self.odds["sibling"][prob > _LIKELY_SIBLING]))
        return evidence


def _with_noise(evidence: _Evidence, sampling: SamplingParams, position: int) -> _Evidence:
    tokens, probs, odds = evidence
    if not (probs and probs[0] > 0):
        return evidence
    ranked = sharpen(tokens, probs, 1.0, sampling.temperature, sampling.seed, position)
    return [token for _, token in ranked], [min(prob, 1.0) for prob, _ in ranked], odds
