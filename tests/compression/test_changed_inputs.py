"""Calibration and recovery resume only their own work, and know a compressed bundle's source by its weights."""

import shutil

import pytest

import edgekit
from edgekit.exporters import pipeline
from edgekit.exporters.quantization import mixed_precision
from edgekit.exporters.source_model import Original
from edgekit.exporters.training import recovery, trainer
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import edit_json, edit_tensors, save_checkpoint
from support.counting import LEAST
from support.packing import save_compressed, save_packed
from support.sources import MODULE, forget_source, save_lora
from support.variants import TEXT, VARIANTS


def interrupt(*_):
    raise KeyboardInterrupt


def change_a_later_row(folder):
    edit_tensors(folder, lambda tensors: tensors[f"{MODULE}.weight"][70].__imul__(-1))


def change_the_template(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="Q: {{ messages[0].content }} A:")


@pytest.mark.parametrize(
    ("calibrate", "edit", "options"),
    [
        (TEXT, change_a_later_row, {}),
        (TEXT, lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), {}),
        (TEXT, None, {"calibrate": __file__}),
        (TEXT, None, {"group_size": 32}),
        ("auto", change_the_template, {}),
        ("auto", None, {"calibration_tokens": 700}),
    ],
    ids=["weights", "config", "text", "format", "template", "tokens"],
)
def test_a_calibration_that_resumes_with_another_input_gives_that_input_s_bundle(
    checkpoint, export, tmp_path, monkeypatch, calibrate, edit, options
):
    first = {"model": checkpoint, "calibrate": calibrate, "calibration_tokens": 512}
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "_write_variant", interrupt)
        with pytest.raises(KeyboardInterrupt):
            export(**first)
    assert any((tmp_path / ".out.work").rglob("*.safetensors"))
    if edit:
        edit(checkpoint)
    resumed, fresh = (export(**first | options, output=tmp_path / name) for name in ("out", "fresh"))
    assert Bundle(resumed).identity == Bundle(fresh).identity


def test_a_search_is_repeated_only_for_another_size(checkpoints, export, monkeypatch):
    searches = []
    monkeypatch.setattr(mixed_precision, "search_factors", lambda *_: searches.append(1) or {})
    monkeypatch.setattr(pipeline, "_write_variant", interrupt)
    monkeypatch.setattr(mixed_precision, "allocate", lambda *_: {})
    for size in ("420KB", "420KB", "430KB"):
        with pytest.raises(KeyboardInterrupt):
            export(model=checkpoints("llama3"), max_size=size)
    assert len(searches) == 2


def test_recovery_resumes_only_with_the_same_inputs(bundles, checkpoint, tmp_path, monkeypatch):
    def first_step(model=None, **changes):
        options = {"source": checkpoint, "minutes": LEAST, "data_minutes": LEAST, "prompts": prompts} | changes
        with pytest.raises(KeyboardInterrupt):
            edgekit.train(model or bundles("llama"), tmp_path / "out", method="recover", progress=False, **options)
        return starts.pop()

    def run(self, *arguments):
        starts.append(self.steps)
        self.steps += 1
        self._save()
        interrupt()

    starts, prompts = [], tmp_path / "prompts"
    monkeypatch.setattr(trainer.Trainer, "run", run)
    monkeypatch.setattr(recovery._Recovery, "_divergence", lambda *_: 1.0)
    prompts.write_text("One question")
    assert [first_step(), first_step()] == [0, 1]
    changes = [
        {"model": bundles("llama", "int8")},
        {"minutes": 1},
        {"data_minutes": 2 * LEAST},
        {"samples": tmp_path / "s"},
    ]
    assert [first_step(**change) for change in changes] == [0] * 4
    prompts.write_text("Another")
    assert first_step() == 0
    change_the_template(checkpoint)
    assert first_step() == 0
    change_a_later_row(checkpoint)
    with pytest.raises(edgekit.InputError, match="is not the model that"):
        first_step()


@pytest.mark.parametrize("name", VARIANTS)
def test_without_a_record_each_variant_s_weights_tell_its_source(original, variants, tmp_path, name):
    bundle = Bundle(forget_source(shutil.copytree(variants[name], tmp_path / "bundle")))
    assert Original.of([bundle], str(original))
    other = shutil.copytree(original, tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors["model.embed_tokens.weight"].__imul__(1.001))
    with pytest.raises(edgekit.InputError, match=r"its model\.embed_tokens\.weight differs"):
        Original.of([bundle], str(other))


@pytest.mark.parametrize("name", ["int4", "sized", "depth"])
def test_and_an_adapter_shows_through_calibration(original, variants, tmp_path, name):
    bundle = Bundle(forget_source(shutil.copytree(variants[name], tmp_path / "bundle")))
    save_lora(tmp_path / "adapter", original, spread=0.1)  # a sixth of a weight: these columns are short
    with pytest.raises(edgekit.InputError, match=f"its {MODULE}.weight differs"):
        Original.of([bundle], str(tmp_path / "adapter"))


def test_an_imported_bundle_takes_its_checkpoint_or_the_float_model_behind_that(checkpoint, tmp_path):
    packed, _ = save_compressed(checkpoint, tmp_path / "packed", num_bits=4, group_size=64, strategy="group")
    bundle = Bundle(edgekit.export(packed, tmp_path / "out", warm_seconds=0))
    assert Original.of([bundle], str(packed)) and Original.of([bundle], str(checkpoint))
    edit_tensors(checkpoint, lambda tensors: tensors[f"{MODULE}.weight"].sort())
    for other in (checkpoint, save_checkpoint(tmp_path / "deeper", "llama", num_hidden_layers=3)):
        with pytest.raises(edgekit.InputError, match="is not the model that"):
            Original.of([bundle], str(other))


def test_one_whose_inputs_were_reordered_too(checkpoint, tmp_path):
    packed, _ = save_packed(checkpoint, tmp_path / "packed", desc_act=True)
    assert Original.of([Bundle(forget_source(edgekit.export(packed, tmp_path / "out", warm_seconds=0)))], str(packed))
