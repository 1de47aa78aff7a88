"""Trimmed heads, the corpus, and what an export measures."""

import json
import logging
import os

import numpy as np
import pytest

import edgekit
from edgekit.exporters.drafts import suffix_corpus, swift
from edgekit.exporters.drafts.vocab_trim import TokenCounts
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.drafters.contract import Node, recent_tokens
from edgekit.runtimes.sampling.params import SamplingParams
from edgekit.runtimes.validation.reference_logits import log_softmax
from support.checkpoints import VOCABULARY, byte_tokenizer, edit_tensors, save_checkpoint
from support.counting import count_steps
from support.draft_heads import KEPT
from support.drafting import ask_always, record_guesses

TEXT = "Pack my box with five dozen jugs. "
SPECIAL = {256, 257}


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "log.txt").write_text(f"{TEXT}\n" * 4000)
    return tmp_path / "log.txt"


@pytest.fixture
def counted_time(monkeypatch):
    count_steps(monkeypatch, 0.004)


@pytest.mark.parametrize(
    "kind", ["eagle", "eagle3-specforge", "medusa", "medusa-2", "hydra", "dflash", "dspark", "draft-model"]
)
def test_a_trimmed_head_keeps_the_commonest_and_the_special_tokens(
    drafted, heads, text_file, tmp_path, kind, caplog, monkeypatch
):
    with caplog.at_level(logging.INFO, "edgekit"):
        folder = edgekit.export(drafted(kind), tmp_path / "out", draft_vocab=32, draft_corpus=text_file, warm_seconds=0)
    bundle = Bundle(folder)
    (spec,) = bundle.drafts.values()
    ids, had = bundle.draft_vocabulary(spec), set(KEPT.tolist() if "eagle3" in kind else range(VOCABULARY))
    assert len(ids) == 32
    assert (set(byte_tokenizer().encode(TEXT).ids) | SPECIAL) & had <= set(ids) <= had
    assert (spec.facts["coverage"] == 1) == ("eagle3" not in kind)
    assert f"keeps 32 of its {len(had)} tokens. They cover" in caplog.text

    guesses = record_guesses(monkeypatch)
    with edgekit.load(folder) as model, edgekit.load(drafted(kind)) as untrimmed:
        assert np.array_equal(model.logits([1, 2, 3]), untrimmed.logits([1, 2, 3]))
        ask_always(model, 3)
        model.generate("Hi", max_tokens=4)
    assert guesses
    for text, path, tokens, probs in guesses:
        expected = dict(zip(ids, log_softmax(heads(kind)[1](text, path)[ids]), strict=True))
        np.testing.assert_allclose(np.log(probs), [expected[token] for token in tokens], atol=2e-3)


@pytest.mark.parametrize("size", [16, 64])
def test_a_selector_chooses_among_the_tokens_that_are_kept(drafted, text_file, tmp_path, size, monkeypatch):
    folder = edgekit.export(
        drafted("dflash2"), tmp_path / "out", draft_vocab=size, draft_corpus=text_file, warm_seconds=0
    )
    guesses, bundle = record_guesses(monkeypatch), Bundle(folder)
    with edgekit.load(folder) as model:
        ask_always(model, 3)
        model.generate("Hi", max_tokens=4)
    proposed = {token for _, _, tokens, _ in guesses for token in tokens}
    assert proposed and proposed <= set(bundle.draft_vocabulary(bundle.drafts["dflash2"]))


def test_coverage_is_measured_on_text_that_the_choice_has_not_seen():
    counts = TokenCounts(100, [99])
    for token in (10, 10, 20, 10, 30):
        counts.add_text(np.array([token, 40]))
    assert counts.commonest(3).tolist() == [10, 40, 99]
    assert counts.coverage(5) == 0.5


def test_auto_trims_to_what_the_model_writes_and_acceptance_is_reported(tmp_path, caplog, counted_time):
    checkpoint = save_checkpoint(tmp_path / "in", "llama", vocab_size=6000, tie_word_embeddings=False)
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.INFO, "edgekit"):
        patch.setattr(TokenCounts, "coverage", lambda self, size, among=None: 0.99 if size >= 2048 else 0.3)
        bundle = Bundle(
            edgekit.export(
                checkpoint, tmp_path / "out", quant="int8", draft=checkpoint, draft_vocab="auto", warm_seconds=1
            )
        )
    spec = bundle.drafts["draft-model"]
    assert len(bundle.draft_vocabulary(spec)) == 2048
    assert 0.1 < spec.facts["acceptance"][0] < 0.8  # it is right where it has kept the token
    assert "draft-model guesses right, by depth" in caplog.text


def test_the_search_finds_the_sublayers_that_do_nothing(tmp_path, monkeypatch, counted_time):
    checkpoint = save_checkpoint(tmp_path / "in", "llama", num_hidden_layers=3)
    edit_tensors(
        checkpoint, lambda t: [t[f"model.layers.{n}_proj.weight"].fill(0) for n in ("0.mlp.down", "2.self_attn.o")]
    )
    base = edgekit.export(checkpoint, tmp_path / "base", warm_seconds=0)
    for name, seconds in (("by-turning", 0), ("by-search", 0.7)):
        spec = Bundle(edgekit.export(base, tmp_path / name, draft="swift:0.34", warm_seconds=seconds)).drafts["swift"]
        assert spec.facts["skips"] == ["mlp 0", "attention 2"]
        monkeypatch.setattr(swift, "_most_redundant_first", lambda *_: [0, 2, 1, 4, 3, 5])
    assert spec.facts["acceptance"][0] > 0.95


def test_every_backend_keeps_the_logits_of_a_trimmed_target_s_tokens(tmp_path, backend, caplog):
    checkpoint = save_checkpoint(tmp_path / "in", "llama", vocab_size=400)
    (tmp_path / "domain.txt").write_text(TEXT)
    whole = edgekit.export(checkpoint, tmp_path / "whole", warm_seconds=0)
    trimmed = edgekit.export(
        whole, tmp_path / "trimmed", vocab_from=tmp_path / "domain.txt", draft="swift", warm_seconds=0
    )
    assert "keeps 258 of its 400 tokens" in caplog.text and "This changes the model's text." in caplog.text
    with edgekit.load(whole, backend=backend) as before, edgekit.load(trimmed, backend=backend) as after:
        np.testing.assert_allclose(after.logits([1, 399, 3])[:, :258], before.logits([1, 399, 3])[:, :258], atol=1e-5)
        assert after.generate("Hi", max_tokens=9).text == after.generate("Hi", max_tokens=9, draft="swift").text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_corpus_of_json_lines_seeds_the_suffix_drafter(bundles, tmp_path, encoding):
    lines = [json.dumps({"id": 1, "messages": [{"content": "line one\nzebra é"}]}), "{not json", ""]
    (tmp_path / "log").write_text("\r\n".join(lines), encoding=encoding)
    folder = edgekit.export(bundles("llama"), tmp_path / "out", draft_corpus=tmp_path / "log", draft_corpus_all=True)
    with edgekit.load(folder) as model:
        (drafter,) = model._session.drafters("suffix", remember=False)
        drafter.begin(sequence := model._session.backend.new_sequence("target"), [], SamplingParams(), None)
    for text in ("one\nzebra", "zebra é", "{not json"):
        *before, last = byte_tokenizer().encode(text).ids
        assert [token for token, _ in drafter.expand(sequence, [Node(recent_tokens(before))])[0]] == [last]


def test_a_corpus_from_a_pipe_is_read_whole(bundles, tmp_path):
    (tmp_path / "log").write_text(text := f"{TEXT}\n" * 2)
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    sources = {"piped": f"/dev/fd/{reading}", "stored": tmp_path / "log"}
    folders = [edgekit.export(bundles("llama"), tmp_path / name, draft_corpus=path) for name, path in sources.items()]
    os.close(reading)
    assert len({(folder / "corpus.safetensors").read_bytes() for folder in folders}) == 1


def test_a_model_too_large_to_run_here_still_gets_its_drafters(deep_bundles, heads, tmp_path, monkeypatch, caplog):
    base = deep_bundles("int4")
    monkeypatch.setattr("edgekit.runtimes.backends.memory.available_memory", lambda: 10**6)
    assert list(Bundle(edgekit.export(base, tmp_path / "out", draft=[heads("eagle")[0], "swift"])).drafts) == [
        "eagle",
        "swift",
    ]
    assert "will not be measured. The model needs" in caplog.text


def test_a_head_that_is_nearly_always_wrong_is_remarked_on(deep_bundles, heads, tmp_path, caplog, counted_time):
    edgekit.export(deep_bundles("int4"), tmp_path / "out", draft=heads("eagle3-specforge")[0], warm_seconds=2)
    assert (
        "eagle3 is nearly always wrong. Is it for this model? It was read as eagle3, reads_layers [1, 3, 7]"
        in caplog.text
    )


def test_the_corpus_index_is_bounded_and_keeps_what_recurs(monkeypatch):
    monkeypatch.setattr(suffix_corpus, "MAX_INDEXED", 1000)
    monkeypatch.setattr(suffix_corpus, "MAX_STORED", 50)
    index = suffix_corpus.CorpusIndex()
    for record in range(2):
        index.add([1, 2, 3] * 5, record)
    for record in range(2, 200):
        index.add(list(range(record // 2 * 50, record // 2 * 50 + 50)), record)
    assert max(len(index._followers), len(index._first_records)) <= 1006
    arrays = index.arrays()
    assert len(arrays["suffixes"]) == 50
    assert arrays["followers"][arrays["suffixes"].tolist().index([1, 2, *[-1] * 6])].tolist() == [3] * 5 + [-1]


@pytest.mark.parametrize("is_json", [False, True])
def test_what_only_one_record_holds_stays_out_unless_all_is_asked_for(drafted, tmp_path, is_json):
    lines = [f"User {number} lost a password." for number in range(30)]
    lines[12] = "My password is XQZ, I repeat, XQZ."
    (tmp_path / "log").write_text("\n".join(json.dumps({"a": x, "b": x}) if is_json else x for x in lines))
    secret, common = (set(byte_tokenizer().encode(text).ids) for text in ("XQZ", "lost"))
    for keeps_all in (False, True):
        options = {
            "draft_corpus": tmp_path / "log",
            "draft_corpus_all": keeps_all,
            "draft_vocab": 40,
            "warm_seconds": 0,
        }
        bundle = Bundle(edgekit.export(drafted("eagle"), tmp_path / str(keeps_all), **options))
        in_corpus = np.concatenate([table.ravel() for table in bundle.read_arrays("corpus.safetensors").values()])
        for tokens in (set(in_corpus.tolist()), set(bundle.draft_vocabulary(bundle.drafts["eagle"]))):
            assert common <= tokens and secret & tokens == (secret if keeps_all else set())


def test_a_corpus_of_one_record_is_remarked_on_and_the_bundle_runs(bundles, tmp_path, caplog):
    (tmp_path / "log").write_text(TEXT * 9)
    with edgekit.load(edgekit.export(bundles("llama"), tmp_path / "out", draft_corpus=tmp_path / "log")) as model:
        assert model.generate(TEXT, max_tokens=5).token_ids and "Nothing recurs" in caplog.text
    with pytest.raises(edgekit.InputError, match="applies to a corpus"):
        edgekit.export(bundles("llama"), tmp_path / "other", draft="swift", draft_corpus_all=True)


def test_a_drafter_beside_two_bit_layers_gets_four(drafted):
    bundle = Bundle(drafted("medusa", "int2"))
    assert {
        each.format.bits for name, each in bundle.weights.items() if "medusa/" in name and len(each.shape) == 2
    } == {4}
