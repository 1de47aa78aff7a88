"""The draft tree: merges all drafters' proposals, picks the size to verify, and learns from what was accepted."""

from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING

from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.drafters.contract import Drafter, Node, Proposal, Round

if TYPE_CHECKING:
    from edgekit.runtimes.decoding.grammar_choices import GrammarChoices

_LEAST_PROBS = 0.008, 0.025
"""Bounds on the probability that a node needs, which is half of what a node adds to a plain round's time."""
_USUAL_SIZE = 16
_LEAD = 0.04
"""A node is expanded only if it is this much likelier than a child must be. Otherwise few of them are."""
_PROB_OF = attrgetter("prob")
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
    nodes, size, most, vocabulary = [root], 1, len(costs), sequence.graph.vocabulary
    usual = min(most, _USUAL_SIZE)
    least = min(max((costs[usual - 1] / costs[0] - 1) / (2 * usual), _LEAST_PROBS[0]), _LEAST_PROBS[1])
    frontier = [root] if drafters else []
    while frontier:
        spent = 0.0
        for node in frontier:
            node.proposals = constraint.forced_after(node) if constraint else []
        for drafter in drafters:  # each sees what those before it have proposed
            for index, proposals in enumerate(drafter.expand(sequence, frontier)):
                frontier[index].proposals += proposals  # type: ignore[operator]
            spent += drafter.round_seconds
        known = len(nodes)
        for node in frontier:
            if constraint:
                constraint.cut_illegal(node, vocabulary)
            if node.proposals and node.depth < depth:
                _add_children(node, node.proposals, nodes, least, vocabulary, branches)
        if len(nodes) == known:
            break
        nodes.sort(key=_PROB_OF, reverse=True)  # no child is likelier than its parent, so it stays after it
        if len(nodes) >= most:  # a full tree takes only better nodes
            del nodes[most:]
            least = nodes[-1].prob
        size, frontier, worth_expanding = best_size(nodes, costs, spent), [], least + _LEAD
        for row, node in enumerate(nodes):
            node.row = row
            if node.proposals is None and (node.prob > _PROMISING or (row < size and node.prob > worth_expanding)):
                frontier.append(node)
    return nodes[:size]


def _add_children(
    parent: Node, proposals: list[Proposal], nodes: list[Node], least: float, vocabulary: int, branches: bool
) -> None:
    by_token: dict[int, float] = {}
    for token, estimate in proposals:
        by_token[token] = by_token[token] + estimate.odds if token in by_token else estimate.odds
    scale, earlier = parent.prob / (1.0 + sum(by_token.values())), parent.recent[1:]
    for token, odds in by_token.items() if branches else [max(by_token.items(), key=itemgetter(1))]:
        if odds * scale > least and 0 <= token < vocabulary:
            nodes.append(Node(earlier + (token,), parent, odds * scale))  # noqa: RUF005  (faster)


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
