"""The suite that every network drafter passes on every backend. A wrong one would still give the right text."""

import numpy as np
import pytest

import edgekit
from edgekit.runtimes.drafters import hidden_states
from support.draft_checks import PROMPT, assert_matches, skipping_reference
from support.draft_fixtures import KINDS
from support.drafting import ScriptedDrafter, ask_always, record_guesses


def reference_for(model, kind, heads, oracle):
    (spec,) = model._session.bundle.drafts.values()
    return heads(kind)[1] or skipping_reference(oracle, spec.facts["skips"])


@pytest.mark.parametrize("kind", KINDS)
def test_guesses_match_the_reference_and_the_text_is_plain(
    drafted, heads, deep_oracle, backend, finest, kind, monkeypatch
):
    with edgekit.load(drafted(kind, finest), backend=backend) as model:
        plain = model.generate(PROMPT, raw=True, max_tokens=14, draft="none", remember=False)
        ask_always(model, 8, ScriptedDrafter(plain.token_ids, depth=2, error_rate=0.3, decoys=1))
        guesses = record_guesses(monkeypatch)
        result = model.generate(PROMPT, raw=True, max_tokens=14)
        reference = reference_for(model, kind, heads, deep_oracle)
    assert result.token_ids == plain.token_ids
    assert 0 < result.stats.accepted_tokens < result.stats.drafted_tokens
    shallow = [guess for guess in guesses if len(guess[1]) < 3]
    assert_matches(shallow, reference, 0.2 if finest == "fp16" else 2e-3)


@pytest.mark.parametrize(
    "kind", ["eagle3-specforge", "medusa", "hydra++", "dflash", "dspark", "assistant", "draft-model", "swift"]
)
def test_guesses_survive_long_prompts_sitting_out_and_a_reused_cache(drafted, heads, deep_oracle, kind, monkeypatch):
    """All go far past the 16 positions that the heads declare."""
    monkeypatch.setattr(hidden_states, "_SPARE_ROWS", 10)
    guesses, long = record_guesses(monkeypatch), PROMPT * 12
    with edgekit.load(drafted(kind), backend="cpu") as model:
        (drafter,) = ask_always(model, 2)
        reference, is_worth, dice = (
            reference_for(model, kind, heads, deep_oracle),
            drafter._cost.should_run,
            np.random.default_rng(0),
        )
        for length in (63, 64, 65, 192, 100):
            assert (
                model.generate(long[:length], raw=True, max_tokens=3).stats.cached_tokens >= min(length, 64) - 3
                or length == 63
            )
        model.generate(long[:50] + "x" * 90, raw=True, max_tokens=3, draft="none")
        model.generate(long[:50] + "x" * 91, raw=True, max_tokens=3)
        model.logits([5] * 70)
        model.generate(long[:80], raw=True, max_tokens=3)
        drafter._cost.should_run = lambda *terms: dice.random() < 0.05 and is_worth(*terms)
        model.generate(long[:70], raw=True, max_tokens=200)
    assert len({len(text) for text, *_ in guesses}) > 15
    assert_matches([guess for guess in guesses if not guess[1]], reference, 2e-3, depths=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_int4_text_is_plain_up_to_the_end_of_the_context(drafted, kind, temperature):
    with edgekit.load(drafted(kind, "int4"), backend="cpu", context=64) as model:
        plain = model.generate(PROMPT, raw=True, draft="none", temperature=temperature, seed=1)
        ask_always(model, 16)
        result = model.generate(PROMPT, raw=True, temperature=temperature, seed=1)
    assert result.token_ids == plain.token_ids
    assert result.stats.drafted_tokens > 20


@pytest.mark.parametrize(("temperature", "floor"), [(0, 0.99), (1.0, 0.9)])
def test_the_target_as_its_own_draft_is_right_because_it_shares_the_noise(
    deep_bundles, deep_checkpoint, tmp_path, temperature, floor
):
    with edgekit.load(
        edgekit.export(deep_bundles("fp32"), tmp_path / "out", draft=deep_checkpoint, warm_seconds=0)
    ) as model:
        (drafter,) = ask_always(model, 4)
        model.generate(PROMPT, raw=True, max_tokens=150, temperature=temperature, top_k=8, seed=3)
    assert drafter.hits.total() >= floor * drafter.tries.total() > 100


def test_several_drafters_share_a_bundle_and_a_tree(deep_bundles, heads, deep_oracle, tmp_path, monkeypatch):
    kinds = {"eagle3": "eagle3-specforge", "dflash": "dflash", "eagle3-2": "eagle3-safeailab", "hydra": "hydra"}
    folders = [heads(kind)[0] for kind in kinds.values()]
    first = edgekit.export(deep_bundles("fp32"), tmp_path / "first", draft=folders[:2], warm_seconds=0)
    with edgekit.load(
        edgekit.export(first, tmp_path / "second", draft=[*folders[2:], "swift", "swift:0.2"], warm_seconds=0)
    ) as model:
        plain = model.generate(PROMPT, raw=True, max_tokens=8, draft="none").token_ids
        with pytest.raises(edgekit.InputError, match=r"suffix, recycling, .*eagle3-2"):
            model.generate(PROMPT, draft="medusa")
        assert (
            model.generate(PROMPT, raw=True, max_tokens=8, draft="suffix, eagle3-2", remember=False).token_ids == plain
        )
        ask_always(model, 8)
        guesses = {name: record_guesses(monkeypatch, name) for name in kinds}
        assert model.generate(PROMPT, raw=True, max_tokens=8).token_ids == plain
    for name, kind in kinds.items():
        assert_matches([guess for guess in guesses[name] if len(guess[1]) < 2], heads(kind)[1], 2e-3, depths=2)


@pytest.mark.cuda
def test_hidden_states_stay_on_the_gpu(drafted, monkeypatch):
    with edgekit.load(drafted("eagle3-specforge", "int4"), backend="cuda") as model:
        (drafter,) = ask_always(model, 8)
        monkeypatch.delattr("edgekit.runtimes.backends.cuda.device.Device.download")
        model.generate(PROMPT, raw=True, max_tokens=5)
    assert drafter.tries
