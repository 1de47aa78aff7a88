"""Experts keep their types, routers stay in floats, and a file whose experts do not fit is refused."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import edgekit
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.planning.planned_model import PlannedModel
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.weights import as_floats
from support.checkpoints import random_tokens, relative_error
from support.gguf_files import random_blocks

TOKENS = random_tokens(24)
DOWN = "blk.1.ffn_down_exps.weight"


def export(file, folder, **options):
    return Bundle(edgekit.export(file.write(folder / "a.gguf"), folder / f"{options}", warm_seconds=0, **options))


def in_blocks(file, kind):
    """With random blocks for all experts, and Q8_0 elsewhere."""
    shapes = {name: x.shape for name, x in file.tensors.items() if name.endswith("_exps.weight")}
    blocks = {
        name: (kind, random_blocks(kind, experts * rows, inputs, seed)[1].reshape(experts, rows, -1))
        for seed, (name, (experts, rows, inputs)) in enumerate(shapes.items())
    }
    return file.quantized(Type.Q8_0).changed(tensors=blocks)


def test_gpt_oss_keeps_its_mxfp4_and_a_quantized_router_is_widened(converted, tmp_path):
    file = converted("gpt-oss")[1]
    router = Type.Q8_0, gguf.quantize(file.tensors["blk.1.ffn_gate_inp.weight"], Type.Q8_0)
    file = in_blocks(file, Type.MXFP4).changed(tensors={"blk.1.ffn_gate_inp.weight": router})
    bundle, widened = export(file, tmp_path), export(file, tmp_path, quant="fp32")
    for part in ("gate", "up", "down"):
        stored, name = bundle.weights[f"model.layers.1.mlp.experts.{part}_proj.weight"], DOWN.replace("down", part)
        assert np.array_equal(as_floats(stored), file.floats(name).reshape(stored.shape))
        assert str(stored.format) == "fp4, groups of 32, e8m0 scales"
    assert {bundle.weights[name].dtype.name for name in bundle.target.router_matrices} == {"float16"}
    planned = PlannedModel(str(tmp_path / "a.gguf"))
    assert (
        planned.in_precision(planned.fixed).weights["model.layers.1.mlp.experts.up_proj.weight"].format == stored.format
    )
    with edgekit.load(bundle.folder, backend="cpu") as kept, edgekit.load(widened.folder, backend="cpu") as exact:
        errors = [
            relative_error(*pair) for pair in zip(*(x.logits(TOKENS)[:, None] for x in (kept, exact)), strict=True)
        ]
    assert np.median(errors) < 0.05  # rounding changes a few tokens' experts


def test_experts_of_a_type_that_bundles_lack_are_requantized(converted, tmp_path, caplog):
    file = converted("granite-moe")[1].changed({"granitemoe.feed_forward_length": 256})
    shapes = {"gate": (8, 256, 128), "up": (8, 256, 128), "down": (8, 128, 256)}
    wide = {f"blk.{at}.ffn_{x}_exps.weight": np.ones(shapes[x], "<f4") for at in (0, 1) for x in shapes}
    blocks = random_blocks(Type.IQ3_S, 8 * 128, 256)[1].reshape(8, 128, -1)
    file = file.changed(tensors=wide | {DOWN: (Type.IQ3_S, blocks)})
    stored = export(file, tmp_path).weights["model.layers.1.block_sparse_moe.experts.down_proj.weight"]
    expected = file.floats(DOWN).reshape(stored.shape)
    assert "IQ3_S as int5" in caplog.text
    assert np.linalg.norm(as_floats(stored) - expected) < 0.05 * np.linalg.norm(expected)


def test_older_files_give_the_same_model(converted, tmp_path):
    def built(file):
        model = Original(Source(str(file.write(tmp_path / "a.gguf")))).build()
        return model.graphs, {name: weight.whole().tobytes() for name, weight in model.weights.items()}

    gpt_oss, qwen, gate = converted("gpt-oss")[1], converted("qwen3.5-moe")[1], "blk.0.ffn_gate_inp_shexp.weight"
    assert built(gpt_oss.changed({"gpt-oss.rope.scaling.yarn_truncate": None})) == built(gpt_oss)
    assert built(qwen.changed(tensors={gate: qwen.tensors[gate][0]})) == built(qwen)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"gpt-oss.expert_used_count": None}, {}, "lacks expert_used_count"),
        ({"gpt-oss.expert_used_count": 9}, {}, "chooses 9 of 8 experts"),
        ({}, dict.fromkeys((DOWN, DOWN.replace("1", "0"))), "lacks the tensors of its experts"),
        ({}, {DOWN: np.ones((7, 128, 96), "<f4")}, r"down_proj.weight has shape \[896, 96\]"),
        ({}, {DOWN: np.ones(96, "<f4")}, r"ffn_down_exps.weight cannot have the shape \[96\]"),
        ({}, {DOWN: (Type.MXFP4, np.full((8, 128, 51), 255, "u1"))}, "NaN or infinity"),
        ({}, {"blk.1.ffn_up_exps.scale": np.ones(8, "<f4")}, "does not account for: blk.1.ffn_up_exps.scale"),
    ],
)
def test_experts_that_do_not_fit(converted, tmp_path, settings, tensors, message):
    with pytest.raises(edgekit.CheckpointError, match=message):
        export(converted("gpt-oss")[1].changed(settings, tensors), tmp_path)
