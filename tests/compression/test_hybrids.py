"""Calibrating and pruning the families that have recurrent layers, shared caches or per-layer inputs."""

import functools
from dataclasses import replace

import pytest

import edgekit
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.pruning.layer_removal import droppable
from edgekit.exporters.source_model import Original
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import INT8
from support.checkpoints import RECURRENT, as_floats, relative_error, save_checkpoint
from support.sources import forget_source
from support.variants import TEXT, UNSEEN, divergence, is_sparse, size_of

FAMILIES = ["gemma4", "gemma4u", *RECURRENT]
QUICK = {"calibration_tokens": 700, "warm_seconds": 0, "progress": False}
TABLE = "model.embed_tokens_per_layer.weight"
VARIANTS = {
    "int4": {},
    "narrow": {"quant": "fp32", "prune": "width:0.1"},
    "all": {"prune": ["depth:0.3", "width:0.1", "2:4"], "quant": "int8"},
}


@pytest.fixture(scope="module")
def compressed(checkpoints, tmp_path_factory):
    @functools.cache
    def export(family):
        folder = tmp_path_factory.mktemp("compressed")
        return edgekit.export(checkpoints(family), folder, calibrate=TEXT, variants=VARIANTS, **QUICK)

    return export


@pytest.mark.parametrize("family", FAMILIES)
def test_calibration_lowers_the_divergence_at_the_same_size(checkpoints, bundles, compressed, family):
    source, calibrated = checkpoints(family), compressed(family) / "int4"
    assert divergence(source, calibrated) < 0.9 * divergence(source, bundles(family))
    assert Bundle(calibrated).weight_bytes == Bundle(bundles(family)).weight_bytes


@pytest.mark.parametrize("family", FAMILIES)
def test_pruned_models_run_alike_on_both_backends_and_know_their_source(checkpoints, bundles, compressed, family):
    folder, logits = compressed(family), []
    for backend in ("cpu", "ort-cpu"):
        with edgekit.load(folder / "narrow", backend=backend) as model:
            logits.append(model.logits(UNSEEN[:80]))
    assert relative_error(*logits) < 1e-4
    assert 0 < divergence(checkpoints(family), folder / "narrow") < 0.3
    whole, pruned = Model.of(Bundle(bundles(family))), Model.of(Bundle(folder / "all"))
    assert Model.of(Bundle(folder / "narrow")).layer_sizes == whole.layer_sizes
    assert pruned.facts["layers"] == whole.facts["layers"] - 1
    with edgekit.load(folder / "all", backend="cpu") as model:
        plain, drafted = (model.generate("abcabcabc", max_tokens=20, draft=draft) for draft in ("none", "auto"))
    assert plain.token_ids == drafted.token_ids
    assert Original.of([Bundle(forget_source(folder / name)) for name in VARIANTS], str(checkpoints(family)))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("qwen3.5", {"mlp", "attention"}),
        ("gemma4", {"mlp"}),
        ("lfm3", {"mlp"}),
        ("gemma4u", {"mlp", "attention"}),
    ],
)
def test_the_most_width_comes_only_from_blocks_whose_units_stand_alone(checkpoints, bundles, tmp_path, family, kinds):
    export = functools.partial(edgekit.export, checkpoints(family), tmp_path, calibrate=TEXT, quant="fp32", **QUICK)
    with pytest.raises(edgekit.InputError, match="can lose at most") as refusal:
        export(prune="width:0.9")
    pruned = Bundle(export(prune=f"width:{str(refusal.value).split()[-1].rstrip('.')}"))
    whole = Bundle(bundles(family))
    assert {
        b.kind for b in whole.target.blocks if pruned.weights[b.writer].shape != whole.weights[b.writer].shape
    } == kinds
    assert divergence(checkpoints(family), pruned.folder) < 1.5


@pytest.mark.parametrize(
    ("family", "dropped", "free"),
    [("gemma4", [], [2, 3]), ("nemotron", [], [0, 1, 3]), ("lfm3", [], [0, 1, 2]), ("lfm3", [0], [1])],
)
def test_lenders_and_the_last_attention_are_never_dropped(bundles, family, dropped, free):
    assert droppable(Model.of(Bundle(bundles(family))), dropped) == free


@pytest.mark.parametrize(("family", "share", "left"), [("gemma4", 0.5, {0, 1}), ("nemotron", 0.75, {2})])
def test_all_other_layers_can_be_dropped(checkpoints, tmp_path, family, share, left):
    folder = edgekit.export(checkpoints(family), tmp_path, calibrate=TEXT, prune=f"depth:{share}", **QUICK)
    assert {block.layer for block in Bundle(folder).target.blocks[1:-1]} == left
    with edgekit.load(folder, backend="cpu") as model:
        assert len(model.generate("Hi", max_tokens=5).token_ids) == 5


def test_a_depth_that_needs_a_lender_is_refused(checkpoints, tmp_path):
    with pytest.raises(edgekit.InputError, match="drop 3 of the model's 4 layers, and it can lose only 2"):
        edgekit.export(checkpoints("gemma4"), tmp_path, prune="depth:0.75")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("qwen3.5", [4, 2, 256]), ("lfm3", [4, 2, 256]), ("gemma4", [4, 2, 256]), ("granite4h", [4, 2, 192])],
)
def test_a_layer_s_sizes_are_those_of_the_first_attention_and_mlp(bundles, family, sizes):
    assert Model.of(Bundle(bundles(family))).layer_sizes == sizes


def test_gates_stay_dense_and_in_int8_at_any_size(checkpoints, tmp_path):
    folder = edgekit.export(checkpoints("qwen3.5"), tmp_path, calibrate=TEXT, max_size="760KB", prune="2:4", **QUICK)
    bundle = Bundle(folder)
    mixed, gate, *gates = (bundle.weights[name] for name in bundle.target.blocks[1].readers)
    assert size_of(folder) <= 760_000 and is_sparse(as_floats(mixed)) and is_sparse(as_floats(gate))
    assert [(each.element, is_sparse(as_floats(each))) for each in gates] == [(INT8, False)] * 2


def test_a_size_is_met_without_ever_holding_the_mapped_table(tmp_path, monkeypatch):
    source = save_checkpoint(tmp_path / "in", "gemma4", vocab_size=1500, vocab_size_per_layer_input=1500)
    build, reads = Original.build, []

    def watched(original):
        model = build(original)
        table = model.weights[TABLE]
        spy = LazyWeight(table.shape, lambda start, stop: reads.append(stop - start) or table.rows(start, stop))
        return replace(model, weights=model.weights | {TABLE: spy})

    monkeypatch.setattr(Original, "build", watched)
    monkeypatch.setattr("edgekit.exporters.writers.weights._VALUES_AT_ONCE", 1 << 17)
    folder = edgekit.export(source, tmp_path / "out", calibrate=TEXT, max_size="1.2MB", **QUICK)
    assert 1_050_000 < size_of(folder) <= 1_200_000 and divergence(source, folder) < 0.1
    assert max(reads) <= 1024 and sum(count for count in reads if count > 1) == 2 * 1500  # to hash it, and to write it
