"""The expected tokens a round for a draft tree, if drafts are accepted independently of each other."""

import functools
import heapq
from typing import NamedTuple

from edgekit.runtimes.sampling.scores import CANDIDATES

LARGEST_TREE = 32
_RUNNER_UP = 0.4
"""The second choice's acceptance rate where the first is rejected, as a share of the first's rate."""


class Tree(NamedTuple):
    tokens: float
    """The expected tokens committed in a round."""
    levels: tuple[int, ...]
    """How many nodes the drafter expands at each depth."""


@functools.lru_cache(maxsize=256)
def best_trees(acceptance: float, deepest: int, beyond: float = 0.0) -> list[Tree]:
    """The trees of 1, 2, 3... nodes with the most expected tokens, built by taking the likeliest path next.

    Below the drafter's `deepest` level, others go on at the rate `beyond`.
    """
    own, others = _by_rank(acceptance), _by_rank(beyond) if beyond else []
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    trees: list[Tree] = []
    tokens, levels = 0.0, [0] * deepest
    while frontier and len(trees) < LARGEST_TREE:
        prob, path = heapq.heappop(frontier)
        tokens -= prob
        if path[-1:] == (0,) and len(path) <= deepest:  # its parent's first child
            levels[len(path) - 1] += 1
        trees.append(Tree(tokens, tuple(filter(None, levels))))
        for rank, share in enumerate(own if len(path) < deepest else others):
            heapq.heappush(frontier, (prob * share, (*path, rank)))
    return trees


def _by_rank(acceptance: float) -> list[float]:
    probs = [acceptance]
    for rank in range(1, CANDIDATES):
        probs.append((1 - sum(probs)) * acceptance * _RUNNER_UP / rank)
    return probs


def scale_odds(acceptance: float, factor: float) -> float:
    return acceptance * factor / (acceptance * factor + 1 - acceptance)
