"""Indexes a text of any length for the suffix drafter, in bounded memory."""

import itertools

from edgekit.runtimes.drafters.contract import RECENT
from edgekit.runtimes.drafters.ngrams import padded
from edgekit.runtimes.drafters.suffix import FOLLOWERS, LENGTHS
from edgekit.runtimes.ir.elements import Array

MAX_INDEXED = 400_000
MAX_STORED = 60_000
"""The most suffixes that a bundle stores. Loading each takes about two microseconds."""


class CorpusIndex:
    def __init__(self, keeps_all: bool = False) -> None:
        """Without `keeps_all`, only continuations seen in two records or more are kept, so no one's secret is."""
        self._followers: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._keeps_all = keeps_all
        self._first_records: dict[int, int] = {}
        """The record in which each token, and each hash of a suffix with its follower, was first seen."""
        self._recent: list[int] = []

    def add(self, tokens: list[int], record: int) -> list[int]:
        """Indexes the text's next tokens. Returns those that may be kept, for vocabulary trimming to count."""
        start, tokens, kept = len(self._recent), self._recent + tokens, []
        for end in range(max(start, 1), len(tokens)):
            for length in LENGTHS:
                if length <= end:
                    self._index(tuple(tokens[end - length : end]), tokens[end], record)
            if self._keeps_all or self._first_records.setdefault(tokens[end], record) != record:
                kept.append(tokens[end])
            if len(self._followers) > MAX_INDEXED:
                self._followers = self._most_seen(MAX_INDEXED // 2)
            if len(self._first_records) > MAX_INDEXED:
                self._first_records = dict(itertools.islice(self._first_records.items(), MAX_INDEXED // 2, None))
        self._recent = tokens[-RECENT:]
        return kept

    def arrays(self) -> dict[str, Array]:
        """The suffixes and their followers, padded with -1."""
        kept = self._most_seen(MAX_STORED)
        return {"suffixes": padded(kept, RECENT), "followers": padded(kept.values(), FOLLOWERS)}

    def _index(self, suffix: tuple[int, ...], token: int, record: int) -> None:
        is_kept = self._keeps_all or token in self._followers.get(suffix, ())
        if is_kept or self._first_records.setdefault(hash((suffix, token)), record) != record:
            self._followers[suffix] = (token, *self._followers.pop(suffix, ())[: FOLLOWERS - 1])

    def _most_seen(self, count: int) -> dict[tuple[int, ...], tuple[int, ...]]:
        """The `count` suffixes with the most followers. The latest win ties."""
        ranked = sorted(self._followers.items(), key=lambda item: len(item[1]))
        return dict(itertools.islice(ranked, max(0, len(ranked) - count), None))
