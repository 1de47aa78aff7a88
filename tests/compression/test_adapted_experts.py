"""LoRA adapters on mixtures, with PEFT running them unmerged as the oracle."""

import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

import edgekit
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from support.checkpoints import edit_json, edit_tensors, load_oracle, random_tokens, reference_logits, relative_error
from support.sources import MODULE, save_lora

TOKENS = random_tokens(24)
BOTH = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_adapter(base, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(load_oracle(base), peft.LoraConfig(r=2, lora_alpha=3, **settings))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def weights_of(model, adapter=None):
    built = Original(Source(str(model)), adapter and str(adapter)).build()
    return {name: weight.whole() for name, weight in built.weights.items()}


def assert_same(first, second):
    assert first.keys() == second.keys() and all(np.allclose(first[x], second[x], atol=1e-6) for x in first)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("gpt-oss", BOTH | {"alpha_pattern": {r"1\.mlp\.experts\.down_proj": 9}, "modules_to_save": ["router"]}),
        (
            "granite-moe",
            {"target_modules": [], "target_parameters": ["gate_up_proj", "router.weight"]}
            | {"alpha_pattern": {"router.weight": 1}, "use_rslora": True},
        ),
        ("nemotron-moe", {"target_modules": r".*shared_experts\..*_proj", "target_parameters": ["experts.up_proj"]}),
        ("lfm2-moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_is_merged(checkpoints, tmp_path, family, settings):
    oracle = save_adapter(checkpoints(family), tmp_path / "adapter", **settings)
    expected = oracle(torch.tensor([TOKENS])).logits[0].detach().numpy()
    with edgekit.load(edgekit.export(tmp_path / "adapter", tmp_path / "out", quant="fp32", warm_seconds=0)) as model:
        assert relative_error(model.logits(TOKENS), expected) < 1e-4
    assert relative_error(reference_logits(checkpoints(family), TOKENS), expected) > 0.02


def test_older_releases_of_peft_swapped_the_factors(checkpoints, tmp_path):
    save_adapter(checkpoints("granite-moe"), folder := tmp_path / "adapter", **BOTH)
    expected, tensors = weights_of(folder), load_file(folder / "adapter_model.safetensors")
    for a in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        down, up = tensors[a].reshape(8, 2, -1), tensors[b := a.replace("lora_A", "lora_B")].reshape(-1, 2, 8)
        tensors |= {a: up.T.reshape(16, -1).copy(), b: down.T.reshape(-1, 16).copy()}
    save_file(tensors, folder / "adapter_model.safetensors")
    edit_json(folder / "adapter_config.json", peft_version="0.18.1")
    assert_same(weights_of(folder), expected)


@pytest.mark.parametrize(
    ("family", "own"), [("qwen3-moe", "mlp.experts.5.up_proj"), ("gemma4-moe", "experts.5.up_proj")]
)
def test_one_expert_s_module_whether_the_base_is_fused_or_not(checkpoints, tmp_path, family, own):
    added = save_lora(folder := tmp_path / "adapter", checkpoints(family))[:64]
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({name.replace(MODULE, f"model.layers.0.{own}"): x[:64] for name, x in tensors.items()}, path)
    expected = weights_of(checkpoints(family))
    expected[f"model.layers.0.{own.replace('.5', '')}.weight"][5 * 64 : 6 * 64] += added
    assert_same(weights_of(folder), expected)
    if family == "qwen3-moe":
        merged, name = shutil.copytree(checkpoints(family), tmp_path / "merged"), f"model.layers.0.{own}.weight"
        edit_tensors(merged, lambda tensors: tensors.update({name: tensors[name] + added}))
        assert_same(weights_of(merged, folder), expected)


def test_it_is_not_added_to_experts_that_hold_it(checkpoints, tmp_path):
    base, adapter = checkpoints("qwen3-moe"), tmp_path / "adapter"
    model = save_adapter(base, adapter, **BOTH | {"target_modules": []})
    model.merge_and_unload().save_pretrained(merged := shutil.copytree(base, tmp_path / "merged"))
    assert_same(weights_of(merged, adapter), weights_of(adapter))
    edit_json(adapter / "adapter_config.json", target_parameters=["experts.down_proj_bias"])
    with pytest.raises(edgekit.CheckpointError, match=r"target_parameters has 'experts\.down_proj_bias'"):
        weights_of(adapter)
