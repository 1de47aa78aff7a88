"""The cost model of a round, fed with made-up times."""

import pytest

from edgekit.profiles.profile import Profile
from edgekit.runtimes.decoding.planner import FixedPlanner, Planner

SECONDS = [2.0, 2.2, 2.4, 2.6, 4.0, 5.0, 6.0, 8.0]


def planner_for(seconds=SECONDS, at_context=None):
    sizes = list(range(1, len(seconds) + 1))
    return Planner(Profile("", "", "", 1, "", 1.0, sizes, seconds, 1000, at_context or seconds))


def run(planner, rounds, size, slowdown=1.0, other_seconds=0.0):
    """Gives the costs after each round, as multiples of the profile's."""
    seen = []
    for _ in range(rounds):
        planner.observe(size, 0, slowdown * SECONDS[size - 1], other_seconds)
        seen.append([cost / seconds for cost, seconds in zip(planner.costs(0), SECONDS, strict=True)])
    return seen


def test_it_starts_from_the_profile_at_the_text_s_length():
    planner = planner_for([2.0, 3.0], at_context=[4.0, 7.0])
    for context in (0, 500, 1000, 3000):
        assert planner.costs(context) == pytest.approx([2 + context / 500, 3 + context / 250], rel=0.05)


def expert_planner():
    """A plain step reads 10 experts. Each costs 0.1, and all else 1."""
    read = [10, 18, 24, 28]
    seconds = [1 + 0.1 * count for count in read]
    return Planner(Profile("", "", "", 1, "", 1.0, [1, 2, 3, 4], seconds, 1000, seconds, {}, {}, read, 0.1))


def test_the_routing_of_one_size_prices_the_others():
    planner = expert_planner()
    assert planner.costs(0) == pytest.approx([2.0, 2.8, 3.4, 3.8])
    for _ in range(129):
        planner.observe(2, 0, 2.4, 0.0, experts_read=14)  # half as many new experts as in the profile
    assert planner.costs(0) == pytest.approx([2.0, 2.4, 2.7, 2.9], rel=0.01)


def test_a_tree_that_reads_many_experts_is_not_mistaken_for_a_slow_device():
    planner = expert_planner()
    planner.observe(4, 0, 5.0, 0.0, experts_read=40)
    assert planner._slowdowns == pytest.approx([1, 1, 1])


def test_a_long_context_is_not_mistaken_for_a_slow_device():
    planner = planner_for([2.0], at_context=[4.0])
    for _ in range(50):
        planner.observe(1, 1000, 4.0, 0.0)
    assert planner.costs(1000) == pytest.approx([4], rel=0.01) and planner.costs(0) == pytest.approx([2], rel=0.05)


@pytest.mark.parametrize("slowdown", [0.5, 2.0])
@pytest.mark.parametrize("group", [[1], [2], [3, 4], [5, 6, 7, 8]])
def test_a_change_of_speed_corrects_the_sizes_near_the_one_that_was_timed(group, slowdown):
    expected = [slowdown if size in group else 1 for size in range(1, 9)]
    assert run(planner_for(), 42, group[-1], slowdown)[-1] == pytest.approx(expected, rel=0.01)


def test_costs_are_reused_for_a_few_rounds_and_no_more():
    planner, lists = planner_for(), []
    for _ in range(48):
        run(planner, 1, 1)
        lists.append(planner.costs(0))
    assert 6 <= len(set(map(id, lists))) <= 9


def test_sizes_that_looked_slow_are_tried_again_in_one_round_of_24():
    planner = planner_for()
    run(planner, 48, 8, slowdown=3)
    seen = run(planner, 60, 1)
    assert [index + 1 for index, costs in enumerate(seen) if costs[7] < 2.9] == [24, 48]
    assert seen[23] == pytest.approx([1] * 8)


@pytest.mark.parametrize(("slowdown", "least", "most"), [(0.4, 0.399, 0.401), (2, 1.5, 1.9), (1000, 2, 3)])
def test_a_size_that_was_not_timed_of_late_is_corrected_at_once(slowdown, least, most):
    planner = planner_for()
    run(planner, 13, 1)
    assert least < run(planner, 1, 8, slowdown)[0][7] < most


def test_a_stall_moves_a_size_in_use_only_a_little():
    planner = planner_for()
    run(planner, 32, 4)
    assert 1.1 < run(planner, 1, 4, slowdown=1000)[0][3] < 1.31


def test_host_time_is_split_between_the_round_and_its_drafted_nodes():
    planner = planner_for()
    for _ in range(65):
        run(planner, 1, 1, other_seconds=0.5)
        run(planner, 1, 4, other_seconds=0.5 + 3 * 0.25)
    assert planner.costs(0) == pytest.approx(
        [each + 0.5 + 0.25 * drafted for drafted, each in enumerate(SECONDS)], rel=0.01
    )


def test_a_node_never_seems_to_save_host_time():
    planner = planner_for()
    run(planner, 60, 1, other_seconds=1.0)
    run(planner, 30, 4)
    assert planner.costs(0) == pytest.approx([seconds + 1 for seconds in SECONDS], rel=0.01)


@pytest.mark.parametrize(("size", "most"), [(1, 1.15), (4, 1.85)])
def test_a_stall_in_python_moves_the_costs_only_a_little(size, most):
    assert 1.05 < run(planner_for(), 1, size, other_seconds=1000)[0][size - 1] < most


def test_the_host_time_of_nodes_fades_while_decoding_plainly():
    planner = planner_for()
    assert run(planner, 30, 2, other_seconds=2.2)[-1][1] == pytest.approx(2, rel=0.05)
    seen = run(planner, 1000, 1)
    assert seen[50][1] > 1.8 and seen[-1][1] < 1.1


def test_the_rate_follows_recent_rounds_and_survives_a_stall():
    planner = planner_for()
    assert 1 / 2.0 <= planner.rate <= 1.5 / 2.0
    for _ in range(100):
        planner.observe_rate(3, 0.5)
    assert planner.rate == pytest.approx(6, rel=0.03)
    planner.observe_rate(3, 1000)
    assert 5 < planner.rate < 5.5
    planner.observe_rate(23, 0.5)
    assert 6.5 < planner.rate < 7.5


def test_a_node_s_price_is_its_time_in_a_small_tree_at_the_recent_rate():
    for seconds, price in ((SECONDS, 0.1), ([2.0, 3.0], 0.5), ([2.0], 1)):
        planner = planner_for(seconds)
        planner.rate = 0.5
        assert planner.node_price(0) == pytest.approx(price)


def test_a_draft_graph_is_predicted_from_its_share_of_the_weights():
    run_seconds, row_seconds = planner_for().predict(0.25)
    assert 0.5 < run_seconds < 0.501 and row_seconds == pytest.approx(0.25)


def test_a_fixed_planner_makes_nodes_and_drafters_free_whatever_it_sees():
    planner = FixedPlanner(5)
    for _ in range(10):
        planner.observe(5, 0, 100.0, 100.0)
        planner.observe_rate(3, 1.0)
    assert len(planner.costs(0)) == 5 and len(set(planner.costs(0))) == 1
    assert planner.rate == planner.node_price(0) == 0
