"""FP8, NVFP4 and MXFP4 checkpoints keep their codes and scales, or are refused."""

import importlib.util
import json
import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import edgekit
from edgekit.exporters.sources.packed_layouts import layout_of
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.weights import as_floats
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import edit_json, edit_tensors, random_tokens, reference_logits
from support.packing import compress
from support.small_floats import edit_torch_tensors, fp8, mxfp4, nvfp4, save_floats

TOKENS = random_tokens(40)
DOWN = "model.layers.0.mlp.down_proj"
FP8, NVFP4 = "fp8, groups of 128, fp32 scales", "fp4, groups of 16, fp8 scales"
MXFP8, MXFP4 = "fp8, groups of 32, fp32 scales", "fp4, groups of 32, e8m0 scales"
needs_compressed_tensors = pytest.mark.skipif(
    not importlib.util.find_spec("compressed_tensors"), reason="compressed-tensors is not installed"
)


def model_optimizer(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


def export(folder, **options):
    return Bundle(edgekit.export(folder, folder.with_name("out"), warm_seconds=0, progress=False, **options))


def assert_holds(bundle, weights, tolerance=0):
    assert len(weights) == 14
    for name, weight in weights.items():
        np.testing.assert_allclose(as_floats(bundle.weights[name]), weight, rtol=tolerance)


def planned_format(folder):
    return str(layout_of(json.loads((folder / "config.json").read_text())["quantization_config"]).format)


def assert_format(folder, bundle, format):
    assert str(bundle.weights[f"{DOWN}.weight"].format) == planned_format(folder) == format


@pytest.mark.parametrize(
    ("make", "settings", "format"),
    [
        (fp8(".weight_scale", shape=lambda *_: ()), model_optimizer("FP8"), FP8),
        (fp8(".weight_scale", (1, None), lambda n, _: (n,)), model_optimizer("FP8_PER_CHANNEL_PER_TOKEN"), FP8),
        (fp8(".weight_scale", (128, 128), lambda n, k: (n, 1, k, 1)), model_optimizer("FP8_PB_WO"), FP8),
        (fp8(".weight_scale", (1, 32), exponents=torch.uint8), model_optimizer("MXFP8"), MXFP8),
        (nvfp4(), model_optimizer("NVFP4"), NVFP4),
        (nvfp4(32), model_optimizer("W4A8_NVFP4_FP8"), NVFP4),
        (nvfp4(), model_optimizer("MIXED_PRECISION", quantized_layers={DOWN: {"quant_algo": "NVFP4"}}), NVFP4),
        (mxfp4(".weight", ".weight_scale"), model_optimizer("MXFP4"), MXFP4),
        (mxfp4("_blocks", "_scales"), {"quant_method": "mxfp4"}, MXFP4),
        (fp8(".weight_scale_inv", (96, 128)), {"quant_method": "fp8", "weight_block_size": [96, 128]}, FP8),
        (fp8(".weight_scale_inv", (128, 128), exponents=torch.float8_e8m0fnu), {"quant_method": "fp8"}, FP8),
        (fp8(".weight_scale_inv", shape=lambda *_: ()), {"quant_method": "fp8", "weight_block_size": None}, FP8),
    ],
)
def test_published_layouts_arrive_exactly(checkpoints, tmp_path, make, settings, format):
    folder, weights = save_floats(checkpoints("llama"), tmp_path / "in", make, **settings)
    assert_holds(bundle := export(folder), weights)
    assert_format(folder, bundle, format)


@needs_compressed_tensors
@pytest.mark.parametrize(
    ("preset", "format"),
    [
        *((preset, FP8) for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")),
        *((preset, NVFP4) for preset in ("NVFP4", "NVFP4A16")),
        ("MXFP4A16", MXFP4),
        ("MXFP8A16", MXFP8),
    ],
)
def test_what_compressed_tensors_writes_arrives_exactly(checkpoints, tmp_path, preset, format):
    folder, weights = compress(checkpoints("llama"), tmp_path / "in", {preset: ["Linear"]})
    assert_holds(bundle := export(folder), weights, 3e-7)  # it divides by NVFP4's scale
    assert_format(folder, bundle, format)


@needs_compressed_tensors
def test_groups_may_mix_formats(checkpoints, tmp_path):
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*proj"], "NVFP4": ["re:.*gate_proj", "re:.*down_proj"]}
    folder, weights = compress(checkpoints("llama"), tmp_path / "in", groups | {"W4A16": ["re:.*up_proj"]})
    assert_holds(bundle := export(folder), weights, 3e-7)
    assert planned_format(folder) == FP8  # which has the most targets
    assert {bundle.weights[name].element.value for name in weights} == {"fp8", "fp4", "int4"}


@needs_compressed_tensors
@pytest.mark.parametrize("location", ["weight_output", "output"])
def test_only_folded_rotations_are_taken(checkpoints, tmp_path, location):
    places = [{"targets": "re:.*v_proj", "location": location}]
    places.append({"targets": "re:.*o_proj", "location": "weight_input", "inverse": True})
    rotation = {"R2": {"type": "hadamard", "head_dim": 32, "apply": places}}
    folder, _ = compress(checkpoints("llama"), tmp_path / "in", {"FP8_DYNAMIC": ["Linear"]}, rotation)
    if location == "output":
        with pytest.raises(edgekit.CheckpointError, match="transform R2 rotates at 'output', while the model runs"):
            export(folder)
        return
    with edgekit.load(export(folder).folder, backend="cpu") as model:
        assert kl_divergence(reference_logits(checkpoints("llama"), TOKENS), model.logits(TOKENS)).mean() < 0.03


@pytest.mark.parametrize(
    ("family", "quant"), [("llama3", None), ("llama3", "fp32"), ("phi3", None), ("gemma3", None), ("qwen3.5", None)]
)
def test_awq_s_scales_for_the_inputs_are_applied(checkpoints, tmp_path, family, quant):
    folder, weights = save_floats(checkpoints(family), tmp_path / "in", nvfp4(awq=True), **model_optimizer("NVFP4_AWQ"))
    edit_tensors(floats := shutil.copytree(checkpoints(family), tmp_path / "floats"), lambda t: t.update(weights))
    bundle = export(folder, quant=quant)
    assert quant or str(bundle.weights[f"{DOWN}.weight"].format) == NVFP4
    with edgekit.load(bundle.folder, backend="cpu") as model:
        assert kl_divergence(reference_logits(floats, TOKENS), model.logits(TOKENS)).mean() < 0.003


def test_model_optimizer_s_own_file_is_enough_and_torch_is_not_needed(checkpoints, tmp_path):
    folder, weights = save_floats(checkpoints("llama"), tmp_path / "in", nvfp4())
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    script = "import sys; sys.modules['torch'] = None; import edgekit; edgekit.export(*sys.argv[1:], warm_seconds=0)"
    subprocess.run([sys.executable, "-c", script, folder, tmp_path / "out"], check=True)
    assert_holds(Bundle(tmp_path / "out"), weights)


def test_scales_for_the_cache_are_left_out_and_those_of_weights_are_in_the_id(checkpoints, tmp_path, caplog):
    folder, _ = save_floats(checkpoints("llama"), tmp_path / "in", nvfp4(), **model_optimizer("NVFP4"))
    edit_torch_tensors(folder, lambda t: t.update({"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(1.0)}))
    with caplog.at_level(logging.INFO, "edgekit"):
        before = export(folder).manifest.source["weights_id"]
    assert caplog.text.count("scales for activations and the KV cache are left out") == 1
    shutil.rmtree(tmp_path / "out")
    edit_torch_tensors(folder, lambda tensors: tensors[f"{DOWN}.weight_scale_2"].mul_(2))
    assert export(folder).manifest.source["weights_id"] != before


def with_byte(value):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[5] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("make", "ending", "change", "message"),
    [
        (fp8(".weight_scale"), ".weight", with_byte(0xFF), "down_proj.weight holds NaN"),
        (fp8(".weight_scale"), ".weight", lambda x: x.view(torch.float8_e5m2), "is F8_E5M2, and should be .* F8_E4M3"),
        (fp8(".weight_scale"), ".weight_scale", lambda x: x * torch.nan, "weight_scale holds NaN"),
        (fp8(".weight_scale"), ".weight_scale", lambda x: torch.ones(3), "do not tile a matrix"),
        (fp8(".weight_scale"), ".weight_scale", lambda x: torch.ones(1, 16), "not multiples of 32.*--quant fp32"),
        (nvfp4(), ".weight_scale", with_byte(0x7F), "weight_scale holds NaN"),
        (nvfp4(), ".weight_scale", lambda x: x.T.contiguous(), "weight_scale has shape"),
        (nvfp4(), ".weight_scale_2", lambda x: x / 0, "weight_scale_2 holds NaN or infinity"),
        (nvfp4(), ".weight_scale_2", lambda x: torch.ones(2), "should be one number"),
        (mxfp4("_blocks", "_scales"), "_scales", with_byte(255), "down_proj_scales holds NaN"),
        (mxfp4("_blocks", "_scales"), "_scales", with_byte(200), "beyond fp16's range"),
    ],
)
def test_damaged_tensors_are_refused(checkpoints, tmp_path, make, ending, change, message):
    folder, _ = save_floats(checkpoints("llama"), tmp_path / "in", make, quant_method="fp8")
    edit_torch_tensors(folder, lambda tensors: tensors.update({DOWN + ending: change(tensors[DOWN + ending])}))
    with pytest.raises(edgekit.CheckpointError, match=message):
        export(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (model_optimizer("W4A16_AWQ"), "quant_algo 'W4A16_AWQ'"),
        (model_optimizer("MIXED_PRECISION", quantized_layers={DOWN: {"quant_algo": "NVFP4_SVD"}}), "'NVFP4_SVD'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size must be two sizes"),
    ],
)
def test_other_schemes_are_refused_by_name(checkpoint, settings, message):
    edit_json(checkpoint / "config.json", quantization_config=settings)
    with pytest.raises(edgekit.CheckpointError, match=message):
        export(checkpoint)
