"""A drafter's cache goes with the target's into the prefix cache and into a file."""

import pytest

import edgekit
from support.drafting import ask_always, record_guesses

FIRST, SECOND = "One long opening. " * 14, "Another text entirely. " * 10


@pytest.mark.parametrize("kind", ["eagle3-safeailab", "dflash", "draft-model"])
@pytest.mark.parametrize("route", ["memory", "file"])
def test_it_guesses_as_it_would_have_without_running_the_prefix_again(drafted, tmp_path, monkeypatch, kind, route):
    def answer(model):
        guesses.clear()
        result = model.generate(FIRST + "Go on", raw=True, max_tokens=6)
        return result, list(guesses)

    guesses = record_guesses(monkeypatch)
    with edgekit.load(drafted(kind), backend="cpu") as model:
        ask_always(model, 4)
        expected, cold = answer(model)
        model.save_prefix(tmp_path / "prefix", FIRST, raw=True)
    with edgekit.load(drafted(kind), backend="cpu", prefix_cache="20MB") as model:
        (drafter,) = ask_always(model, 4)
        if route == "file":
            model.load_prefix(tmp_path / "prefix")
        for text in (FIRST, SECOND) if route == "memory" else ():
            model.generate(text, raw=True, max_tokens=6)
        rows, run = [], drafter._run
        monkeypatch.setattr(drafter, "_run", lambda graph, part: rows.append(len(part.tokens)) or run(graph, part))
        result, warm = answer(model)
    assert (result.token_ids, warm[0]) == (expected.token_ids, cold[0])
    assert result.stats.cached_tokens > 240 and max(rows) < 20
