"""A grammar that overspends its time leaves the shared step. The tests set the time that it seems to take."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import edgekit
from edgekit.runtimes import request_builder
from edgekit.runtimes.decoding import grammar_constraint, request
from edgekit.runtimes.decoding.grammar_constraint import GrammarConstraint
from support.drafting import use_drafter

AMBIGUOUS = "start: s\ns: s s | s s s | /[a-z]/"
WORD = {"type": "string", "maxLength": 6}
SCHEMA = {"type": "object", "properties": {"family_name": WORD, "town": WORD}, "additionalProperties": False}
SCHEMA["required"] = [*SCHEMA["properties"]]


def take_seconds(monkeypatch, *seconds):
    monkeypatch.setattr(grammar_constraint, "thread_time", itertools.accumulate(itertools.cycle(seconds)).__next__)


@pytest.mark.parametrize("option", [{"grammar": AMBIGUOUS, "max_tokens": 20}, {"json_schema": SCHEMA}, {"regex": "a"}])
def test_the_answer_is_the_same_however_slow_the_grammar_is_or_becomes(model, monkeypatch, option):
    use_drafter(model)
    threads, advance, results = [], GrammarConstraint.advance, []

    def recording(constraint, token):
        threads[-1].add(threading.current_thread().name)
        advance(constraint, token)

    monkeypatch.setattr(GrammarConstraint, "advance", recording)
    for seconds in ([0], [1], [0] * 22 + [0.03], [0] * 6 + [0.01]):
        take_seconds(monkeypatch, *seconds)
        threads.append(set())
        results.append(model.generate("Hi", temperature=1, seed=3, logprobs=1, **option))
    assert all((each.token_ids, each.logprobs) == (results[0].token_ids, results[0].logprobs) for each in results)
    assert {(each.text, each.finish_reason) for each in results} == {(results[0].text, results[0].finish_reason)}
    assert threads[:2] == [{"edgekit"}, {"edgekit-grammar"}] and results[1].stats.drafted_tokens == 0


def test_a_grammar_that_was_slow_once_gets_its_drafts_back(model, monkeypatch):
    use_drafter(model)
    monkeypatch.setattr(grammar_constraint, "thread_time", itertools.chain([0], itertools.repeat(0.03)).__next__)
    assert 0 < model.generate("Hi", regex="abcdefghijklmnopqrst").stats.accepted_tokens < 17


@pytest.mark.parametrize("ending", ["cancelled", "timeout", "closed", "cannot be followed"])
def test_others_go_on_while_a_mask_is_computed_and_its_request_can_end(model, monkeypatch, ending):
    expected, entered, released, now = model.generate("b", max_tokens=9).text, threading.Event(), threading.Event(), [1]
    take_seconds(monkeypatch, 1)
    for module in (request_builder, request):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    stream = model.stream("Hi", grammar=AMBIGUOUS, timeout=5)

    def slow_check(*_):
        entered.set()
        released.wait(900)
        if ending == "cannot be followed":
            raise edgekit.InputError(ending)

    monkeypatch.setattr(grammar_constraint, "check_matcher", slow_check)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        assert entered.wait(900) and model.generate("b", max_tokens=9).text == expected and not reading.done()
        {"cancelled": stream.cancel, "timeout": lambda: now.insert(0, 9), "closed": model.close}.get(ending, list)()
        released.set()
    if ending in ("cancelled", "timeout"):
        assert (stream.result.finish_reason, len(reading.result())) == (ending, 1)
    else:
        assert isinstance(reading.exception(), edgekit.InputError) and ending in str(reading.exception())
