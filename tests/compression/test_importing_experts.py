"""Quantized experts keep their values, are read one at a time, and are refused where a bundle cannot hold them."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import edgekit
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.weights import as_floats
from support.checkpoints import (
    edit_json,
    edit_tensors,
    random_tokens,
    reference_logits,
    relative_error,
    save_checkpoint,
)
from support.packing import save_packed
from support.small_floats import edit_torch_tensors, fp8, nvfp4, save_floats

TOKENS = random_tokens(24)
LAYER = "model.layers.0.mlp"
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "mlp_only_layers": [], "num_experts": 4, "head_dim": 16}
    return save_checkpoint(tmp_path_factory.mktemp("small"), "qwen3-moe", **sizes)


def export(folder, **options):
    return Bundle(edgekit.export(folder, folder.with_name(f"{options}"), warm_seconds=0, progress=False, **options))


def assert_holds(bundle, weights, tolerance=0):
    for part in ("gate", "up", "down"):
        expected = np.vstack([weights[f"{LAYER}.experts.{expert}.{part}_proj.weight"] for expert in range(4)])
        stored = bundle.weights[f"{LAYER}.experts.{part}_proj.weight"]
        np.testing.assert_allclose(as_floats(stored), expected, rtol=tolerance)


def test_gpt_oss_as_it_is_published(checkpoints, tmp_path):
    packed, floats = (shutil.copytree(checkpoints("gpt-oss"), tmp_path / name) for name in ("packed", "floats"))
    torch.manual_seed(0)
    values = {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()

    edit_torch_tensors(packed, pack)
    edit_torch_tensors(floats, lambda tensors: tensors.update(values))
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    bundle, expected = export(packed), export(floats, quant="fp32")
    for name in bundle.target.expert_matrices:
        assert str(bundle.weights[name].format) == "fp4, groups of 32, e8m0 scales"
        assert np.array_equal(as_floats(bundle.weights[name]), expected.weights[name])
    with edgekit.load(expected.folder, backend="cpu") as model:
        assert relative_error(model.logits(TOKENS), reference_logits(floats, TOKENS)) < 1e-4
    assert Original.of([bundle], str(packed)) and Original.of([bundle], str(floats))


@pytest.mark.parametrize(
    ("save", "format"),
    [
        (lambda *at: save_packed(*at, sym=True, bits=8), "int8, groups of 64"),
        (lambda *at: save_packed(*at, quant_method="awq"), "int4, groups of 64, zero points"),
        (lambda *at: save_floats(*at, nvfp4(), **NVFP4), "fp4, groups of 16, fp8 scales"),
        (
            lambda *at: save_floats(*at, fp8(".weight_scale_inv", (128, 128)), quant_method="fp8"),
            "fp8, groups of 128, fp32 scales",
        ),
    ],
    ids=["gptq", "awq", "nvfp4", "fp8"],
)
def test_each_expert_keeps_its_values_and_the_router_is_widened(small, tmp_path, save, format):
    folder, weights = save(small, tmp_path / "in")
    assert_holds(bundle := export(folder), weights, 1e-6)
    assert str(bundle.weights[f"{LAYER}.experts.up_proj.weight"].format) == format
    router = bundle.weights[name := f"{LAYER}.gate.weight"]
    assert router.dtype == np.float16 and np.allclose(router, weights[name], 1e-3, 1e-7)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda *at: save_packed(*at, desc_act=True, group_size=32), "act-order"),
        (lambda *at: save_floats(*at, nvfp4(awq=True), **NVFP4), "pre_quant_scale"),
    ],
    ids=["order", "scales"],
)
def test_steps_on_an_expert_s_inputs_are_refused_or_widened(small, tmp_path, save, cause):
    folder, weights = save(small, tmp_path / "in")
    with pytest.raises(edgekit.CheckpointError, match=f"experts.0.gate_proj.*{cause}.*--quant fp32"):
        export(folder)
    assert_holds(export(folder, quant="fp32"), weights, 1e-6)


def test_an_expert_in_another_format(small, tmp_path):
    folder, module = save_packed(small, tmp_path / "in")[0], f"{LAYER}.experts.2.up_proj"
    edit_tensors(folder, lambda tensors: tensors[f"{module}.qzeros"].fill(0x77777777))  # it happens to be symmetric
    assert export(folder).weights[f"{LAYER}.experts.up_proj.weight"].format.has_zero_points

    def widen(tensors):
        for name in [name for name in tensors if name.startswith(module)]:
            del tensors[name]
        tensors[f"{module}.weight"] = np.ones((64, 128), "<f2")

    edit_tensors(folder, widen)
    with pytest.raises(edgekit.CheckpointError, match=r"differ in format \(fp32; int4"):
        export(folder, draft="none")


@pytest.mark.parametrize(
    ("family", "name", "kept", "cause"),
    [
        ("qwen3-moe", f"{LAYER}.experts.0.up_proj.weight", None, r"lacks the tensor \S+experts\.0\.up_proj\.weight"),
        ("gemma4-moe", "model.layers.0.experts.down_proj", None, "Experts may be fused"),
        ("gemma4-moe", "model.layers.0.experts.down_proj", np.s_[:4], "have [48] experts, and others [48]"),
        ("gemma4-moe", "model.layers.0.experts.down_proj", np.s_[:, :8], r"experts\.down_proj has 8 experts, whose"),
    ],
)
def test_missing_and_misshapen_experts_are_named(checkpoints, tmp_path, family, name, kept, cause):
    def damage(tensors):
        whole = tensors.pop(name)
        tensors |= {name: whole[kept].copy()} if kept else {}

    edit_tensors(folder := shutil.copytree(checkpoints(family), tmp_path / "in"), damage)
    with pytest.raises(edgekit.CheckpointError, match=cause):
        export(folder)


@pytest.mark.parametrize("kind", ["qwen3", "mixtral"])
def test_a_mixture_of_another_family_is_refused_by_its_config(small, tmp_path, kind):
    edit_json((folder := shutil.copytree(small, tmp_path / "in")) / "config.json", model_type=kind)
    with pytest.raises(edgekit.CheckpointError, match=f"'{kind}' is a mixture of experts .* qwen3_moe"):
        export(folder)


def test_fused_experts_in_fp8_are_refused(checkpoints, tmp_path):
    folder, name = shutil.copytree(checkpoints("gemma4-moe"), tmp_path / "in"), "model.layers.0.experts.down_proj"
    edit_torch_tensors(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(edgekit.CheckpointError, match=f"{name} holds all of a layer's experts in F8_E4M3"):
        export(folder)


def test_no_expert_s_scales_stay_in_memory(small, tmp_path):
    def held(group_size):
        original = Original(Source(str(save_packed(small, tmp_path / f"{group_size}", group_size=group_size)[0])))
        tracemalloc.start()
        model = original.build(as_floats=False)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        tracemalloc.stop()
        return model, sum(trace.size for trace in arrays.traces)

    (model, coarse), (_, fine) = held(64), held(32)
    dense = sum(np.prod(model.weights[name].shape) for name in model.weights if "self_attn" in name)
    assert fine - coarse <= 3 * dense / 64 + 1000  # a scale and a zero point for each further group
