"""Each family's tensors and settings, and each block type's values."""

from collections import deque

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import edgekit
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import TARGET, graph_inputs
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats
from support.checkpoints import HAS_TORCH, random_tokens, relative_error
from support.gguf_files import SETTINGS, llama_in_blocks

KEPT = [Type[name] for name in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split()]  # noqa: SIM905
TOKENS = random_tokens(48)


def logits(model):
    inputs = graph_inputs(0, TOKENS, list(range(-1, len(TOKENS) - 1)), list(range(len(TOKENS))))
    return deque(evaluate(model.graphs[TARGET], model.weights, inputs), maxlen=1)[0][2]


def original(path, **options):
    return Original(Source(str(path)), **options)


def export(path, name="bundle", **options):
    return Bundle(edgekit.export(path, path.parent / name, warm_seconds=0, **options))


def sorted_bits(matrices):
    return np.sort(np.concatenate([each.ravel() for each in matrices]).view("<u4"))


@pytest.mark.parametrize(("family", "context"), [*((family, None) for family in SETTINGS), ("phi4", 512)])
def test_a_float_file_is_its_checkpoint(converted, tmp_path, family, context):
    folder, file = converted(family)
    expected, actual = (original(x, context=context).build() for x in (folder, file.write(tmp_path / "a.gguf")))
    assert relative_error(logits(actual), logits(expected)) < 1e-4
    assert actual.max_context == expected.max_context


@pytest.mark.parametrize(
    "family", ["llama3", "phi4", "gemma2", "gemma4", "granite4h", "qwen3.5", "muse", "gemma4-moe", "granite4h-moe"]
)
def test_no_family_s_adjustments_round_a_matrix_again(converted, tmp_path, family):
    file = converted(family)[1]
    file = file.changed(tensors={name: x / 256 for name, x in file.tensors.items() if "ffn_up.weight" in name})
    file = file.quantized(Type.Q8_0, Type.Q5_1, Type.Q4_0)
    bundle = export(path := file.write(tmp_path / "a.gguf"), draft="none")
    stored = [as_floats(x) for x in bundle.weights.values() if isinstance(x, QuantizedMatrix)]
    is_mtp = "blk.3." if family == "qwen3.5" else "-"
    own = [file.floats(name) for name, x in file.tensors.items() if isinstance(x, tuple) and is_mtp not in name]
    assert np.array_equal(sorted_bits(stored), sorted_bits(own))
    assert relative_error(logits(original(path).build(as_floats=False)), logits(original(path).build())) < 1e-4


def test_every_listed_type_keeps_its_bits_and_its_size(tmp_path, host_backend):
    file = llama_in_blocks(*KEPT)
    bundle = export(path := file.write(tmp_path / "a.gguf"))
    names = {"token_embd": "model.embed_tokens", "output": "lm_head"}
    for layer in (0, 1):
        names |= {f"blk.{layer}.ffn_{x}": f"model.layers.{layer}.mlp.{x}_proj" for x in ("gate", "up", "down")}
        for part in ("q", "k", "v", "output"):
            names[f"blk.{layer}.attn_{part}"] = f"model.layers.{layer}.self_attn.{part[0]}_proj"
    for theirs, ours in names.items():
        expected, stored = file.floats(f"{theirs}.weight"), bundle.weights[f"{ours}.weight"]
        if theirs.endswith(("_q", "_k")):
            expected = np.hstack([expected.reshape(4, 64, -1)[:, half::2] for half in (0, 1)]).reshape(expected.shape)
        assert as_floats(stored).tobytes() == expected.tobytes(), theirs
        assert stored.nbytes == file.tensors[f"{theirs}.weight"][1].nbytes
    assert bundle.manifest.options["imported"] == "gguf"
    with edgekit.load(bundle.folder, backend=host_backend) as model:
        assert relative_error(model.logits(TOKENS), logits(original(path).build())) < 0.05


@pytest.mark.skipif(not HAS_TORCH, reason="needs transformers")
def test_transformers_reads_the_same_model(tmp_path):
    import torch
    import transformers

    path = llama_in_blocks(Type.Q4_K, Type.Q6_K, Type.Q3_K, Type.Q5_0).write(tmp_path / "a.gguf")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    expected = oracle(torch.tensor([TOKENS])).logits[0].detach().numpy()
    assert relative_error(logits(original(path).build(as_floats=False)), expected) < 1e-4


def test_other_types_are_requantized_with_a_warning_unless_they_are_widened(tmp_path, caplog):
    file, name = llama_in_blocks(Type.IQ3_S, Type.Q4_K), "model.embed_tokens.weight"
    path, expected = file.write(tmp_path / "a.gguf"), file.floats("token_embd.weight")
    assert np.array_equal(export(path, "wide", quant="fp32").weights[name], expected) and "requant" not in caplog.text
    assert export(path, "half", quant="fp16").weights["lm_head.weight"].dtype == np.float16
    stored = export(path).weights[name]
    assert "8 matrices are requantized: IQ3_S as int5" in caplog.text and stored.format.bits == 5
    assert np.linalg.norm(as_floats(stored) - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "fused"),
    [
        ("llama3", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3.5", {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}),
        ("qwen3.5", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        ("qwen3.5-moe", {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}),
    ],
)
def test_matrices_that_the_converter_has_fused(converted, tmp_path, family, fused):
    folder, file = converted(family)
    for whole, parts in fused.items():
        for first in [name for name in file.tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            joined = {
                first.replace(parts[0], whole): np.concatenate([file.tensors[x] for x in names], int("exps" in whole))
            }
            file = file.changed(tensors=dict.fromkeys(names) | joined)
    assert len(file.tensors) < len(converted(family)[1].tensors)
    actual = original(file.write(tmp_path / "a.gguf")).build()
    assert relative_error(logits(actual), logits(original(folder).build())) < 1e-4


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "nemotron-moe"])
def test_an_mtp_layer_becomes_the_drafter_that_the_checkpoint_gives(converted, tmp_path, family):
    folder, file = converted(family)
    actual = export(file.write(tmp_path / "a.gguf"), quant="fp32").weights
    expected = Bundle(edgekit.export(folder, tmp_path / "own", quant="fp32", warm_seconds=0)).weights
    names = [name for name in expected if name.startswith("mtp/")]
    assert names and all(np.allclose(actual[name], expected[name], atol=1e-6) for name in names)
