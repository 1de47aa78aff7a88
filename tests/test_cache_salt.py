"""Requests with different salts share nothing that they cached or learnt."""

import random

import pytest

import edgekit
from edgekit.runtimes.drafters import scopes
from support.drafting import use_drafter

SECRET = "My door code is 7294. " * 9
OPTIONS = {"raw": True, "max_tokens": 40, "temperature": 1, "seed": 1}


def cached(model, text, salt):
    return model.generate(text, raw=True, max_tokens=1, cache_salt=salt).stats.cached_tokens


@pytest.mark.parametrize("other", ["bob", "", None])
def test_neither_a_cache_nor_a_running_request_nor_a_copy_serves_another_salt(bundles, other):
    with edgekit.load(bundles("llama3"), prefix_cache="10MB") as model:
        assert [cached(model, SECRET, salt) for salt in ("alice", "alice", other)] == [0, len(SECRET) - 1, 0]
        running = model.stream(SECRET, raw=True, cache_salt="alice")
        next(running)
        assert running._request.stats.cached_tokens == len(SECRET) - 1 and cached(model, SECRET, "carol") == 0
        running.cancel()
        model.logits(model._session.codec.encode_raw("Other words"))
        assert cached(model, "Other words", "alice") == cached(model, "Other words", "carol") == 0


def test_what_a_salt_finds_is_what_it_would_find_alone(bundles):
    """So not even the copies that are kept or dropped depend on the others' texts."""
    draw = random.Random(0)
    steps = [(draw.choice("ab"), "".join(draw.choice("xy") * 70 for _ in range(draw.randint(1, 4)))) for _ in range(60)]

    def hits_of_a(change):
        with edgekit.load(bundles("llama3"), prefix_cache="100MB") as model:
            hits = [cached(model, text if salt == "a" else change(text), salt) for salt, text in steps]
        return [count for count, (salt, _) in zip(hits, steps, strict=True) if salt == "a"]

    assert (hits := hits_of_a(str)) == hits_of_a(str.upper) and sum(map(bool, hits)) > 15


def test_drafters_learn_for_one_salt_alone(model):
    use_drafter(model)
    first, again, other, unsalted = (model.generate("Hi", cache_salt=salt, **OPTIONS) for salt in ("a", "a", "b", None))
    assert first.token_ids == again.token_ids == other.token_ids
    assert first.stats.rounds == other.stats.rounds == unsalted.stats.rounds > 2 * again.stats.rounds


def test_a_loaded_prefix_serves_every_salt_but_not_what_follows_it(model, tmp_path):
    model.save_prefix(tmp_path / "rules", "Rules. ", raw=True)
    model.load_prefix(tmp_path / "rules")
    assert [cached(model, f"Rules. {SECRET}", salt) for salt in ("a", "b", None)] == [len("Rules. ")] * 3


def test_memory_is_bounded_and_the_salt_used_longest_ago_makes_room(model, monkeypatch):
    monkeypatch.setattr(scopes, "MOST_SCOPES", 5)
    known = model._session._scoped_drafters
    regular = model.stream("Hi", cache_salt="regular")._request.drafters
    for number in range(20):
        cached(model, SECRET, str(number))
        assert model.stream("Hi", cache_salt="regular")._request.drafters == regular
    assert len(known._by_scope) == 5
    monkeypatch.setattr(scopes, "MOST_BYTES", most := known._learnt_bytes() // 2)
    model.stream("Hi", cache_salt="new")
    assert 0 < known._learnt_bytes() <= most


def test_a_salt_must_be_text(model):
    with pytest.raises(edgekit.InputError, match="cache_salt must be a string"):
        model.generate("Hi", cache_salt=7)
