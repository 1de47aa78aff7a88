"""Suffix matching, after SuffixDecoding (arXiv:2411.04975): proposes what followed the longest earlier match."""

import itertools
from bisect import bisect
from weakref import WeakKeyDictionary

from edgekit.runtimes.backends.checkpoints import common_length
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import CORPUS, damaged
from edgekit.runtimes.drafters.contract import RECENT, AcceptanceOdds, Drafter, Node, Proposal, Round
from edgekit.runtimes.drafters.copying import CopyTracker
from edgekit.runtimes.drafters.hidden_states import HiddenStates
from edgekit.runtimes.drafters.ngrams import unpadded
from edgekit.runtimes.sampling.params import SamplingParams

LENGTHS = (RECENT, 5, 3, 2, 1)
"""The suffix lengths that are indexed."""
_COPIED = (2, 3, 12, 24)
STARTING_ODDS = {
    "match": (16.0, 4.4, 2.4, 1.5, 0.53),  # of a follower seen once, for each of LENGTHS
    "copy": (0.88, 1.0, 1.0, 3.4, 16.0),  # after fewer tokens than each of _COPIED, or after more
    "after an edit": (0.083, 0.078, 0.16),  # that replaced 0, 1 or 2 tokens
}
"""benchmarks/starting_odds.py fits them."""
FOLLOWERS = 6
MAX_SUFFIXES = 200_000
_SUFFIX_BYTES = 150


_corpora: WeakKeyDictionary[Bundle, dict[int, tuple[int, ...]]] = WeakKeyDictionary()


def _read_corpus(bundle: Bundle) -> dict[int, tuple[int, ...]]:
    if bundle not in _corpora:
        arrays = bundle.read_arrays(CORPUS)
        try:
            suffixes, followers = (unpadded(arrays[name]) if arrays else [] for name in ("suffixes", "followers"))
            _corpora[bundle] = dict(zip(map(hash, suffixes), followers, strict=True))
        except (KeyError, ValueError) as error:
            raise damaged(bundle.folder, f"{CORPUS} is not valid ({error})") from error
    return _corpora[bundle]


class SuffixDrafter(Drafter):
    def __init__(self, bundle: Bundle) -> None:
        # Keyed by the suffix's hash, to save memory: a collision only costs a poor draft. Latest follower first.
        self._followers: dict[int, tuple[int, ...]] = {}
        self._corpus = _read_corpus(bundle)
        self.match_odds: dict[tuple[int, int, int, bool], AcceptanceOdds] = {}
        self.copy_odds, self.edit_odds = (
            [AcceptanceOdds(odds, "suffix") for odds in STARTING_ODDS[kind]] for kind in ("copy", "after an edit")
        )
        self._copies: WeakKeyDictionary[Sequence, CopyTracker] = WeakKeyDictionary()
        self._longest_prompt = 0

    @property
    def learnt_bytes(self) -> int:
        return (len(self._followers) + len(self._copies) * self._longest_prompt) * _SUFFIX_BYTES

    def begin(
        self, sequence: Sequence, text: list[int], sampling: SamplingParams, features: HiddenStates | None
    ) -> None:
        self._longest_prompt = max(self._longest_prompt, len(text))
        copies = self._copies.setdefault(sequence, CopyTracker())
        copies.begin(text, known := common_length(copies.text, text))
        for end in range(max(known, 1), len(text)):
            self._index(tuple(text[max(0, end - RECENT) : end]), text[end])

    def expand(self, sequence: Sequence, frontier: list[Node]) -> list[list[Proposal]]:
        copies, results = self._copies[sequence], []
        for node in frontier:
            results.append(proposals := self._propose(node.recent))
            position, copied, inserted = copies.place_after(node)
            if inserted == 1:
                proposals += zip(copies.text[position : position + len(self.edit_odds)], self.edit_odds, strict=False)
            elif not inserted and 0 < position < len(copies.text):
                proposals.append((copies.text[position], self.copy_odds[bisect(_COPIED, copied)]))
        return results

    def observe(self, sequence: Sequence, outcome: Round) -> None:
        self._copies[sequence].commit(outcome.path, outcome.committed)
        for node in outcome.path:
            self._index(node.recent, outcome.committed[node.depth])

    def _index(self, recent: tuple[int, ...], token: int) -> None:
        followers = self._followers
        for length in LENGTHS:
            if length <= len(recent):
                key = hash(recent[-length:])
                followers[key] = (token, *followers.pop(key)[: FOLLOWERS - 1]) if key in followers else (token,)
        if len(followers) > MAX_SUFFIXES:  # the half that was seen longest ago goes
            self._followers = dict(itertools.islice(followers.items(), MAX_SUFFIXES // 2, None))

    def _propose(self, recent: tuple[int, ...]) -> list[Proposal]:
        for length in LENGTHS:
            key = hash(recent[-length:])
            if followers := self._followers.get(key) or self._corpus.get(key):
                proposals = []
                for token in dict.fromkeys(followers) if len(followers) > 1 else followers:
                    kind = length, followers.count(token), len(followers), key in self._followers
                    proposals.append((token, self.match_odds.get(kind) or self._new_odds(*kind)))
                return proposals
        return []

    def _new_odds(self, length: int, count: int, total: int, is_own: bool) -> AcceptanceOdds:
        odds = AcceptanceOdds(STARTING_ODDS["match"][LENGTHS.index(length)] * count**1.3 / total, "suffix")
        return self.match_odds.setdefault((length, count, total, is_own), odds)
