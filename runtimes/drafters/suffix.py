"""Suffix matching, after SuffixDecoding (arXiv:2411.04975): proposes what followed the longest earlier match."""

import itertools
from weakref import WeakKeyDictionary

from edgekit.runtimes.backends.checkpoints import common_length
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import CORPUS, damaged
from edgekit.runtimes.drafters.contract import RECENT, AcceptanceOdds, Drafter, Node, Proposal, Round
from edgekit.runtimes.drafters.hidden_states import HiddenStates
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.sampling.params import SamplingParams

_ODDS_BY_LENGTH = {RECENT: 12.0, 5: 3.2, 3: 2.2, 2: 1.0, 1: 0.33}
"""The suffix lengths that are indexed, and the starting odds of a follower seen once."""
LENGTHS = tuple(_ODDS_BY_LENGTH)
FOLLOWERS = 6
MAX_SUFFIXES = 200_000
_SUFFIX_BYTES = 150


_corpora: WeakKeyDictionary[Bundle, dict[int, tuple[int, ...]]] = WeakKeyDictionary()


def _read_corpus(bundle: Bundle) -> dict[int, tuple[int, ...]]:
    if bundle not in _corpora:
        arrays = bundle.read_arrays(CORPUS)
        try:
            suffixes, followers = (_unpadded(arrays[name]) if arrays else [] for name in ("suffixes", "followers"))
            _corpora[bundle] = dict(zip(map(hash, suffixes), followers, strict=True))
        except (KeyError, ValueError) as error:
            raise damaged(bundle.folder, f"{CORPUS} is not valid ({error})") from error
    return _corpora[bundle]


def _unpadded(rows: Array) -> list[tuple[int, ...]]:
    lengths = (rows >= 0).sum(axis=1).tolist()
    return [tuple(row[:length]) for row, length in zip(rows.astype(int).tolist(), lengths, strict=True)]


class SuffixDrafter(Drafter):
    def __init__(self, bundle: Bundle) -> None:
        # Keyed by the suffix's hash, to save memory: a collision only costs a poor draft. Latest follower first.
        self._followers: dict[int, tuple[int, ...]] = {}
        self._corpus = _read_corpus(bundle)
        self._odds: dict[tuple[int, int, int, bool], AcceptanceOdds] = {}
        self._texts: WeakKeyDictionary[Sequence, list[int]] = WeakKeyDictionary()

    @property
    def learnt_bytes(self) -> int:
        return len(self._followers) * _SUFFIX_BYTES

    def begin(
        self, sequence: Sequence, text: list[int], sampling: SamplingParams, features: HiddenStates | None
    ) -> None:
        known = common_length(self._texts.get(sequence, []), text)
        self._texts[sequence] = text
        for end in range(max(known, 1), len(text)):
            self._index(tuple(text[max(0, end - RECENT) : end]), text[end])

    def expand(self, sequence: Sequence, frontier: list[Node]) -> list[list[Proposal]]:
        return [self._propose(node.recent) for node in frontier]

    def observe(self, sequence: Sequence, outcome: Round) -> None:
        for node in outcome.path:
            self._index(node.recent, outcome.committed[node.depth])

    def _index(self, recent: tuple[int, ...], token: int) -> None:
        followers = self._followers
        for length in _ODDS_BY_LENGTH:
            if length <= len(recent):
                key = hash(recent[-length:])
                followers[key] = (token, *followers.pop(key)[: FOLLOWERS - 1]) if key in followers else (token,)
        if len(followers) > MAX_SUFFIXES:  # the half that was seen longest ago goes
            self._followers = dict(itertools.islice(followers.items(), MAX_SUFFIXES // 2, None))

    def _propose(self, recent: tuple[int, ...]) -> list[Proposal]:
        for length in _ODDS_BY_LENGTH:
            key = hash(recent[-length:])
            if followers := self._followers.get(key) or self._corpus.get(key):
                proposals = []
                for token in dict.fromkeys(followers) if len(followers) > 1 else followers:
                    kind = length, followers.count(token), len(followers), key in self._followers
                    proposals.append((token, self._odds.get(kind) or self._new_odds(*kind)))
                return proposals
        return []

    def _new_odds(self, length: int, count: int, total: int, is_own: bool) -> AcceptanceOdds:
        odds = AcceptanceOdds(_ODDS_BY_LENGTH[length] * count**1.3 / total, "suffix")
        return self._odds.setdefault((length, count, total, is_own), odds)
