"""Only the model that a bundle was made from passes for its source, by the bundle's record or by its weights."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.exporters.source_model import Original
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import HAS_TORCH, edit_json, edit_tensors
from support.sources import MODULE, forget_source, save_lora


@pytest.fixture(params=["recorded", "unrecorded"])
def export(request, tmp_path):
    def exporting(model, **options):
        folder = edgekit.export(model, tmp_path / "out", warm_seconds=0, progress=False, **options)
        return Bundle(folder if request.param == "recorded" else forget_source(folder))

    return exporting


def assert_refused(bundle, source, cause="is not the model that"):
    with pytest.raises(edgekit.InputError, match=cause):
        Original.of([bundle], str(source))


def test_the_same_values_in_other_shards_a_wider_type_and_another_folder(checkpoint, export, tmp_path):
    edit_tensors(checkpoint, lambda t: t.update({name: t[name].astype(ml_dtypes.bfloat16) for name in t}))
    bundle, again = export(checkpoint), shutil.copytree(checkpoint, tmp_path / "again")
    tensors = {
        name: each.astype("<f4") for name, each in safetensors.numpy.load_file(again / "model.safetensors").items()
    }
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    (again / "model.safetensors").unlink()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({name: tensors[name] for name in shards if shards[name] == shard}, again / shard)
    (again / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert Original.of([bundle], str(again)).source.name == "again"


@pytest.mark.parametrize(
    "options", [{"quant": "int4"}, {"quant": "int8", "format": "tensorrt"}, {"quant": "fp16"}], ids=str
)
def test_a_light_fine_tune_is_another_model_though_its_folder_has_the_name(checkpoint, export, tmp_path, options):
    bundle = export(checkpoint, **options)
    assert Original.of([bundle], str(checkpoint))
    change = save_lora(tmp_path / "adapter", checkpoint, spread=0.01)  # a six-hundredth of a weight
    assert_refused(bundle, tmp_path / "adapter")
    edit_tensors(checkpoint, lambda tensors: tensors[f"{MODULE}.weight"][1:].__iadd__(change[1:]))
    assert_refused(bundle, checkpoint)


def test_an_adapter_s_bundle_needs_that_adapter_on_that_base(checkpoint, export, tmp_path):
    save_lora(adapter := tmp_path / "adapter", checkpoint)
    bundle = export(adapter)
    assert Original.of([bundle], str(shutil.copytree(adapter, tmp_path / "copy")))
    assert_refused(bundle, checkpoint)
    edit_json(tmp_path / "copy" / "adapter_config.json", lora_alpha=5)
    assert_refused(bundle, tmp_path / "copy")
    save_lora(tmp_path / "copy", checkpoint, seed=1)
    assert_refused(bundle, tmp_path / "copy")
    edit_tensors(checkpoint, lambda tensors: tensors["model.norm.weight"].__imul__(1.01))
    assert_refused(bundle, adapter)


def test_an_adapter_whose_base_has_moved_is_named_beside_it_or_merged_in(checkpoint, export, tmp_path):
    change = save_lora(adapter := tmp_path / "adapter", checkpoint)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    bundle = export(checkpoint, adapter=adapter)
    assert_refused(bundle, checkpoint, "Give that one's path with --adapter")
    assert Original.of([bundle], str(checkpoint), str(adapter)).identity.keys() == {"weights_id", "adapter_id"}
    flags = ["--source", checkpoint, "--adapter", adapter, "--tokens=32", "--runs=1", "--json"]
    assert json.loads(CliRunner().invoke(app, ["eval", *map(str, [bundle.folder, *flags])]).stdout)
    merged = shutil.copytree(checkpoint, tmp_path / "merged")
    edit_tensors(merged, lambda tensors: tensors[f"{MODULE}.weight"].__iadd__(change))
    assert Original.of([bundle], str(merged)).source.name == "merged"
    edit_tensors(merged, lambda tensors: tensors[f"{MODULE}.weight"].__iadd__(change))
    assert_refused(bundle, merged)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"sliding_window": 2}, "Attention"),
        ({"final_logit_softcapping": 1.0}, "Softcap"),
        ({"rms_norm_eps": 0.5}, "Norm"),
    ],
    ids=str,
)
def test_the_same_weights_under_another_config_are_another_model(checkpoints, export, tmp_path, change, part):
    bundle, other = export(checkpoints("gemma2")), shutil.copytree(checkpoints("gemma2"), tmp_path / "other")
    assert Original.of([bundle], str(other))
    edit_json(other / "config.json", **change)
    assert_refused(bundle, other, f"its config gives another {part}")


def test_a_gemma_bundle_without_headroom_knows_its_source(checkpoints, export, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("edgekit.exporters.architectures.gemma._MLP_HEADROOM", 1)
        bundle = export(checkpoints("gemma3"))
    assert Original.of([bundle], str(checkpoints("gemma3")))


def test_other_limits_on_a_recurrent_step_make_another_model(checkpoints, export, tmp_path):
    bundle, other = export(checkpoints("nemotron")), shutil.copytree(checkpoints("nemotron"), tmp_path / "other")
    assert Original.of([bundle], str(other))
    edit_json(other / "config.json", time_step_limit=[0, 1])
    assert_refused(bundle, other, "its config gives another Mamba2")


def test_an_imported_bundle_refuses_a_fine_tune_of_its_float_model(checkpoint, export):
    bundle = export(checkpoint)
    bundle.manifest.options["imported"] = "gptq"
    assert Original.of([bundle], str(checkpoint))
    edit_tensors(checkpoint, lambda tensors: tensors["model.embed_tokens.weight"].__imul__(1.02))
    assert_refused(bundle, checkpoint, "embed_tokens")


def test_other_rope_settings_make_another_model(checkpoint, export):
    bundle = export(checkpoint)
    edit_json(checkpoint / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert_refused(bundle, checkpoint, "RoPE")


@pytest.mark.parametrize("family", ["gemma3", "granite4", "phi4"])
def test_families_whose_weights_are_stored_otherwise_with_a_trimmed_head(checkpoints, export, tmp_path, family):
    (tmp_path / "domain").write_text("abc")
    assert Original.of([export(checkpoints(family), vocab_from=tmp_path / "domain")], str(checkpoints(family)))


def test_inspect_shows_the_weights_the_adapter_and_the_base(checkpoints, bundles, tmp_path):
    save_lora(tmp_path / "adapter", checkpoints("llama"))
    tuned = edgekit.export(tmp_path / "adapter", tmp_path / "out", warm_seconds=0)
    shown = dict(line.split()[:2] for line in CliRunner().invoke(app, ["inspect", str(tuned)]).stdout.splitlines())
    assert shown["weights_id"] == Bundle(bundles("llama")).manifest.source["weights_id"] != shown["adapter_id"]
    assert shown["base"] == checkpoints("llama").name


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"sliding_window": 2}, "SinkAttention"),
        ({"swiglu_limit": 3}, "Clamped"),
        ({"num_experts_per_tok": 2}, "Softmax"),
    ],
    ids=str,
)
def test_a_mixture_s_own_settings_make_another_model(checkpoints, bundles, tmp_path, change, part):
    bundle = Bundle(bundles("gpt-oss", warm_seconds=0))
    other = shutil.copytree(checkpoints("gpt-oss"), tmp_path / "other")
    assert Original.of([bundle], str(other))
    edit_json(other / "config.json", **change)
    assert_refused(bundle, other, f"its config gives another {part}")


@pytest.mark.skipif(not HAS_TORCH, reason="needs torch")
@pytest.mark.parametrize("options", [{"prune": "experts:0.25"}, {"calibrate": "auto"}], ids=str)
def test_pruned_or_calibrated_experts_tell_their_source(checkpoints, tmp_path, options):
    def shift(tensors):
        name = "model.layers.1.mlp.experts.down_proj"
        tensors[name] = np.roll(tensors[name], 1, -1)

    source = shutil.copytree(checkpoints("gpt-oss"), tmp_path / "in")
    folder = edgekit.export(source, tmp_path / "out", calibration_tokens=512, warm_seconds=0, **options)
    assert Original.of([Bundle(folder)], str(source))
    bundle = Bundle(forget_source(folder))
    assert Original.of([bundle], str(source))
    edit_tensors(source, shift)
    assert_refused(bundle, source, "experts.down_proj.weight differs")
