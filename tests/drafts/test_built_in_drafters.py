"""An export takes the MTP layer in a checkpoint unasked, trims it, and goes on without one that it cannot use."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.exporters.drafts import measurement, vocab_trim
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.writers.bundle import folder_bytes
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.weights import as_floats
from support.checkpoints import edit_json, edit_tensors, load_oracle
from support.counting import LEAST, count_steps
from support.draft_checks import assert_drafts_like
from support.native_drafters import add_mtp, mtp_logits, random_mtp_layer
from support.packing import save_packed

QUICK = {"warm_seconds": 0, "progress": False}


@pytest.fixture
def with_mtp(checkpoints, tmp_path):
    add_mtp(folder := shutil.copytree(checkpoints("qwen3.5"), tmp_path / "in"), folder)
    return folder


@pytest.fixture(autouse=True)
def small_default_vocabulary(monkeypatch):
    monkeypatch.setattr(vocab_trim, "DEFAULT_SIZE", 100)


@pytest.mark.parametrize("family", ["qwen3.5", "nemotron", "qwen3.5-moe", "nemotron-moe"])
def test_it_drafts_as_vllm_runs_it(checkpoints, tmp_path, monkeypatch, family):
    reference = add_mtp(folder := shutil.copytree(checkpoints(family), tmp_path / "in"), folder)
    bundle = edgekit.export(folder, tmp_path / "out", quant="fp32", draft_vocab=263, **QUICK)
    assert_drafts_like(bundle, reference, monkeypatch)


def test_within_a_wrapper_and_under_an_adapter(checkpoints, tmp_path, monkeypatch):
    text, base = load_oracle(checkpoints("qwen3.5")), tmp_path / "base"
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    wrapper = transformers.Qwen3_5ForConditionalGeneration(config)
    wrapper.model.language_model, wrapper.lm_head = text.model, text.lm_head
    wrapper.save_pretrained(base)
    shutil.copy(checkpoints("qwen3.5") / "tokenizer.json", base)
    add_mtp(base, checkpoints("qwen3.5"))

    down, up = (np.random.default_rng(0).normal(0, 0.2, shape).astype("<f4") for shape in ((4, 256), (128, 4)))
    module, adapter = "base_model.model.model.language_model.layers.2.mlp.down_proj", tmp_path / "adapter"
    adapter.mkdir()
    save_file({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    text.model.layers[2].mlp.down_proj.weight.data.numpy()[:] += up @ down

    bundle = edgekit.export(adapter, tmp_path / "out", quant="fp32", draft_vocab=263, **QUICK)
    assert_drafts_like(bundle, mtp_logits(text, random_mtp_layer(text.config)), monkeypatch)


@pytest.mark.parametrize("options", [{"warm_seconds": LEAST}, {}, {"draft_vocab": "auto"}, None], ids=str)
def test_it_is_quantized_and_trimmed_with_or_without_samples(with_mtp, checkpoints, tmp_path, options):
    if options is None:
        add_mtp(with_mtp := save_packed(checkpoints("qwen3.5"), tmp_path / "gptq")[0], checkpoints("qwen3.5"))
    bundle = Bundle(edgekit.export(with_mtp, tmp_path / "out", **QUICK | (options or {})))
    graph = bundle.graphs["mtp.next"]
    assert graph.vocabulary == len(bundle.draft_vocabulary(bundle.drafts["mtp"])) == 100
    *layers, head = (bundle.weights[call.inputs[1]] for call in graph.matmuls)
    assert {matrix.element for matrix in layers} == {INT4}
    whole = bundle.weights[bundle.target.head_calls[0].inputs[1]]
    if options is None:  # a GPTQ checkpoint's head is in floats
        assert head.element is INT4
    else:
        assert np.array_equal(as_floats(head), as_floats(whole)[bundle.draft_vocabulary(bundle.drafts["mtp"])])
    assert "block" not in bundle.manifest.drafts[0]


def test_characters_stay_where_a_tokenizer_puts_them_last():
    pieces = [f"word{number}" for number in range(50)] + ["語", ".", "\N{LOWER ONE EIGHTH BLOCK}"]
    tokenizer = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}))
    counts = vocab_trim.TokenCounts(len(pieces), [], vocab_trim.common_characters(tokenizer))
    counts.add_text(np.array([30]))
    assert counts.commonest(5).tolist() == [0, 1, 30, 51, 52]


def test_none_leaves_it_out_and_a_copy_keeps_it(with_mtp, tmp_path):
    def drafts(source, name, **options):
        return list(Bundle(edgekit.export(source, tmp_path / name, **QUICK, **options)).drafts)

    assert drafts(with_mtp, "bare", draft="none") == []
    assert drafts(with_mtp, "both", draft="swift") == ["mtp", "swift"]
    assert drafts(tmp_path / "both", "copy", draft_vocab=50) == ["mtp", "swift"]
    assert drafts(tmp_path / "both", "replaced", draft=["none", "swift"]) == ["swift"]
    assert drafts(tmp_path / "both", "dropped", draft="none") == []
    dropped, bare = Bundle(tmp_path / "dropped"), Bundle(tmp_path / "bare")
    named = bare.target.renamed({bare.target.blocks[-1].input: "states.before_final_norm"})  # the name stays
    assert (dropped.graphs, dropped.weight_bytes) == ({"target": named}, bare.weight_bytes)


def test_every_variant_has_it_unless_it_cannot_fit(with_mtp, tmp_path, caplog):
    def sizes(name, **options):
        folder = edgekit.export(with_mtp, tmp_path / name, calibration_tokens=512, **QUICK, **options)
        return {each.name: (folder_bytes(each), list(Bundle(each).drafts)) for each in folder.iterdir()}

    least = folder_bytes(edgekit.export(with_mtp, tmp_path / "least", draft="none", head_quant="int4", **QUICK))
    limits = {"tight": least + 70_000, "roomy": least + 400_000}
    found = sizes(
        "out", variants={name: {"max_size": size} for name, size in limits.items()} | {"8": {"quant": "int8"}}
    )
    assert {name: drafts for name, (_, drafts) in found.items()} == {"tight": [], "roomy": ["mtp"], "8": ["mtp"]}
    assert all(found[name][0] <= size for name, size in limits.items())
    assert caplog.text.count("The MTP layer is left out, since") == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: t.pop("mtp.fc.weight"), "lacks the tensor mtp.fc.weight"),
        (lambda t: t["mtp.norm.weight"].fill(np.nan), "holds NaN"),
        (lambda t: t.update({"mtp.layers.0.mlp.experts.0.up_proj.weight": np.ones(1)}), "does not account for"),
        (lambda t: t.update({"mtp.fc.qweight": np.ones(1, np.int32)}), "already quantized"),
        (lambda t: [t.pop(name) for name in list(t) if name.startswith("mtp.")], "has no mtp.* tensors"),
    ],
)
def test_one_that_cannot_be_used_is_left_out_with_a_line(with_mtp, tmp_path, caplog, change, reason):
    edit_tensors(with_mtp, change)
    edit_json(with_mtp / "config.json", mtp_num_hidden_layers=1)
    assert not Bundle(edgekit.export(with_mtp, tmp_path / "out", draft_vocab=64, **QUICK)).drafts
    assert any("The MTP layer of in is left out" in line and reason in line for line in caplog.messages)


def test_of_several_layers_the_first_serves(with_mtp, tmp_path):
    edit_tensors(with_mtp, lambda t: t.update({"mtp.layers.1.input_layernorm.weight": np.ones(128, np.float32)}))
    assert list(Bundle(edgekit.export(with_mtp, tmp_path / "out", **QUICK)).drafts) == ["mtp"]


def test_loading_a_checkpoint_brings_it(with_mtp, monkeypatch):
    count_steps(monkeypatch, 30)
    with edgekit.load(with_mtp) as model:
        plain, drafted = (model.generate("hi", max_tokens=20, draft=name).token_ids for name in ("none", "mtp"))
    assert drafted == plain


def test_a_plan_counts_it(with_mtp, checkpoints, heads, tmp_path):
    def plan(model, *options):
        result = CliRunner().invoke(app, ["plan", str(model), "--device", "orin-nano-8gb", "--json", *options])
        report = json.loads(result.stdout)
        return report["configurations"][0]["predicted_memory_bytes"], report

    (config_only := tmp_path / "config").mkdir()
    shutil.copy(with_mtp / "config.json", config_only)
    edit_json(config_only / "config.json", mtp_num_hidden_layers=1)
    without, report = plan(with_mtp, "--draft", "none")
    assert plan(config_only)[0] == plan(with_mtp)[0] > without == plan(checkpoints("qwen3.5"))[0]
    assert report["command"].count("--draft none") == 1
    _, report = plan(checkpoints("qwen3.5"), "--draft", str(heads("mtp")[0]))
    assert report["configurations"][1]["predicted_memory_bytes"] == plan(with_mtp)[0]


def test_an_export_for_a_device_takes_it_unless_told_not_to(with_mtp, tmp_path):
    for draft, expected in ((None, ["mtp"]), ("none", [])):
        folder = edgekit.export(with_mtp, tmp_path / str(draft), device="orin-nano-8gb", draft=draft, **QUICK)
        assert list(Bundle(folder).drafts) == expected


def test_training_goes_on_from_it_in_its_layout(with_mtp, bundles, tmp_path):
    options = {"method": "mtp", "minutes": LEAST, "data_minutes": LEAST, "progress": False}
    base, before = bundles("qwen3.5", "fp32", warm_seconds=0), DraftSource(str(with_mtp), prefers_mtp=True).checkpoint
    tuned = DraftSource(str(edgekit.train(base, tmp_path / "tuned", init=with_mtp, **options))).checkpoint
    assert all(0 < np.abs(tuned.as_stored(name) - before.as_stored(name)).max() < 0.05 for name in before)
    new = DraftSource(str(edgekit.train(base, tmp_path / "new", **options))).checkpoint
    assert {name: new.shape(name) for name in new} == {n: before.shape(n) for n in before if not n.endswith(".bias")}


def test_a_speculators_layer_is_tried_on_the_state_before_the_norm_too(
    deep_bundles, heads, tmp_path, monkeypatch, caplog
):
    def reads_normed(bundle):
        return "model.norm.weight" in {name for call in bundle.graphs["mtp.first"].calls for name in call.inputs}

    def measure(spec, bundle, *others):
        return replace(spec, facts=spec.facts | {"acceptance": [0.4 if reads_normed(bundle) else 0.6]})

    monkeypatch.setattr(measurement, "measure_acceptance", measure)
    caplog.set_level(logging.INFO, "edgekit")
    folder = edgekit.export(deep_bundles("fp32"), tmp_path, draft=heads("mtp-speculators")[0], warm_seconds=LEAST)
    assert not reads_normed(Bundle(folder)) and "The second is kept" in caplog.text


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_copy_serves_as_much_though_the_head_was_resting(with_mtp, tmp_path, is_paused):
    bundle = edgekit.export(with_mtp, tmp_path / "bundle", warm_seconds=0)
    with edgekit.load(bundle, backend="cpu", prefix_cache="100MB") as model:
        head, settings = model._session.engine.caches.drafters["mtp"], {"max_tokens": 20, "regex": "[a-z]{20}"}
        chat = [{"role": "user", "content": "abcde " * 25}]
        expected = model.generate(chat, draft="none", remember=False, **settings)
        head._cost.should_run = lambda *_: False
        stream = model.stream(chat, **settings)
        text = next(stream) if is_paused else "".join(stream)
        model.generate("xyz " * 25, max_tokens=2)
        second = model.generate(
            [*chat, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}], max_tokens=2
        )
        assert second.stats.cached_tokens >= expected.stats.prompt_tokens - 16
        head._cost.should_run = lambda *_: True
        assert text + "".join(stream) == expected.text
