"""Networks are asked where they pay. A clock that charges a fixed time for each run stands in for the device."""

import pytest

import edgekit
from edgekit.profiles.profile import Profile
from edgekit.runtimes.bundle.graph import TARGET
from edgekit.runtimes.decoding import engine
from edgekit.runtimes.decoding.planner import Planner
from edgekit.runtimes.drafters import network
from edgekit.runtimes.drafters.account import Account


@pytest.fixture
def decode(deep_bundles, tmp_path, monkeypatch):
    """Gives the speed in plain steps, and the drafter, when one of its runs takes `cost` steps."""

    def run(source, cost):
        folder = edgekit.export(deep_bundles("fp32"), tmp_path / "out", draft=source, warm_seconds=0)
        with edgekit.load(folder, backend="cpu") as model:
            session, clock = model._session, [0.0]
            backend, real_run, (name,) = session.backend, session.backend._run, session.bundle.drafts

            def timed_run(graph, segments):
                busy, scores, seconds = (
                    backend.busy_seconds,
                    real_run(graph, segments),
                    1.0 if graph == TARGET else cost,
                )
                backend.busy_seconds, clock[0] = busy + seconds, clock[0] + seconds
                return scores

            monkeypatch.setattr(backend, "_run", timed_run)
            for module in (engine, network):
                monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
            times = [1.0] * 8
            planner = Planner(Profile("", "", "", 1, "", 1.0, list(range(1, 9)), times, 512, times))
            (drafter,) = session.drafters(name, remember=True)
            session.engine._planner = drafter._planner = planner
            drafter.account = Account(0.5, cost, cost, 0)
            return model.generate("Hi", raw=True, max_tokens=500, draft=name).stats.tokens_per_second, drafter

    return run


def test_a_useless_head_rests_and_is_still_tried_now_and_then(decode, heads):
    speed, drafter = decode(heads("medusa")[0], 0.3)
    assert speed > 0.96
    assert 10 < drafter.account.tries[0] < 80


def test_a_cheap_and_good_drafter_goes_deep(decode, deep_checkpoint):
    speed, drafter = decode(deep_checkpoint, 0.02)
    assert speed > 3 and len(drafter.account.tries) >= 5


def test_a_good_drafter_that_costs_more_than_a_step_rests(decode, deep_checkpoint):
    speed, _ = decode(deep_checkpoint, 1.5)
    assert speed > 0.97


def test_a_level_is_drafted_only_if_its_nodes_are_likely_enough():
    account = Account(0.5, 0.1, 0.1, 0)
    assert [account.is_worth(stake, False, 0, rate=1.5) for stake in (0.9, 0.35, 0.25)] == [True, True, False]


def test_a_long_catching_up_counts_against_a_drafter():
    account = Account(0.5, 0.2, 0.2, 0.02)
    assert [account.is_worth(1, True, backlog, rate=1) for backlog in (2, 100, 2000)] == [True, True, False]
