"""Bad checkpoints and bad destinations get one message, and leave nothing behind."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

import edgekit
from edgekit.exporters import pipeline
from edgekit.exporters.quantization.rtn import quantize
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import INT4, Element
from edgekit.runtimes.ir.formats import WeightFormat
from support.checkpoints import HAS_TORCH, as_floats, edit_json, edit_tensors, save_checkpoint

UP = "model.layers.1.mlp.up_proj.weight"


def assert_refused(checkpoint, message, error=edgekit.CheckpointError, **options):
    before = sorted(checkpoint.parent.iterdir())
    with pytest.raises(error, match=message):
        edgekit.export(checkpoint, checkpoint.parent / "out", **options)
    assert sorted(checkpoint.parent.iterdir()) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mixtral"}, "'mixtral' is not supported. These are: gemma2, gemma3, gemma3_text"),
        ({"model_type": "mixtral", "num_local_experts": 8}, "'mixtral' is a mixture of experts.*are: gemma4_text, gpt"),
        ({"model_type": "qwen3_moe", "num_experts": 64}, "lacks the tensor model.layers.0.self_attn.q_norm"),
        ({"model_type": "mamba2"}, "'mamba2' is not supported"),
        ({"model_type": "mllama", "vision_config": {"hidden_size": 8}}, "'mllama' is a vision model"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4' is not supported"),
        ({"model_type": "ministral3"}, "lacks llama_4_scaling_beta"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "RoPE type 'spiral'"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor must list 16 numbers"),
        ({"num_hidden_layers": 10**9}, "the limit is 1024"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method 'bitsandbytes'"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"vocab_size": None}, "lacks vocab_size"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[256, 128\], but config.json implies \[128, 128\]"),
        ({"num_hidden_layers": 1}, "does not account for: model.layers.1"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_bad_configs(checkpoint, changes, message):
    edit_json(checkpoint / "config.json", **changes)
    assert_refused(checkpoint, message)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"] * 3}, "qwen3_5_text model has no attention layer"),
        ("qwen3.5", {"layer_types": ["conv"] * 3}, "layer_types must give full_attention or linear_attention"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "4 recurrent heads cannot share 3"),
        ("qwen3.5", {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim is 9, and the limit is 8"),
        ("qwen3.5", {"hidden_act": "gelu_new"}, "recurrent layers take only 'silu'"),
        ("qwen3.5-moe", {"num_experts": 2048}, "chooses 3 of 2048 experts. It may have up to 1024"),
        ("qwen3.5-moe", {"num_experts": 64, "num_experts_per_tok": 33}, "and choose up to 32"),
        ("gemma4", {"enable_moe_block": True}, "lacks num_experts"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no cache to share"),
        ("gemma4", {"num_kv_shared_layers": 4}, "reads another model's caches.*--draft"),
        ("gemma4", {"model_type": "gemma4_assistant"}, "reads another model's caches.*--draft"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 64}}}, "other heads to layers that share one cache"),
        ("gemma4", {"vocab_size_per_layer_input": 9}, "must equal vocab_size"),
        ("gemma4u", {"per_layer_config": {"1": {"num_key_value_heads": 3}}}, "cannot share 3"),
        ("gemma4u", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config sets sliding_window"),
        ("gemma4u", {"use_bidirectional_attention": "all"}, "embeds text"),
        ("lfm2", {"layer_types": ["conv"] * 2}, "lfm2 model has no attention layer"),
        ("lfm2", {"model_type": "lfm2_moe", "num_experts": 2}, "chooses 4 of 2 experts"),
        ("granite4h", {"mamba_n_heads": 7}, "mamba_n_heads must divide"),
        ("granite4h", {"time_step_limit": [2, 1]}, "time_step_limit must be two rising numbers"),
        ("nemotron-moe", {"n_group": 5}, "cannot be chosen from 2 of 5 equal groups"),
        ("nemotron", {"layers_block_type": ["mamba", "mlp"]}, "nemotron_h model has no attention layer"),
    ],
)
def test_bad_configs_of_hybrids_and_gemma_4(checkpoints, tmp_path, family, changes, message):
    edit_json(shutil.copy(checkpoints(family) / "config.json", tmp_path / "config.json"), **changes)
    with pytest.raises(edgekit.CheckpointError, match=message):
        edgekit.export(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("quant", "gates"), [("int4", "int8"), ("fp16", "fp16")])
def test_the_gates_of_a_recurrence_are_at_least_int8(bundles, quant, gates):
    weights = Bundle(bundles("qwen3.5", quant)).weights
    found = {name: weights[f"model.layers.0.linear_attn.in_proj_{name}.weight"] for name in ("qkv", "z", "a", "b")}
    assert [WeightFormat.of(each).element.value for each in found.values()] == [quant, quant, gates, gates]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(UP), f"lacks the tensor {UP}"),
        (lambda t: t.update(stray=t[UP]), "does not account for: stray"),
        (lambda t: t.update({UP: t[UP].astype(np.int8)}), f"{UP} is I8"),
        (lambda t: t[UP].put(5, np.nan), f"{UP} holds NaN"),
        (lambda t: t[UP].put(5, -1e6), f"{UP} has values beyond fp16's range"),
    ],
)
def test_bad_tensors(checkpoint, change, message):
    edit_tensors(checkpoint, change)
    assert_refused(checkpoint, message)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_truncated_and_missing_files(checkpoint, name):
    os.truncate(checkpoint / name, (checkpoint / name).stat().st_size - 9)
    assert_refused(checkpoint, name)
    (checkpoint / name).unlink()
    assert_refused(checkpoint, f"has no {name}")


@pytest.mark.skipif(not HAS_TORCH, reason="transformers writes the shards")
def test_a_missing_shard(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", "llama", max_shard_size="300KB")
    shard = sorted(checkpoint.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(checkpoint, f"has no {shard.name}")


def test_a_cache_that_overflows_fp16_is_caught_at_export(checkpoint):
    edit_tensors(checkpoint, lambda t: t["model.layers.0.self_attn.v_proj.weight"].__imul__(5e4))
    assert_refused(checkpoint, "not finite at .*layers.0.self_attn.values", edgekit.NumericalError)


@pytest.mark.parametrize(
    "option", [{"quant": "int7"}, {"group_size": 48}, {"group_size": 32, "quant": "fp16"}, {"warm_seconds": -1}]
)
def test_bad_options(checkpoint, option):
    assert_refused(checkpoint, next(iter(option)), edgekit.InputError, **option)


def test_a_checkpoint_s_code_is_never_run(checkpoint, tmp_path):
    (checkpoint / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(checkpoint / "config.json", auto_map={"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"})
    assert not list(edgekit.export(checkpoint, tmp_path / "out").glob("*.py"))
    assert not (tmp_path / "ran").exists()


def test_stop_tokens_are_the_union_and_the_template_file_wins(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", eos_token_id=2)
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    edit_json(checkpoint / "tokenizer_config.json", eos_token={"content": "</s>"})
    (checkpoint / "chat_template.jinja").write_text("newer")
    bundle = Bundle(edgekit.export(checkpoint, tmp_path / "out"))
    assert bundle.manifest.stop_tokens == [2, 7, 257]
    assert bundle.read_text("chat_template.jinja") == "newer"


def test_what_cannot_work_is_said_at_export(checkpoint, tmp_path, caplog):
    edit_json(checkpoint / "config.json", eos_token_id=[-1, 99999])
    added = {str(258 + i): {"content": f"<{i}>"} for i in range(9)}
    edit_json(checkpoint / "tokenizer_config.json", chat_template="{% if %}", added_tokens_decoder=added)
    edgekit.export(checkpoint, tmp_path / "out")
    for warning in ("will not stop by itself", "chat template is not valid", "267 tokens and the model 263"):
        assert warning in caplog.text


def test_an_empty_folder_keeps_its_permissions(checkpoint, tmp_path):
    (tmp_path / "out").mkdir(mode=0o700)
    assert edgekit.export(checkpoint, tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_a_folder_that_is_not_empty_is_left_alone(checkpoint, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes").write_text("mine")
    assert_refused(checkpoint, "not an empty folder", edgekit.InputError)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_a_folder_that_fills_during_the_export_is_left_alone(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(pipeline, "_warm_drafter", lambda *_: (tmp_path / "out" / "notes").write_text("mine"))
    assert_refused(checkpoint, "not an empty folder", edgekit.InputError)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes"]


def test_too_little_disk_is_found_before_the_work(checkpoint, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert_refused(checkpoint, r"needs \d+ KB of disk space.*has 1 KB", edgekit.ResourceError)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (OSError(errno.ENOSPC, "No space"), edgekit.ResourceError, "disk is full"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failure_midway_leaves_nothing(checkpoint, monkeypatch, fault, error, message):
    def fail(*_):
        raise fault

    monkeypatch.setattr("edgekit.exporters.writers.bundle.write_graph", fail)
    assert_refused(checkpoint, message, error)


def test_a_large_model_is_run_from_a_file_with_the_same_result(checkpoint, bundles, tmp_path, monkeypatch):
    monkeypatch.setattr("edgekit.exporters.export_backend.MOST_RESIDENT_BYTES", 0)
    assert (
        Bundle(edgekit.export(checkpoint, tmp_path / "out")).manifest.files == Bundle(bundles("llama")).manifest.files
    )


def test_an_unreachable_hub(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    with pytest.raises(edgekit.CheckpointError, match=r"nobody/nothing is not a folder.*no route"):
        edgekit.export("nobody/nothing", tmp_path / "out")
    with pytest.raises(edgekit.CheckpointError, match="neither a folder nor"):
        edgekit.export(tmp_path / "missing", tmp_path / "out")


def test_a_group_size_that_does_not_divide_is_replaced_aloud(checkpoints, tmp_path, caplog):
    weights = Bundle(edgekit.export(checkpoints("mistral"), tmp_path / "out", group_size=128)).weights
    assert str(WeightFormat.of(weights[UP])) == "int4, groups of 128"
    assert str(WeightFormat.of(weights["model.layers.0.self_attn.o_proj.weight"])) == "int4, groups of 64"
    assert str(WeightFormat.of(weights["model.layers.0.mlp.down_proj.weight"])) == "fp16"
    assert "192, so matrices with that many inputs use groups of 64" in caplog.text


@pytest.mark.parametrize(("bits", "most"), [(4, 0.93), (8, 1.0)])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_searched_scales_beat_scales_from_the_largest_value(bits, group, most):
    values = np.random.default_rng(0).standard_t(8, (64, 1024)).astype(np.float32)
    values[0] = 0
    matrix, middle = quantize(values, WeightFormat(Element(f"int{bits}"), group)), 2 ** (bits - 1)
    restored = as_floats(matrix).reshape(64, -1, group)
    assert not restored[0].any()

    groups = values[1:].reshape(63, -1, group)
    steps = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1) / -middle
    simple = np.clip(np.rint(groups / steps), -middle, middle - 1) * steps
    assert np.square(restored[1:] - groups).sum() < most * np.square(simple - groups).sum()


def test_important_inputs_get_less_error():
    values, importance = np.random.default_rng(0).normal(size=(64, 1024)).astype(np.float32), np.ones(1024, np.float32)
    importance[::64] = 1000
    even, weighted = (
        as_floats(quantize(values, WeightFormat(INT4, 64), weights)) - values for weights in (None, importance)
    )
    assert np.square(weighted[:, ::64]).mean() < 0.2 * np.square(even[:, ::64]).mean()
