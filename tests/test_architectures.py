"""transformers is the oracle."""

import shutil
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch

import edgekit
from edgekit.exporters.architectures import describe
from edgekit.exporters.calibration import imatrix
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import Config, read_json
from edgekit.exporters.sources.hub import Source
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import (
    FAMILIES,
    LLAMA3_ROPE,
    LONGROPE,
    MIXTURES,
    UNRELEASED,
    as_floats,
    edit_json,
    edit_tensors,
    load_oracle,
    random_tokens,
    reference_logits,
    relative_error,
    save_checkpoint,
)

TOKENS = random_tokens(201)  # several chunks, and past every window
PHI_FACTORS = {key: value for key, value in LONGROPE.items() if isinstance(value, list)}


def exported_logits(checkpoint, folder, backend="cpu"):
    with edgekit.load(edgekit.export(checkpoint, folder, quant="fp32"), backend=backend) as model:
        return model.logits(TOKENS)


@pytest.mark.parametrize("family", FAMILIES | MIXTURES)
def test_fp32_logits_match(checkpoints, bundles, family, host_backend):
    with edgekit.load(bundles(family, "fp32"), backend=host_backend) as model:
        assert relative_error(model.logits(TOKENS), reference_logits(checkpoints(family), TOKENS)) < 1e-4


@pytest.mark.parametrize("family", ["phi4", "gemma2", "gemma3", "smollm3", "granite", *UNRELEASED])
def test_trees_past_a_window_match_on_every_backend(checkpoints, bundles, family, backend, finest):
    with closing(open_backend(backend, Bundle(bundles(family, finest)), BackendOptions(128, 2))) as device:
        device.extend(TARGET, sequence := device.new_sequence(TARGET), TOKENS[:40])
        # Two chains whose rows alternate. Where 50 rows fit, each is longer than Gemma's window.
        rows = range(min(50, sequence.tree_room))
        tree = Segment(sequence, TOKENS[40 : 40 + len(rows)], [max(row - 2, -1) for row in rows], list(rows))
        logits = device.run(TARGET, [tree])[0].logits.copy()
    for side in (0, 1):
        expected = reference_logits(checkpoints(family), TOKENS[:40] + tree.tokens[side::2])[40:]
        assert relative_error(logits[side::2], expected) < (1e-4 if finest == "fp32" else 0.02)


def test_longrope_takes_its_long_factors_for_a_long_context(checkpoints, bundles):
    with pytest.raises(edgekit.InputError, match="export the model with `--context 300`"):
        edgekit.load(bundles("phi4", "fp32"), context=300)
    with edgekit.load(bundles("phi4", "fp32", context=300)) as model:
        tokens = random_tokens(model.context)
        assert relative_error(model.logits(tokens), reference_logits(checkpoints("phi4"), tokens)) < 1e-4


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("quant", "options"),
    [
        ("fp16", {}),
        *((quant, {"group_size": size}) for quant in ("int8", "int4") for size in (32, 64, 128)),
        ("int4", {"head_quant": "int4"}),
        ("int4", {"head_quant": "fp16"}),
    ],
)
def test_lower_precisions_match_transformers_given_the_same_weights(
    checkpoints, bundles, backend, family, quant, options
):
    """What is left is the rounding of activations and of the cache. One misread matrix costs over 0.1."""
    folder = bundles(family, quant, **options)
    expected = reference_logits(checkpoints(family), TOKENS, Bundle(folder).weights)
    limit = 1e-5 if quant == "fp16" or backend == "cuda" else 0.003
    if backend in ("tensorrt", "ort-cuda"):  # a matmul's outputs are fp16 too
        limit = 5e-5
    with edgekit.load(folder, backend=backend) as model:
        assert kl_divergence(expected, model.logits(TOKENS)).mean() < limit


@pytest.mark.parametrize("family", ["gemma3", "phi4", *UNRELEASED])
def test_int4_matches_transformers_where_weights_are_stored_otherwise(checkpoints, bundles, host_backend, family):
    expected = reference_logits(checkpoints(family), TOKENS, Bundle(bundles(family)).weights)
    with edgekit.load(bundles(family), backend=host_backend) as model:
        assert kl_divergence(expected, model.logits(TOKENS)).mean() < 0.005


@pytest.mark.parametrize(("quant", "limit"), [("fp16", 0.001), ("int8", 0.01), ("int4", 0.1)])
def test_stored_weights_are_close_to_the_checkpoint_s(bundles, quant, limit):
    exact = Bundle(bundles("qwen3", "fp32")).weights
    for name, weight in Bundle(bundles("qwen3", quant)).weights.items():
        assert np.linalg.norm(as_floats(weight) - exact[name]) <= limit * np.linalg.norm(exact[name])


@pytest.mark.parametrize("family", ["llama3", "qwen2", "gemma2"])
def test_importance_is_measured_on_the_activations_that_transformers_has(checkpoints, family):
    source = Source(str(checkpoints(family)))
    model = describe(Config(read_json(source.require("config.json")))).build(Checkpoint(source))
    measured = imatrix.measure_importance(model, TOKENS, lambda _: None)
    oracle, inputs = load_oracle(checkpoints(family)), []
    oracle.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0].detach()))
    oracle(torch.tensor([TOKENS]))
    expected = imatrix.input_importance(inputs[0].numpy())
    np.testing.assert_allclose(measured["model.layers.1.mlp.down_proj.weight"], expected, rtol=1e-3)


def test_sharded_bfloat16(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", "qwen3", torch.bfloat16, max_shard_size="100KB")
    assert len(list(checkpoint.glob("*.safetensors"))) > 2
    assert relative_error(exported_logits(checkpoint, tmp_path / "out"), reference_logits(checkpoint, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "old_layout", "theta"),
    [
        ("llama", {"rope_theta": 1e6, "rope_scaling": None}, 1e6),
        ("llama2", {"rope_scaling": {"type": "linear", "factor": 2}}, 1e4),
        (
            "llama3",
            {"rope_theta": 5e5, "rope_scaling": {k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"}},
            5e5,
        ),
        ("phi4", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su", **PHI_FACTORS}}, 1e4),
        (
            "gemma3",
            {"rope_theta": 5e5, "rope_local_base_freq": 2e3, "rope_scaling": {"type": "linear", "factor": 8}},
            5e5,
        ),
    ],
)
def test_rope_in_the_layout_of_transformers_4(checkpoints, tmp_path, family, old_layout, theta):
    checkpoint = shutil.copytree(checkpoints(family), tmp_path / "in")
    edit_json(checkpoint / "config.json", remove=["rope_parameters"], **old_layout)
    expected = reference_logits(checkpoints(family), TOKENS)
    assert relative_error(exported_logits(checkpoint, tmp_path / "out"), expected) < 1e-4
    assert Bundle(tmp_path / "out").manifest.source["rope"]["rope_theta"] == theta


@pytest.mark.parametrize(
    ("family", "remove", "changes", "windows"),
    [
        ("mistral", ["sliding_window"], {}, [4096, 4096]),
        ("mistral", [], {"sliding_window": None}, [0, 0]),
        ("mistral", [], {"layer_types": ["full_attention", "sliding_attention"]}, [0, 8]),
        ("gemma2", ["layer_types"], {}, [20, 0]),
        ("gemma3", ["layer_types"], {}, [20, 20]),
        ("gemma3", ["layer_types"], {"sliding_window_pattern": 2}, [20, 0]),
        ("smollm3", ["layer_types", "no_rope_layers"], {}, [0, 30]),
        ("qwen2", ["layer_types"], {}, [0, 70]),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}, [0, 0]),
    ],
)
def test_window_defaults(checkpoints, tmp_path, family, remove, changes, windows):
    checkpoint = shutil.copytree(checkpoints(family), tmp_path / "in")
    edit_json(checkpoint / "config.json", remove=remove, **changes)
    calls = Bundle(edgekit.export(checkpoint, tmp_path / "out")).target.calls
    assert [call.attributes["window"] for call in calls if call.function == "Attention"] == windows


@pytest.mark.parametrize(("factor", "matrices"), [(1, 1), (2, 2)])
def test_a_tied_head_is_stored_once_unless_it_differs(checkpoint, tmp_path, factor, matrices):
    edit_tensors(checkpoint, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * factor}))
    assert relative_error(exported_logits(checkpoint, tmp_path / "out"), reference_logits(checkpoint, TOKENS)) < 1e-4
    assert sum(weight.shape[0] == 263 for weight in Bundle(tmp_path / "out").weights.values()) == matrices


def test_a_residual_beyond_fp16_range_is_harmless(checkpoint, tmp_path, backend):
    if backend in ("tensorrt", "ort-cuda"):
        pytest.skip("Their matmuls put out fp16.")
    edit_tensors(checkpoint, lambda t: t["model.layers.0.mlp.down_proj.weight"].__imul__(5e4))
    with edgekit.load(edgekit.export(checkpoint, tmp_path / "out", quant="fp16"), backend=backend) as model:
        assert relative_error(model.logits(TOKENS), reference_logits(checkpoint, TOKENS)) < 0.02


def test_shapes_that_the_kernels_lack_go_to_onnx_runtime(tmp_path, caplog):
    checkpoint = save_checkpoint(tmp_path / "in", "mistral", head_dim=24)
    logits = exported_logits(checkpoint, tmp_path / "out", "auto")
    assert relative_error(logits, reference_logits(checkpoint, TOKENS)) < 1e-4
    assert "Using the ort-cpu backend. The cpu backend takes head sizes" in caplog.text


@pytest.mark.parametrize("quant", ["int4", "fp32"])
def test_graphs_are_valid_onnx(bundles, quant):
    path = bundles("qwen3", quant) / "target.onnx"
    onnx.checker.check_model(path)
    loaded = onnx.load(path)
    assert loaded.ir_version == 10
    norm = next(tensor for tensor in loaded.graph.initializer if tensor.name == "model.norm.weight")
    assert np.array_equal(onnx.numpy_helper.to_array(norm), Bundle(path.parent).weights[norm.name])
