"""The draft tree: merges all drafters' proposals, picks the size to verify, and learns from what was accepted."""

from typing import TYPE_CHECKING

from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.drafters.contract import Drafter, Node, Proposal, Round

if TYPE_CHECKING:
    from edgekit.runtimes.decoding.grammar_choices import GrammarChoices

_LEAST_PROB = 0.025
_PROMISING = 0.5  # a node that does not pay alone may pay with its descendants
_PLAIN_BONUS = 1.02  # a tree must beat plain decoding by more than the errors in its prediction


def build_tree(
    root: Node,
    drafters: list[Drafter],
    sequence: Sequence,
    costs: list[float],
    depth: int,
    branches: bool = True,
    constraint: "GrammarChoices | None" = None,
) -> list[Node]:
    """The tree that should commit the most tokens a second, where n nodes take costs[n - 1]. Parents come first."""
    nodes, size, vocabulary = [root], 1, sequence.graph.vocabulary
    frontier = [root] if drafters else []
    while frontier:
        spent = 0.0
        for node in frontier:
            node.proposals = constraint.forced_after(node) if constraint else []
        for drafter in drafters:  # each sees what those before it have proposed
            for index, proposals in enumerate(drafter.expand(sequence, frontier)):
                if proposals:
                    frontier[index].proposals += proposals  # type: ignore[operator]
            spent += drafter.round_seconds
        known = len(nodes)
        least = nodes[-1].prob if known == len(costs) else _LEAST_PROB  # a full tree takes only better nodes
        for node in frontier:
            if constraint:
                constraint.cut_illegal(node, vocabulary)
            if node.proposals and node.depth < depth and node.prob > least:
                _add_children(node, node.proposals, nodes, least, vocabulary, branches)
        if len(nodes) == known:
            break
        del nodes[len(costs) :]
        size, frontier = best_size(nodes, costs, spent), []
        for row, node in enumerate(nodes):
            node.row = row
            if node.proposals is None and (row < size or node.prob > _PROMISING):
                frontier.append(node)
    return nodes[:size]


def _add_children(
    parent: Node, proposals: list[Proposal], nodes: list[Node], least: float, vocabulary: int, branches: bool
) -> None:
    """Keeps `nodes` in order of probability. No child is likelier than its parent, so it comes after it."""
    odds: dict[int, float] = {}
    total = 1.0
    for token, estimate in proposals:
        odds[token] = odds.get(token, 0.0) + estimate.odds
        total += estimate.odds
    for token in odds if branches or not odds else [max(odds, key=odds.__getitem__)]:
        prob = parent.prob * odds[token] / total
        if prob > least and 0 <= token < vocabulary:
            place = len(nodes)
            while nodes[place - 1].prob < prob:
                place -= 1
            nodes.insert(place, Node(parent.recent[1:] + (token,), parent, prob))  # noqa: RUF005  (faster)


def best_size(nodes: list[Node], costs: list[float], spent: float = 0.0) -> int:
    """How many of the nodes, likeliest first, give the most expected tokens for their time and that `spent`."""
    best, best_rate, expected = 1, _PLAIN_BONUS / (costs[0] + spent), 0.0
    for row, node in enumerate(nodes):
        expected += node.prob
        if expected > best_rate * (costs[row] + spent):
            best, best_rate = row + 1, expected / (costs[row] + spent)
    return best


def share_of(costs: list[float], requests: int) -> list[float]:
    """One request's costs: its part of the pass with the roots, and all that its own drafts add."""
    if len(costs) <= requests:
        return costs[:1]
    return [cost - costs[requests - 1] * (1 - 1 / requests) for cost in costs[requests - 1 :]]


def trim_together(trees: list[list[Node]], costs: list[float]) -> None:
    """Trims a batch's trees to the likeliest nodes of all, as many as pay in one pass."""
    drafts = sorted(((-node.prob, node.row, index) for index, tree in enumerate(trees) for node in tree[1:]))
    expected, rows = float(len(trees)), len(trees)
    best, best_rate = 0, _PLAIN_BONUS * expected / costs[min(rows, len(costs)) - 1]
    for count, ((prob, *_), cost) in enumerate(zip(drafts, costs[rows:], strict=False), 1):
        expected -= prob
        if expected > best_rate * cost:
            best, best_rate = count, expected / cost
    for _, row, index in drafts[best:]:
        del trees[index][row:]


def calibrate(outcome: Round) -> None:
    """Updates the odds of all proposals on the accepted path. Those left out of the tree count too, and can recover."""
    for node in outcome.path:
        chosen, total, winning = outcome.committed[node.depth], 1.0, 0.0
        for token, estimate in node.proposals or ():
            total += estimate.odds
            if token == chosen:
                winning += estimate.odds
        for token, estimate in node.proposals or ():
            estimate.record(estimate.odds / winning if token == chosen else 0.0, 1.0 / total)
