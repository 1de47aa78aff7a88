"""GPTQ, AWQ and compressed-tensors checkpoints keep exactly their weights, or are refused."""

import importlib.util
import json
import shutil

import numpy as np
import pytest

import edgekit
from edgekit.exporters.sources.packed_layouts import layout_of
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.weights import as_floats
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import edit_json, edit_tensors, random_tokens, reference_logits
from support.packing import save_compressed, save_packed

TOKENS = random_tokens(90)
DOWN = "model.layers.0.mlp.down_proj"


def export(folder, **options):
    return Bundle(edgekit.export(folder, folder.with_name("out"), warm_seconds=0, progress=False, **options))


def planned_format(folder):
    return layout_of(json.loads((folder / "config.json").read_text())["quantization_config"]).format


def assert_holds(bundle, weights):
    makers = {call.output: call for call in bundle.target.calls}
    readers = {call.inputs[1]: makers[call.inputs[0]] for call in makers.values() if call.function == "Linear"}
    assert len(weights) == 14
    for name, weight in weights.items():
        order = bundle.weights[readers[name].inputs[1]].astype(int) if readers[name].function == "Spread" else ...
        np.testing.assert_array_equal(as_floats(bundle.weights[name]), weight[:, order])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"sym": True, "group_size": 128},
        {"checkpoint_format": "gptq_v2", "group_size": 32},
        {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
        {"desc_act": True},
        {"group_size": -1},
        {"bits": 2, "sym": True},
        {"bits": 3},
        {"bits": 3, "sym": True},
        {"bits": 8, "sym": True},
        {"quant_method": "awq", "version": "GEMM"},
    ],
    ids=str,
)
def test_packed_weights_arrive_exactly(checkpoints, tmp_path, settings, caplog):
    folder, weights = save_packed(checkpoints("llama3"), tmp_path / "in", **settings)
    assert_holds(bundle := export(folder), weights)
    format, bits = bundle.weights[f"{DOWN}.weight"].format, settings.get("bits", 4)
    assert format.bits == (bits if settings.get("sym") else 4) and format == planned_format(folder)
    assert bundle.weights["lm_head.weight"].dtype == np.float16 and "scales" not in caplog.text


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"desc_act": True}) for family in ("phi4", "qwen3.5", "gemma4", "lfm2", "granite4h", "nemotron")),
        *((family, {"quant_method": "awq"}) for family in ("qwen3.5", "gemma4u", "lfm3")),
    ],
    ids=str,
)
def test_renamed_stacked_and_interleaved_matrices_keep_their_order(checkpoints, tmp_path, family, settings):
    folder, weights = save_packed(checkpoints(family), tmp_path / "in", group_size=32, **settings)
    edit_tensors(floats := shutil.copytree(checkpoints(family), tmp_path / "floats"), lambda t: t.update(weights))
    bundle = export(folder)
    widened = [name for name in bundle.target.matrices[:-1] if isinstance(bundle.weights[name], np.ndarray)]
    assert len(widened) == 2 * (family == "phi4")  # its keys, into which LongRoPE's gain is folded
    with edgekit.load(bundle.folder, backend="cpu") as model:
        assert kl_divergence(reference_logits(floats, TOKENS), model.logits(TOKENS)).mean() < 0.003


@pytest.mark.skipif(not importlib.util.find_spec("compressed_tensors"), reason="compressed-tensors is not installed")
@pytest.mark.parametrize(
    "arguments",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": True},
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 3, "strategy": "channel", "symmetric": False},
        {"num_bits": 6, "strategy": "group", "group_size": 64, "symmetric": False},
        *({"num_bits": bits, "strategy": "group", "group_size": 64, "symmetric": True} for bits in (5, 6)),
        {"num_bits": 8, "strategy": "channel", "symmetric": True},
    ],
    ids=str,
)
def test_what_compressed_tensors_writes_arrives_exactly(checkpoints, tmp_path, arguments):
    folder, weights = save_compressed(checkpoints("llama"), tmp_path / "in", **arguments)
    assert_holds(bundle := export(folder), weights)
    format = bundle.weights[f"{DOWN}.weight"].format
    assert format == planned_format(folder) and (format.bits == arguments["num_bits"] or not arguments["symmetric"])


@pytest.mark.parametrize("settings", [{"group_size": 32}, {"desc_act": True}, {"group_size": 128}], ids=str)
def test_every_backend_runs_zero_points_and_scattered_groups(checkpoints, tmp_path, backend, settings):
    folder, weights = save_packed(checkpoints("llama3"), tmp_path / "in", **settings)
    bundle = export(folder)
    expected = reference_logits(checkpoints("llama3"), TOKENS, bundle.weights | weights)
    with edgekit.load(bundle.folder, backend=backend) as model:
        assert kl_divergence(expected, model.logits(TOKENS)).mean() < 2e-3
        assert model.generate("Hi", max_tokens=6).token_ids


def test_zero_points_survive_running_from_a_file(checkpoints, tmp_path):
    bundle, logits = export(save_packed(checkpoints("llama"), tmp_path / "in")[0]), []
    for spill_folder in (None, tmp_path):
        opened = open_backend("cpu", bundle, BackendOptions(128, 1, spill_folder))
        logits.append(opened.extend(TARGET, opened.new_sequence(TARGET), TOKENS).copy())
        opened.close()
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"bits": 8}, "8-bit matrices cannot have zero points"), ({"group_size": 16}, "of 32")]
)
def test_what_no_backend_holds_is_refused_but_can_be_widened(checkpoints, tmp_path, settings, cause):
    folder, weights = save_packed(checkpoints("llama"), tmp_path / "in", **settings)
    with pytest.raises(edgekit.CheckpointError, match=f"{cause}.*--quant fp32"):
        export(folder)
    assert_holds(export(folder, quant="fp32"), weights)


def test_scales_are_not_rounded_silently(checkpoints, tmp_path, caplog):
    export(save_packed(checkpoints("llama"), tmp_path / "in", scale_type="<f4")[0])
    assert "Bundles hold scales in fp16" in caplog.text


def test_older_checkpoints_have_their_own_file_and_empty_biases(checkpoints, tmp_path):
    folder, weights = save_packed(checkpoints("llama"), tmp_path / "in")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": settings["group_size"]}))
    edit_json(folder / "config.json", remove=["quantization_config"])
    edit_tensors(folder, lambda tensors: tensors.update({f"{DOWN}.bias": np.zeros(128, "<f2")}))
    assert_holds(export(folder), weights)


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"checkpoint_format": "gptq_v2"}, "really gptq_v2"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq"}, "qweight has shape"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(checkpoints, tmp_path, said, message):
    folder, _ = save_packed(checkpoints("llama"), tmp_path / "in", sym=True)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "sym": True} | said)
    with pytest.raises(edgekit.CheckpointError, match=message):
        export(folder)


@pytest.mark.parametrize("options", [{"calibrate": "auto"}, {"max_size": "1MB"}, {"prune": "2:4"}, {"group_size": 32}])
def test_it_is_never_rounded_again(checkpoints, tmp_path, options):
    with pytest.raises(edgekit.InputError, match="already quantized"):
        export(save_packed(checkpoints("llama"), tmp_path / "in")[0], **options)


def test_floats_are_not_taken_for_an_import(checkpoint):
    (checkpoint / "quantize_config.json").write_text("{}")
    with pytest.raises(edgekit.CheckpointError, match="holds only floats"):
        export(checkpoint)


def test_layers_can_be_dropped_and_the_head_narrowed(checkpoints, tmp_path):
    folder, weights = save_packed(checkpoints("llama"), tmp_path / "in")
    bundle = export(folder, prune="depth:0.5", calibration_tokens=512, head_quant="int8")
    kept = {name: weight for name, weight in weights.items() if name in bundle.weights}
    assert len(kept) == 7 and bundle.weights["model.embed_tokens.weight"].format.bits == 8
    assert all(np.array_equal(as_floats(bundle.weights[name]), weight) for name, weight in kept.items())
