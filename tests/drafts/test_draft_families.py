"""Drafters and trainers on hybrids and on Gemma 4, and those families as draft models."""

import shutil

import numpy as np
import pytest
import torch
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

import edgekit
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.model import Model
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import TARGET
from support.checkpoints import edit_json, edit_tensors, load_oracle, random_tokens, save_checkpoint
from support.counting import LEAST
from support.draft_checks import PROMPT, assert_drafts_like, assert_matches, skipping_reference
from support.draft_heads import LAYERS, save_head
from support.drafting import ask_always, record_guesses
from support.native_drafters import save_assistant

QUICK = {"warm_seconds": 0, "progress": False}
DEEP = {
    "qwen3.5": {"layer_types": ["linear_attention", "full_attention"] * (LAYERS // 2)},
    "gemma4": {"layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2), "final_logit_softcapping": None},
}


def record_runs(model):
    """The list that will hold each graph that is run, with its segments."""
    backend, runs = model._session.backend, []
    run = backend.run
    backend.run = lambda graph, segments: runs.append((graph, segments)) or run(graph, segments)
    return runs


@pytest.mark.parametrize("family", DEEP)
def test_heads_read_the_right_states(tmp_path, monkeypatch, family):
    checkpoint = save_checkpoint(tmp_path / "in", family, num_hidden_layers=LAYERS, **DEEP[family])
    base, oracle = edgekit.export(checkpoint, tmp_path / "base", quant="fp32", **QUICK), load_oracle(checkpoint)
    for kind in ("eagle3-specforge", "medusa-2", "dflash"):
        reference = save_head(tmp_path / kind, kind, oracle)
        bundle = edgekit.export(base, tmp_path / f"with-{kind}", draft=tmp_path / kind, **QUICK)
        assert_drafts_like(bundle, reference, monkeypatch, tokens=8)


@pytest.mark.parametrize(
    ("family", "as_bundle"),
    [("qwen3.5", False), ("qwen3.5", True), ("nemotron", False), ("lfm3", True), ("gemma4", False)],
)
def test_as_a_draft_model(checkpoints, bundles, tmp_path, monkeypatch, family, as_bundle):
    oracle, source = load_oracle(checkpoints(family)), bundles(family, "fp32", warm_seconds=0)
    bundle = edgekit.export(
        bundles("llama", "fp32"), tmp_path, draft=source if as_bundle else checkpoints(family), **QUICK
    )

    @torch.no_grad()
    def reference(text, guesses):
        return oracle(torch.tensor([text + guesses]), use_cache=False).logits[0, -1].numpy()

    assert_drafts_like(bundle, reference, monkeypatch, prompt=PROMPT * 4, tokens=8)


def test_a_hybrid_draft_model_resumes_from_a_checkpoint(checkpoints, bundles, tmp_path, monkeypatch):
    oracle, first = load_oracle(checkpoints("qwen3.5")), PROMPT * 10
    with edgekit.load(
        edgekit.export(bundles("llama", "fp32"), tmp_path, draft=checkpoints("qwen3.5"), **QUICK)
    ) as model:
        ask_always(model, 4)
        model.generate(first, raw=True, max_tokens=10)
        runs, guesses = record_runs(model), record_guesses(monkeypatch)
        model.generate(first[:-5] + "and the next turn", raw=True, max_tokens=3)
    assert 17 < sum(len(segments[0].tokens) for graph, segments in runs if graph != TARGET) < 45
    assert_matches(
        guesses, lambda text, path: oracle(torch.tensor([text + path])).logits[0, -1].detach().numpy(), 2e-3, 1
    )


def test_an_mtp_layer_lets_a_hybrid_resume(drafted, heads, monkeypatch):
    """After a change near the end, and where prompts part after a shared start."""
    guesses, shared = record_guesses(monkeypatch), PROMPT * 5
    with edgekit.load(drafted("mtp")) as model:
        ask_always(model, 2)
        prompts = [shared + letter * 300 for letter in "abc"] + [shared + "c" * 295 + "the next turn"]
        cached = [model.generate(prompt, raw=True, max_tokens=3).stats.cached_tokens for prompt in prompts]
    assert cached[2:] == [len(shared) - 1, len(shared) + 300 - 16]
    assert_matches([guess for guess in guesses if not guess[1]], heads("mtp")[1], 2e-3, depths=1)


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "nemotron", "gemma4", "gemma4u", "gemma4-moe"])
def test_swift_keeps_recurrent_layers_lenders_and_scalars(checkpoints, bundles, tmp_path, monkeypatch, family):
    folder = edgekit.export(bundles(family, "fp32", warm_seconds=0), tmp_path, draft="swift:0.9", warm_seconds=LEAST)
    bundle = Bundle(folder)
    skips = bundle.drafts["swift"].facts["skips"]
    assert len(skips) == len(Target(Model.of(bundle)).skippable) - 1
    assert bundle.graphs["swift.skipping"].layout == bundle.target.layout
    assert_drafts_like(folder, skipping_reference(load_oracle(checkpoints(family)), skips), monkeypatch, tokens=8)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "nemotron"])
def test_every_head_trains(bundles, tmp_path, family):
    base, methods = bundles(family, warm_seconds=0), ["eagle3", "medusa", "hydra++", "mtp"]
    options = {"minutes": LEAST, "data_minutes": LEAST, "samples": tmp_path / "text", "progress": False, "threads": 1}
    heads = [edgekit.train(base, tmp_path / method, method=method, **options) for method in methods]
    with edgekit.load(edgekit.export(base, tmp_path / "out", draft=heads, **QUICK)) as model:
        drafters, plain = ask_always(model, 16), model.generate(PROMPT, max_tokens=20, draft="none")
        assert model.generate(PROMPT, max_tokens=20).token_ids == plain.token_ids
    assert len(drafters) == len(methods) and all(drafter.tries for drafter in drafters)


def test_a_mixture_drafts_for_a_mixture(checkpoints, bundles, tmp_path, monkeypatch):
    oracle, base = load_oracle(checkpoints("granite-moe")), bundles("gpt-oss", "fp32", warm_seconds=0)
    bundle = edgekit.export(base, tmp_path, draft=checkpoints("granite-moe"), **QUICK)

    def reference(text, guesses):
        return oracle(torch.tensor([text + guesses])).logits[0, -1].detach().numpy()

    assert_drafts_like(bundle, reference, monkeypatch, tokens=8)


def test_the_unified_assistant(checkpoints, bundles, tmp_path, monkeypatch, host_backend):
    reference = save_assistant(tmp_path / "in", checkpoints("gemma4u"), tie_word_embeddings=False)
    bundle = edgekit.export(
        bundles("gemma4u", "fp32", warm_seconds=0), tmp_path / "out", draft=tmp_path / "in", **QUICK
    )
    assert_drafts_like(bundle, reference, monkeypatch, host_backend, PROMPT * 2)


def test_the_assistant_s_reference_is_what_transformers_drafts(checkpoints, heads):
    (folder, reference), target, text = heads("assistant"), load_oracle(checkpoints("gemma4")), random_tokens(30)
    assistant, settings = load_oracle(folder), target.generation_config
    assistant.generation_config.num_assistant_tokens, settings.max_length = 3, 99
    generator = SinglePositionMultiTokenCandidateGenerator(assistant, target.get_input_embeddings(), settings)
    seen = target(torch.tensor([text[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    drafted, logits = generator.get_candidates(torch.tensor([text]), {}, seen, False, 0)
    expected = [reference(text, drafted[0, 30 : 30 + depth].tolist()) for depth in range(3)]
    np.testing.assert_allclose(logits[0], expected, atol=1e-4)


def test_the_assistant_after_one_token_a_cached_prompt_and_a_ring_that_has_wrapped(
    checkpoints, heads, tmp_path, monkeypatch, host_backend
):
    edit_json(shutil.copytree(checkpoints("gemma4"), tmp_path / "in") / "config.json", max_position_embeddings=1024)
    bundle = edgekit.export(tmp_path / "in", tmp_path / "out", quant="fp32", draft=heads("assistant")[0], **QUICK)
    guesses, long = record_guesses(monkeypatch), PROMPT * 37
    with edgekit.load(bundle, backend=host_backend) as model:
        ask_always(model, 2)
        runs = record_runs(model)
        cached = [model.generate(text, raw=True, max_tokens=3).stats.cached_tokens for text in ("x", long, long)]
    assert cached == [0, 0, len(long) - 1] and {len(text) for text, *_ in guesses} >= {2, len(long) + 1}
    assert_matches(guesses, heads("assistant")[1], 2e-3, depths=1)
    chunks = [segment for graph, (segment,) in runs if graph == TARGET and not segment.selected]
    assert len(chunks) > 10 and not any(chunk.writes for chunk in chunks)


def test_the_assistant_shares_a_tree_with_swift_and_needs_no_centroids(checkpoints, bundles, tmp_path, monkeypatch):
    reference = save_assistant(tmp_path / "plain", checkpoints("gemma4"))
    edit_tensors(tmp_path / "plain", lambda t: t.update({"masked_embedding.token_ordering": np.arange(263)}))
    edit_json(tmp_path / "plain" / "config.json", use_ordered_embeddings=True)
    base = bundles("gemma4", "fp32", warm_seconds=0)
    with edgekit.load(edgekit.export(base, tmp_path / "out", draft=["swift", tmp_path / "plain"], **QUICK)) as model:
        plain, guesses = model.generate(PROMPT, max_tokens=10, draft="none"), record_guesses(monkeypatch, "assistant")
        drafters = ask_always(model, 8)
        for _ in ("in one order", "and in the other"):
            assert model.generate(PROMPT, max_tokens=10).token_ids == plain.token_ids
            drafters.reverse()
    assert_matches(guesses, reference, 2e-3, depths=2)
