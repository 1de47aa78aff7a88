"""Merges all drafters' proposals into one tree, and corrects their odds from what was accepted."""

from operator import attrgetter

from edgekit.runtimes.backends.contract import Sequence
from edgekit.runtimes.decoding.planner import best_size
from edgekit.runtimes.drafters.contract import Drafter, Node, Round

_LEAST_CHANCE = 0.015
_PROMISING = 0.5  # a node that does not pay alone may pay with its descendants

_by_chance = attrgetter("chance")


def build_tree(root: Node, drafters: list[Drafter], sequence: Sequence, costs: list[float], depth: int) -> list[Node]:
    """The tree that should commit the most tokens a second, where n nodes take costs[n - 1]. Parents come first."""
    nodes, size = [root], 1
    frontier = [root] if drafters else []
    while frontier:
        for node, *offers in zip(frontier, *[drafter.expand(sequence, frontier) for drafter in drafters], strict=True):
            node.proposals = [proposal for offer in offers for proposal in offer]
            if node.depth < depth:
                _add_children(node, nodes, sequence.graph.vocabulary)
        nodes.sort(key=_by_chance, reverse=True)  # stable, and no child is likelier than its parent
        del nodes[len(costs) :]
        size = best_size(list(map(_by_chance, nodes)), costs)
        frontier = [n for row, n in enumerate(nodes) if n.proposals is None and (row < size or n.chance > _PROMISING)]
    del nodes[size:]
    for row, node in enumerate(nodes):
        node.row = row
    return nodes


def _add_children(node: Node, nodes: list[Node], vocabulary: int) -> None:
    odds: dict[int, float] = {}
    for token, evidence in node.proposals or ():
        odds[token] = odds.get(token, 0.0) + evidence.odds
    scale = node.chance / (1.0 + sum(odds.values()))
    for token, token_odds in odds.items():
        if token_odds * scale > _LEAST_CHANCE and 0 <= token < vocabulary:
            nodes.append(Node((*node.recent[1:], token), node, token_odds * scale))


def calibrate(outcome: Round) -> None:
    """Proposals are scored even if the tree left them out, so drafters that sit out can earn their way back."""
    for node, chosen in zip(outcome.path, outcome.committed, strict=True):
        total, winning = 1.0, 0.0
        for token, evidence in node.proposals or ():
            total += evidence.odds
            if token == chosen:
                winning += evidence.odds
        for token, evidence in node.proposals or ():
            evidence.record(evidence.odds / winning if token == chosen else 0.0, 1.0 / total)
