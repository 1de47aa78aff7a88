"""Calibrated, sized and pruned bundles, as a user makes them."""

import functools
import re
import shutil

import numpy as np
import pytest

import edgekit
from edgekit.exporters.model import Model
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.source_model import Original
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import graph_inputs
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import as_floats, edit_tensors, random_tokens, reference_logits, save_checkpoint
from support.counting import LEAST, count_steps
from support.setups import stand_in
from support.variants import IDLE_CHANNELS, IDLE_LAYER, NOISE, QUICK, TEXT, UNSEEN, divergence, is_sparse, size_of


def layer_matrices(folder):
    return {name: weight for name, weight in Bundle(folder).weights.items() if name.endswith("_proj.weight")}


def test_calibration_lowers_the_divergence_at_the_same_size(original, variants, export):
    plain = export(calibrate=None, calibration_tokens=None)
    assert divergence(original, variants["int4"]) < 0.85 * divergence(original, plain)
    assert Bundle(variants["int4"]).weight_bytes == Bundle(plain).weight_bytes


def test_the_model_can_write_its_own_text(original, variants, export):
    folder = export(calibrate="auto", calibration_tokens=600)
    assert Bundle(folder).manifest.options["calibration"] == {"tokens": 600, "text": "own"}
    assert divergence(original, folder, NOISE) < divergence(original, variants["int4"], NOISE)
    assert [path.name for path in folder.parent.iterdir()] == ["out"]


def test_a_size_is_met_and_beats_one_precision(original, variants):
    assert 640_000 < size_of(variants["sized"]) <= 700_000
    assert divergence(original, variants["sized"]) < 0.9 * divergence(original, variants["int4-32"])
    assert size_of(variants["all"]) <= 500_000


@pytest.mark.parametrize("warm_seconds", [0, 600])
def test_the_smallest_size_that_is_named_can_be_had(export, warm_seconds):
    export = functools.partial(export, warm_seconds=warm_seconds)
    with pytest.raises(edgekit.InputError, match="smallest possible is") as refusal:
        export(max_size="100KB")
    kilobytes = int(re.search(r"is (\d+)KB", str(refusal.value))[1])
    with pytest.raises(edgekit.InputError, match="smallest possible is"):
        export(max_size=f"{kilobytes - 1}KB")
    assert size_of(export(max_size=f"{kilobytes}KB")) <= kilobytes * 1000


def test_a_size_makes_room_for_drafters_or_says_that_it_cannot(variants, export):
    with pytest.raises(edgekit.InputError, match=r"smallest possible is 8\d\dKB"):
        export(max_size="700KB", draft=variants["all"])
    folder = export(max_size="1.16MB", draft=variants["all"])
    assert 1_090_000 < size_of(folder) <= 1_160_000 and Bundle(folder).drafts


def test_a_pruned_model_is_planned_for_with_its_own_drafter(export):
    bundle = Bundle(export(prune="depth:0.25", draft="swift", device="rtx-4090", context=99))
    assert bundle.manifest.default_context == 99 and len(bundle.target.caches) == 6 and bundle.drafts


def test_a_variant_s_precision_replaces_the_common_size(export):
    folder = export(max_size="100KB", variants={"fine": {"quant": "int8"}})
    assert {matrix.format.bits for matrix in layer_matrices(folder / "fine").values()} == {8}


def test_depth_drops_the_layer_that_does_least(original, variants):
    bundle = Bundle(variants["depth"])
    assert bundle.manifest.source["dropped_layers"] == [IDLE_LAYER] and len(bundle.target.caches) == 6
    assert not any(f"layers.{IDLE_LAYER}." in name for name in bundle.weights)
    assert divergence(original, bundle.folder) < 1.1 * divergence(original, variants["int4"])


def test_width_removes_what_does_least_in_whole_chunks(original, variants):
    whole, narrow = layer_matrices(variants["int4"]), layer_matrices(variants["width-fp32"])
    assert 0.55 < sum(np.prod(m.shape) for m in narrow.values()) / sum(np.prod(m.shape) for m in whole.values()) <= 0.6
    assert all(matrix.shape[1] % 64 == 0 for matrix in narrow.values())
    assert narrow[f"model.layers.{IDLE_LAYER}.self_attn.k_proj.weight"].shape == (32, 128)
    up = narrow["model.layers.0.mlp.up_proj.weight"]
    assert len(up) <= 256 - len(range(256)[IDLE_CHANNELS]) and np.abs(up).max(axis=1).min() > 0.01
    assert divergence(original, variants["width-fp32"]) < 0.1


def test_a_constant_channel_goes_into_the_bias(checkpoints, tmp_path, export):
    folder = shutil.copytree(checkpoints("llama3"), tmp_path / "in")

    def make_constant(tensors):
        for part in ("gate", "up"):
            tensors[f"model.layers.1.mlp.{part}_proj.weight"][:64] = 0
            tensors[f"model.layers.1.mlp.{part}_proj.bias"][:64] = 2

    edit_tensors(folder, make_constant)
    pruned = export(model=folder, prune="width:0.08", quant="fp32")
    assert layer_matrices(pruned)["model.layers.1.mlp.down_proj.weight"].shape == (128, 192)
    assert divergence(folder, pruned) < 1e-4


@pytest.mark.parametrize("name", ["sparse", "sparse-int8", "all"])
def test_two_of_four_stay_zero_through_quantization(variants, name):
    matrices = [as_floats(matrix) for matrix in layer_matrices(variants[name]).values()]
    assert all(is_sparse(matrix) and (matrix != 0).mean() > 0.35 for matrix in matrices)


@pytest.mark.twin
@pytest.mark.parametrize(("prune", "flags"), [("2:4", ["SPARSE_WEIGHTS"]), ("depth:0.25", [])])
def test_tensorrt_is_told_of_sparse_weights(export, monkeypatch, empty_cache, prune, flags):
    folder, library = export(prune=prune, quant="int8", format="tensorrt"), stand_in("tensorrt", "11.4", monkeypatch)
    edgekit.load(folder, backend="tensorrt").close()
    assert library.state.flags == flags
    assert ("--sparsity=enable" in (folder / "tensorrt/target.trtexec").read_text()) == bool(flags)


@pytest.mark.parametrize("name", ["sized", "width", "all"])
def test_every_backend_runs_mixed_precisions_and_uneven_layers(variants, backend, name):
    bundle, tokens = Bundle(variants[name]), UNSEEN[:80]
    inputs = graph_inputs(0, tokens, list(range(-1, 79)), list(range(80)))
    *_, (_, _, expected) = evaluate(bundle.target, Model.of(bundle).weights, inputs)
    with edgekit.load(bundle.folder, backend=backend) as model:
        assert kl_divergence(expected, model.logits(tokens)).mean() < 2e-3
        assert model.generate("abcabcabc", max_tokens=12).token_ids


def test_a_pruned_copy_drafts_for_its_original_and_shares_its_weights(variants, tmp_path, monkeypatch):
    count_steps(monkeypatch, 0.004)
    folder = edgekit.export(variants["int4"], tmp_path / "out", draft=variants["depth"], warm_seconds=0.5)
    bundle = Bundle(folder)
    assert bundle.weight_bytes == Bundle(variants["int4"]).weight_bytes
    assert bundle.drafts["draft-model"].facts["acceptance"][0] > 0.6
    with edgekit.load(folder, backend="cpu") as model:
        plain, drafted = (model.generate("Hi", max_tokens=40, draft=draft) for draft in ("none", "draft-model"))
    assert plain.token_ids == drafted.token_ids


def test_heads_and_trimming_work_on_pruned_layers(variants, export, tmp_path):
    """A head that was trained for the whole model names layers that the pruned one has lost."""
    quick = {"minutes": LEAST, "data_minutes": LEAST, "progress": False}
    heads = [
        edgekit.train(variants[name], tmp_path / method, method=method, **quick)
        for name, method in (("int4", "eagle3"), ("all", "hydra++"))
    ]
    (domain := tmp_path / "domain").write_text("Some words")
    folder = export(prune=["depth:0.5", "width:0.3"], draft=[*heads, "swift"], draft_vocab=64, vocab_from=domain)
    with edgekit.load(folder, backend="cpu") as model:
        texts = [model.generate("Hi", max_tokens=20, draft=name).token_ids for name in ("none", *Bundle(folder).drafts)]
    assert texts == [texts[0]] * 4


@pytest.mark.parametrize("family", ["gemma2", "granite4", "phi4", "ministral3", "muse"])
def test_other_families_are_calibrated_pruned_and_trimmed(checkpoints, tmp_path, family):
    variants = {"int8": {"quant": "int8"}, "narrow": {"quant": "fp32", "prune": "width:0.1"}}
    options = {"calibrate": TEXT, "vocab_from": TEXT, "draft": "swift", "variants": variants}
    folder, tokens = edgekit.export(checkpoints(family), tmp_path / "out", **options, **QUICK), random_tokens(40)
    expected = reference_logits(checkpoints(family), tokens)[:, :256]
    for name, limit in {"int8": 0.005, "narrow": 0.5}.items():
        with edgekit.load(folder / name) as model:
            assert 0 < kl_divergence(expected, model.logits(tokens)[:, :256]).mean() < limit


def test_a_size_uses_quantized_scales_where_rows_are_whole_super_blocks(export, tmp_path):
    wide = save_checkpoint(tmp_path / "in", "llama2", hidden_size=256, num_hidden_layers=1)
    folder = export(model=wide, max_size="400KB")
    assert 370_000 < size_of(folder) <= 400_000
    assert "iq4, groups of 32, int6 scales" in {str(matrix.format) for matrix in layer_matrices(folder).values()}
    assert Original.of([Bundle(folder)], str(wide)) and divergence(wide, folder) < 0.2
