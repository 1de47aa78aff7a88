"""Recovery on a tiny model, with a clock that counts steps."""

import functools
import itertools
import shutil

import numpy as np
import pytest

import edgekit
from edgekit.exporters.training import recovery, trainer
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.formats import WeightFormat
from support.checkpoints import as_floats
from support.counting import count_training_steps
from support.packing import save_packed
from support.variants import NOISE, divergence, is_sparse


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """The first test fills it."""
    return tmp_path_factory.mktemp("samples")


@pytest.fixture
def recover(original, text, tmp_path, monkeypatch):
    count_training_steps(monkeypatch)
    options = {"source": original, "samples": text, "minutes": 1.5, "data_minutes": 8, "progress": False}
    return functools.partial(edgekit.train, output=tmp_path / "healed", method="recover", **options)


def layout(bundle):
    return {name: (weight.shape, str(WeightFormat.of(weight))) for name, weight in bundle.weights.items()}


@pytest.mark.parametrize("name", ["width-fp32", "all"])
def test_a_pruned_bundle_comes_closer_and_keeps_its_shapes(original, variants, recover, tmp_path, name):
    before, after = Bundle(variants[name]), Bundle(recover(variants[name]))
    assert divergence(original, after.folder, NOISE) < 0.9 * divergence(original, before.folder, NOISE)
    assert layout(after) == layout(before) and [path.name for path in tmp_path.iterdir()] == ["healed"]
    matrices = [as_floats(weight) for key, weight in after.weights.items() if key.endswith("_proj.weight")]
    assert all(map(is_sparse, matrices)) == (name == "all")


def test_a_quantized_bundle_keeps_its_codes_and_its_drafters(original, variants, recover, export):
    before = Bundle(export(calibrate=None, calibration_tokens=None, draft=variants["width"]))
    after = Bundle(recover(before.folder))
    start, end = after.manifest.options["recovery"]["held_out_kl"]
    assert end < start and after.drafts == before.drafts
    old, new = (bundle.weights["model.layers.1.mlp.up_proj.weight"] for bundle in (before, after))
    assert np.array_equal(old.codes, new.codes) and not np.array_equal(old.scales, new.scales)


@pytest.mark.parametrize(("family", "prune"), [("qwen3.5", None), ("gemma4", None), ("nemotron", "depth:0.25")])
def test_hybrids_and_shared_caches_recover_with_their_derived_vectors_intact(
    checkpoints, recover, tmp_path, family, prune
):
    options = {"prune": prune, "calibration_tokens": prune and 512, "warm_seconds": 0}
    before = Bundle(edgekit.export(checkpoints(family), tmp_path / "in", **options))
    after = Bundle(recover(before.folder, source=checkpoints(family), samples=None, minutes=0.4, data_minutes=2))
    start, end = after.manifest.options["recovery"]["held_out_kl"]
    changed = {key for key, old in before.weights.items() if (as_floats(old) != as_floats(after.weights[key])).any()}
    assert end < start and layout(after) == layout(before)
    assert changed >= {name for block in before.target.blocks[1:-1] for name in block.matrices}
    assert not any(name.endswith(".derived") or "embed" in name for name in changed)


def test_a_run_that_does_harm_changes_nothing(variants, recover, monkeypatch, caplog):
    monkeypatch.setattr(recovery, "_SCHEDULE", recovery._SCHEDULE._replace(rate=1.0))
    before, after = Bundle(variants["width"]), Bundle(recover(variants["width"], minutes=0.1))
    assert all(
        np.array_equal(as_floats(weight), as_floats(after.weights[name])) for name, weight in before.weights.items()
    )
    assert "gained nothing" in caplog.text


def test_the_gain_that_is_reported_is_that_of_the_rounded_weights(original, variants, recover):
    before, after = variants["depth"], recover(variants["depth"], minutes=0.1)
    has_gained = divergence(original, after, NOISE) < divergence(original, before, NOISE)
    assert has_gained == ("recovery" in Bundle(after).manifest.options)


def test_a_run_that_is_cut_short_resumes(variants, recover, monkeypatch):
    step, steps = trainer.Trainer._step, itertools.count(1)

    def interrupted(*arguments):
        if next(steps) == 5:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(trainer.Trainer, "_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        recover(variants["int4"], minutes=0.2)
    assert Bundle(recover(variants["int4"], minutes=0.2)).manifest.options["recovery"]["steps"] == 12
    assert next(steps) == 14


def test_what_cannot_be_recovered_is_refused(original, variants, bundles, recover, tmp_path):
    packed, _ = save_packed(original, tmp_path / "packed")
    imported = edgekit.export(packed, tmp_path / "imported", warm_seconds=0)
    for model, options, message in [
        (imported, {"source": packed}, "itself quantized"),
        (bundles("llama", "fp16"), {}, "nothing to recover"),
        (variants["depth"], {"source": None}, "Give its path with --source"),
        (variants["depth"], {"init": "head"}, "--init only to the others"),
        (variants["depth"], {"method": "medusa"}, "--source and --adapter apply only"),
        (variants["depth"], {"output": shutil.copytree(variants["depth"], tmp_path / "taken")}, "not an empty folder"),
    ]:
        with pytest.raises(edgekit.InputError, match=message):
            recover(model, **options)
