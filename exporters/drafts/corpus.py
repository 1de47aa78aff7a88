"""Indexes a text of any length for the suffix drafter, in bounded memory."""

import itertools

import numpy as np

from edgekit.runtimes.bundle.weights import Array
from edgekit.runtimes.drafters.contract import RECENT
from edgekit.runtimes.drafters.suffix import FOLLOWERS, LENGTHS

MAX_INDEXED = 400_000
MAX_STORED = 60_000
"""Loading each takes about two microseconds."""


class CorpusIndex:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], tuple[int, ...]] = {}

    def add(self, tokens: list[int]) -> None:
        for end in range(1, len(tokens)):
            for length in LENGTHS:
                if length <= end:
                    suffix = tuple(tokens[end - length : end])
                    self._followers[suffix] = (tokens[end], *self._followers.pop(suffix, ())[: FOLLOWERS - 1])
            if len(self._followers) > MAX_INDEXED:
                self._followers = self._most_seen(MAX_INDEXED // 2)

    def arrays(self) -> dict[str, Array]:
        """Both are filled up with -1."""
        kept = self._most_seen(MAX_STORED)
        rows = {"suffixes": (list(kept), RECENT), "followers": (list(kept.values()), FOLLOWERS)}
        return {
            name: np.array([row + (-1,) * (width - len(row)) for row in values], np.int32).reshape(-1, width)
            for name, (values, width) in rows.items()
        }

    def _most_seen(self, count: int) -> dict[tuple[int, ...], tuple[int, ...]]:
        """Among equals, the latest."""
        ranked = sorted(self._followers.items(), key=lambda item: len(item[1]))
        return dict(itertools.islice(ranked, max(0, len(ranked) - count), None))
