"""Drafters that do not fit are refused by name, before any long work, and leave nothing behind."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import edgekit
from edgekit.exporters.compression import variants
from support.checkpoints import edit_json, edit_tensors
from support.draft_heads import KEPT
from support.drafting import ask_always


@pytest.fixture
def copy_of(heads, tmp_path):
    return lambda kind: shutil.copytree(heads(kind)[0], tmp_path / "head")


@pytest.fixture
def refused(deep_checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr(variants, "measure_importance")

    def check(folder, message):
        with pytest.raises(edgekit.CheckpointError, match=f"Cannot use the draft {folder}.*{message}"):
            edgekit.export(deep_checkpoint, tmp_path / "out", draft=folder)
        assert not list(tmp_path.glob("*out*"))

    return check


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle", {"hidden_size": 256}, "hidden_size is 256, but the model's is 128"),
        ("eagle", {"vocab_size": 300}, "vocab_size is 300, but the model's is 263"),
        ("eagle", {"bias": False}, r"does not account for: fc\.bias"),
        ("eagle3-safeailab", {"target_hidden_size": 64}, "target_hidden_size is 64"),
        ("eagle3-safeailab", {"num_key_value_heads": 2}, r"k_proj\.weight has shape"),
        ("eagle3-safeailab", {"norm_before_fc": True}, r"lacks the tensor input_norm\.weight"),
        ("eagle3-specforge", {"aux_hidden_states_layer_ids": [1, 3, 5]}, r"\[1, 3, 7\], and .* means \[2, 4, 6\]"),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [1, 9]}, "layer 9, but the model has 8"),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": "1,7"}, "list of numbers"),
        ("eagle3-speculators", {"speculators_model_type": "peagle"}, "type 'peagle' is not supported"),
        ("assistant", {}, "last sliding layer, and this model has none"),
        ("mtp", {"hidden_size": 256}, "hidden_size is 256, but the model's is 128"),
        ("dflash", {"dflash_config": {"mask_token_id": 999}}, "mask_token_id must be in the vocabulary"),
        ("hydra", {"hydra_head_arch": "cross-attn"}, "variant 'cross-attn'"),
        ("hydra", {"grounded_heads": False}, r"hydra_mlp\.0\.0\.linear\.weight has shape"),
    ],
)
def test_configs(copy_of, refused, kind, changes, message):
    edit_json((folder := copy_of(kind)) / "config.json", **changes)
    refused(folder, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("d2t"), "lacks the tensor d2t"),
        (lambda t: t["d2t"].__setitem__(1, -1), "d2t is broken"),
        (lambda t: t["d2t"].__setitem__(-1, 200), "d2t is broken"),
        (lambda t: t.update(d2t=KEPT.numpy()), "d2t is broken"),
        (lambda t: t.update(d2t=t["d2t"].astype(np.float32)), "d2t is F32"),
        (lambda t: t.update(t2d=~t["t2d"]), "d2t and t2d name different tokens"),
        (lambda t: t.pop("midlayer.mlp.up_proj.weight"), r"lacks the tensor midlayer\.mlp\.up_proj\.weight"),
        (lambda t: t.update(extra=np.zeros(1)), "does not account for: extra"),
    ],
)
def test_tensors(copy_of, refused, change, message):
    edit_tensors(folder := copy_of("eagle3-specforge"), change)
    refused(folder, message)


def test_a_variant_is_known_by_its_tensors(copy_of, refused):
    edit_tensors(folder := copy_of("dspark"), lambda each: each.update({"markov_head.joint_proj.weight": np.zeros(2)}))
    refused(folder, "DSpark with a recurrent")


def test_another_tokenizer(copy_of, refused):
    path = (folder := copy_of("draft-model")) / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(content))
    refused(folder, "tokenizer differs.*is 'b' there, and 'a' in the model")


def test_a_pickle_that_would_run_code(copy_of, refused, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    folder = copy_of("medusa")
    torch.save({"0.0.linear.weight": Payload()}, folder / "medusa_lm_head.pt", pickle_module=pickle)
    refused(folder, "holds more than tensors")
    assert not (tmp_path / "ran").exists()


def test_folders_that_hold_no_drafter(tmp_path, refused):
    (folder := tmp_path / "head").mkdir()
    refused(folder, r"has no config\.json")
    (folder / "config.json").write_text("{}")
    refused(folder, "has none of")
    torch.save({"weight": torch.zeros(1)}, folder / "pytorch_model.bin")
    refused(folder, "is none of EAGLE")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "swift:2"}, "between 0 and 1"),
        ({"draft": "swift", "draft_vocab": "many"}, "draft_vocab"),
        ({"draft_vocab": 100}, "there is none"),
        ({"draft": "swift", "quant": "int8"}, "already a bundle"),
        ({"draft_corpus": "nowhere.txt"}, "Cannot read nowhere.txt"),
    ],
)
def test_options(deep_bundles, tmp_path, options, message):
    with pytest.raises(edgekit.InputError, match=message):
        edgekit.export(deep_bundles("fp32"), tmp_path / "out", **options)


@pytest.mark.parametrize(
    "change",
    [
        {"method": "oracle"},
        {"levels": ["nowhere"]},
        {"settings": {}},
        {"name": "../x"},
        {"context": None},
        {"levels": ["target"]},
    ],
    ids=str,
)
def test_a_damaged_entry_in_the_manifest(drafted, tmp_path, change):
    folder = shutil.copytree(drafted("dflash"), tmp_path / "bundle")
    (entry,) = json.loads((folder / "edgekit.json").read_text())["drafts"]
    edit_json(folder / "edgekit.json", drafts=[entry | change])
    with pytest.raises(edgekit.BundleError, match=r"damaged: .*(drafter|drafts\[0\]\.name)"):
        edgekit.load(folder)


def test_nan_in_a_drafter_only_turns_it_off(copy_of, deep_bundles, tmp_path):
    edit_tensors(folder := copy_of("eagle3-specforge"), lambda t: t["fc_norm.0.weight"].fill(3e38))
    with edgekit.load(edgekit.export(deep_bundles("fp32"), tmp_path / "out", draft=folder, warm_seconds=0)) as model:
        plain = model.generate("Hi", max_tokens=9, draft="none").token_ids
        ask_always(model, 8)
        result = model.generate("Hi", max_tokens=9)
    assert (result.token_ids, result.stats.drafted_tokens) == (plain, 0)
