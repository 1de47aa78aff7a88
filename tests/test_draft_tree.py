"""Building, sizing and trimming draft trees, and learning the odds of proposals. No model takes part."""

import random
from types import SimpleNamespace

import pytest

from edgekit.runtimes.decoding.draft_tree import best_size, build_tree, calibrate, share_of, trim_together
from edgekit.runtimes.drafters.contract import AcceptanceOdds, Node, Round

SEQUENCE = SimpleNamespace(graph=SimpleNamespace(vocabulary=100))


class Table:
    """Proposes by the last token alone."""

    def __init__(self, odds, round_seconds=0.0):
        self.table = {key: [(token, AcceptanceOdds(o)) for token, o in row.items()] for key, row in odds.items()}
        self.round_seconds, self.asked = round_seconds, []

    def expand(self, sequence, frontier):
        self.asked += [node.token for node in frontier]
        return [self.table.get(node.token, []) for node in frontier]


def tree(drafters, costs, depth=9, **options):
    return build_tree(Node((7, 8, 0)), drafters, SEQUENCE, costs, depth, **options)


def tokens(*arguments, **options):
    return [node.token for node in tree(*arguments, **options)]


def nodes_with(*probs):
    nodes = [Node((0,), prob=prob) for prob in probs]
    for row, node in enumerate(nodes):
        node.row = row
    return nodes


def test_the_tree_joins_equal_siblings_and_keeps_the_likeliest_paths():
    nodes = tree([Table({0: {1: 1.0, 2: 1.5}, 1: {4: 9.0}}), Table({0: {1: 1.0, 3: 0.5}})], [1.0] * 4)
    assert [(n.token, n.parent and n.parent.token) for n in nodes] == [(0, None), (1, 0), (4, 1), (2, 0)]
    assert [n.prob for n in nodes] == pytest.approx([1, 0.4, 0.36, 0.3])
    assert [n.row for n in nodes] == [0, 1, 2, 3] and nodes[2].recent == (0, 1, 4)


@pytest.mark.parametrize(
    ("costs", "size"),
    [([1] * 6, 6), ([1, 1.1, 1.2, 1.3, 3, 3], 4), ([1, 2, 3, 4, 5, 6], 1), ([1, 2.5, 2.6, 2.7, 2.8, 2.9], 6)],
)
def test_the_tree_s_size_follows_the_costs(costs, size):
    assert len(tree([Table({0: {0: 9.0}})], costs)) == size


def test_a_tree_keeps_to_its_depth_and_is_a_chain_where_the_backend_needs_one():
    drafter = Table({0: {1: 1.0, 2: 2.0}, 2: {3: 9.0}})
    assert tokens([drafter], [1.0] * 9, depth=1) == [0, 2, 1]
    assert tokens([drafter], [1.0] * 9, branches=False) == [0, 2, 3]
    assert tokens([], [1.0] * 9) == [0]


def test_unlikely_tokens_and_those_outside_the_vocabulary_stay_out():
    assert tokens([Table({0: {-1: 1.0, 100: 1.0, 99: 0.8, 5: 0.16, 6: 0.04, 7: 0.02}})], [1.0] * 9) == [0, 99, 5, 6]


def test_a_node_that_is_barely_likely_enough_is_not_expanded():
    drafter = Table({0: {1: 0.5, 2: 0.05}, 1: {3: 0.01}})
    assert (tokens([drafter], [1.0] * 9), drafter.asked) == ([0, 1, 2], [0, 1])


def test_a_full_tree_gives_up_its_least_likely_node_for_a_better_one():
    assert tokens([Table({0: {1: 6.0, 2: 2.0, 3: 1.0}, 1: {4: 0.3}})], [1.0] * 4) == [0, 1, 2, 4]


def test_drafters_are_asked_once_about_a_node_and_not_about_one_that_will_not_be_verified():
    drafter = Table({0: {1: 4.0, 2: 1.0}, 1: {3: 0.1}})
    assert tokens([drafter], [1, 1.1, 9, 9]) == drafter.asked == [0, 1]


def test_a_tree_must_beat_plain_decoding_by_a_margin():
    assert [best_size(nodes_with(1, prob), [2, 3]) for prob in (0.51, 0.55)] == [1, 2]
    for prob, size in ((0.51, 1), (0.55, 2)):
        trim_together(trees := [nodes_with(1, prob), nodes_with(1, prob)], [1, 2, 2.5, 3, 9])
        assert list(map(len, trees)) == [size, size]


def test_time_that_is_already_spent_on_drafting_favours_a_larger_tree():
    odds, costs = {0: {1: 3.0, 2: 2.0}}, [1, 1.6, 2.2]
    assert [len(tree([Table(odds, spent)], costs)) for spent in (0, 0.5, 2)] == [1, 2, 3]
    assert best_size(nodes_with(1, 0.5, 0.01), costs, spent=2) == 2


def test_a_batch_stops_at_the_first_draft_that_lowers_its_rate():
    trim_together(trees := [nodes_with(1, 0.9, 0.1), nodes_with(1, 0.6)], [1, 2, 2.2, 2.4, 2.6])
    assert list(map(len, trees)) == [2, 2]


def test_a_request_in_a_batch_pays_its_part_of_the_roots_and_all_of_its_drafts():
    assert share_of([4, 5, 6, 7, 9], requests=3) == pytest.approx([2, 3, 5])
    assert len(share_of([4, 5, 6], requests=3)) == len(share_of([4, 5], requests=3)) == 1


def test_a_grammar_adds_its_forced_token_and_cuts_the_others():
    def cut_illegal(node, vocabulary):
        node.proposals = [proposal for proposal in node.proposals if proposal[0] != 1]

    grammar = SimpleNamespace(forced_after=lambda node: [(5, AcceptanceOdds(100))], cut_illegal=cut_illegal)
    assert tokens([Table({0: {1: 50.0}})], [1.0] * 9, depth=1, constraint=grammar) == [0, 5]


def learn(drafters, chosen):
    (root,) = tree(drafters, [1.0])
    calibrate(Round([root], None, [root], [chosen]))
    return {node.token: node.prob for node in tree(drafters, [1.0] * 3, depth=1)}


@pytest.mark.parametrize("others", [{}, {2: 1.0}])
def test_probabilities_move_to_what_is_really_accepted_even_while_decoding_plainly(others):
    drafters, dice = [Table({0: {1: 20.0, 2: 0.05}}), Table({0: others})], random.Random(0)
    probs = [learn(drafters, chosen) for chosen in dice.choices([1, 2, 3], [0.1, 0.6, 0.3], k=1500)]
    for token, expected in ((1, 0.1), (2, 0.6)):
        assert sum(found[token] for found in probs[500:]) / 1000 == pytest.approx(expected, abs=0.04)


def test_odds_start_as_a_few_tokens_experience_and_stay_bounded():
    assert 0.52 < learn([Table({0: {1: 1.0}})], chosen=1)[1] < 0.54
    assert 0.2 < learn([Table({0: {1: 0.25}})], chosen=1)[1] < 0.25
    drafters = [Table({0: {1: 1.0}})]
    assert 0.89 < [learn(drafters, chosen=1)[1] for _ in range(1000)][-1] < 0.92
    assert 0.7 < [learn(drafters, chosen=2)[1] for _ in range(25)][-1] < 0.77
