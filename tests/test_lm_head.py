"""LM heads that score only some tokens in full: in two stages, or with a shortlist."""

from contextlib import closing

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import edgekit
from edgekit.exporters.drafts.shortlist import choose_shortlist
from edgekit.exporters.drafts.vocab_trim import TokenCounts
from edgekit.exporters.quantization.rtn import quantize
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.derived_matrices import planes_of
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import INT4, INT5, INT6, INT8
from edgekit.runtimes.ir.formats import BEST_TILES, HEAD_TILE, WeightFormat
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.weights import as_floats
from support.checkpoints import save_checkpoint
from support.setups import NATIVE

VOCABULARY, TOKENS = 8000, [5, 7000, 3, 299, 4, 6]
NEVER = -1e8
"""A bound on the logits of the tokens that are left out."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_checkpoint(
        tmp_path_factory.mktemp("source"), "llama3", vocab_size=VOCABULARY, num_hidden_layers=4, intermediate_size=1024
    )


@pytest.fixture(scope="module")
def staged(source, tmp_path_factory):
    return edgekit.export(source, tmp_path_factory.mktemp("staged"), warm_seconds=0)


@pytest.fixture(scope="module")
def shortlisted(staged, tmp_path_factory):
    """It lists the 300 lowest ids."""
    (domain := tmp_path_factory.mktemp("text") / "domain.txt").write_text("Go to the dock.")
    return edgekit.export(staged, tmp_path_factory.mktemp("listed"), vocab_from=domain, vocab_size=300, warm_seconds=0)


def opened(name, folder):
    return closing(open_backend(name, Bundle(folder), BackendOptions(64, 2)))


def logits_of(backend, tokens=TOKENS, scores_all=False):
    return backend.extend(TARGET, backend.new_sequence(TARGET), tokens, scores_all)


def test_the_planes_add_up_to_the_head_and_the_upper_is_a_fair_int4():
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    head = quantize(values, WeightFormat(INT8, 64, has_two_stages=True))
    upper, lower = (as_floats(plane[:]) for plane in planes_of(head))
    assert np.array_equal(upper + lower, as_floats(head))
    assert np.std(as_floats(head) - values) < 0.007
    assert np.std(upper - values) < 1.15 * np.std(as_floats(quantize(values, WeightFormat(INT4, 64))) - values)


def test_the_default_spends_no_more_than_the_head_saves(source, staged, tmp_path):
    def export(name, **options):
        bundle = Bundle(edgekit.export(source, tmp_path / name, warm_seconds=0, **options) if options else staged)
        *layers, head = (bundle.weights[name].format for name in bundle.target.matrices)
        return bundle, {each.element for each in layers}, head.has_two_stages

    (default, *mixed), (plain, *uniform) = export("default"), export("plain", head_quant="int8")
    assert mixed == [{INT4, INT5, INT6}, True] and uniform == [{INT4}, False]
    assert 0.98 * plain.step_bytes() < default.step_bytes() <= plain.step_bytes()
    for block in default.target.blocks[1:-1]:
        assert len({default.weights[name].format for name in block.readers}) == 1
    assert export("grouped", group_size=32)[1:] == ({INT4}, True)
    assert export("wide", quant="int6")[1:] == ({INT6}, False)


@pytest.mark.parametrize("name", NATIVE)
def test_two_stages_score_each_row_s_best_tiles_in_full(staged, name):
    with opened(name, staged) as backend:
        found, whole = logits_of(backend), logits_of(backend, scores_all=True)
    is_full = (found == whole).reshape(len(TOKENS), -1, HEAD_TILE).all(axis=2)
    assert is_full.sum(axis=1).tolist() == [BEST_TILES] * len(TOKENS)
    best = np.argsort(-whole, axis=1)[:, :50]
    assert np.array_equal(np.take_along_axis(found, best, 1), np.take_along_axis(whole, best, 1))
    assert 0 < np.abs(found - whole).max() < 0.15 * np.abs(whole).max()


@pytest.mark.parametrize("name", NATIVE)
def test_a_shortlist_also_scores_the_tokens_of_a_row_s_own_history(staged, shortlisted, name):
    with opened(name, staged) as backend:
        whole = logits_of(backend, scores_all=True)
    with opened(name, shortlisted) as backend:
        np.testing.assert_allclose(logits_of(backend, scores_all=True), whole, atol=1e-4)
        found, sequence = logits_of(backend), backend.new_sequence(TARGET)
        scored = [np.flatnonzero(row > NEVER).tolist() for row in found]
        assert scored == [[*range(300)], *[[*range(300), *range(6992, 7008)]] * 5]
        np.testing.assert_allclose(found[found > NEVER], whole[found > NEVER], atol=1e-4)

        backend.extend(TARGET, sequence, TOKENS[:1])
        tree = Segment(sequence, [5000, 7000, 3, 2], [-1, -1, 1, 0], [1, 2])
        assert np.array_equal(backend.run(TARGET, [tree])[0].logits, found[1:3])
        sequence.keep([1, 2])
        assert np.array_equal(backend.extend(TARGET, sequence, TOKENS[3:]), found[3:])
        sequence.rewind(1)
        assert (backend.extend(TARGET, sequence, [9] * 6)[:, 300:] < NEVER).all()


@pytest.mark.parametrize("folder", ["staged", "shortlisted"])
def test_drafts_and_neighbours_do_not_change_the_text(request, folder):
    settings = {"max_tokens": 40, "temperature": 1.5, "seed": 3}
    with edgekit.load(request.getfixturevalue(folder), backend="cpu") as model:
        plain = model.generate(TOKENS * 3, raw=True, draft="none", **settings).token_ids
        assert model.generate(TOKENS * 3, raw=True, **settings).token_ids == plain
        with model.stream("Hi", logit_bias={7: 1.0}, max_tokens=200):
            assert model.generate(TOKENS * 3, raw=True, **settings).token_ids == plain


def test_a_bias_or_a_grammar_reaches_any_token(shortlisted):
    with edgekit.load(shortlisted, backend="cpu") as model:
        assert max(model.generate("Hi", max_tokens=30, temperature=5, seed=0).token_ids) < 300
        assert model.generate("Hi", max_tokens=3, logit_bias={6000: 100}).token_ids == [6000] * 3
        listed, bound = (model.generate("Hi", max_tokens=1, logprobs=20, **more) for more in ({}, {"regex": "a+"}))
    assert max(listed.logprobs[0]) < 300 <= max(bound.logprobs[0])


def test_the_shortlist_is_filled_with_common_tokens_and_judged_on_held_out_text(caplog):
    words = ["a", "<0x41>", *(f"w{number}" for number in range(2, 80))]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    counts, text = TokenCounts(80, []), " ".join(["w20 w21"] * 8 + ["w20 w21 w70 w50"])
    counts.add_text(np.array([70, 70, 71, 72, 72]))
    assert choose_shortlist(tokenizer, [text], 8, [79], counts).tolist() == [0, 1, 20, 21, 50, 70, 72, 79]
    assert "keeps 8 of its 80 tokens, which cover 75.0% of held-out text" in caplog.text
    assert len(choose_shortlist(tokenizer, [text], None, [79], counts)) == 10
    assert len(choose_shortlist(tokenizer, [text], 2, [79], counts)) == 7 and "more than vocab_size" in caplog.text


def test_a_size_needs_a_text_and_a_head_is_trimmed_once(staged, shortlisted, tmp_path):
    (domain := tmp_path / "domain.txt").write_text("abc")
    with pytest.raises(edgekit.InputError, match="Name its text with --vocab-from"):
        edgekit.export(staged, tmp_path / "out", vocab_size=300)
    with pytest.raises(edgekit.InputError, match="already trimmed"):
        edgekit.export(shortlisted, tmp_path / "out", vocab_from=domain)
    assert Bundle(shortlisted).step_bytes() < 0.8 * Bundle(staged).step_bytes()
