"""A GGUF file wherever a checkpoint is taken, and the files that are refused."""

import functools
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import edgekit
from edgekit.api import find_bundle
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.gguf.files import tagged_parts
from edgekit.model_cache import cached_bundle_path
from edgekit.planning.planned_model import PlannedModel
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.weights import as_floats
from support.gguf_files import llama_in_blocks
from support.sources import MODULE, save_lora

ONES = np.ones((4, 32), "<f4")


@pytest.fixture
def export(tmp_path_factory):
    return lambda model, **options: Bundle(
        edgekit.export(model, tmp_path_factory.mktemp("bundle"), warm_seconds=0, **options)
    )


def same_weights(first, second):
    own, theirs = first.weights, second.weights
    return own.keys() == theirs.keys() and all(np.array_equal(as_floats(own[x]), as_floats(theirs[x])) for x in own)


def test_split_files_by_any_part_or_by_their_folder(llama, export, tmp_path):
    (folder := tmp_path / "split").mkdir()
    whole = export(llama.write(tmp_path / "a.gguf"), quant="fp32")
    last = llama.write(folder / "a.gguf", split_max_tensors=8)
    (folder / "mmproj-f16.gguf").touch()
    (folder / "config.json").write_text("{}")
    for bundle in (export(last, quant="fp32"), export(folder, quant="fp32")):
        assert (
            same_weights(bundle, whole) and bundle.manifest.source["weights_id"] == whole.manifest.source["weights_id"]
        )
    assert cached_bundle_path(str(last)) == cached_bundle_path(str(folder))
    (folder / "a-00002-of-00003.gguf").rename(tmp_path / "b.gguf")
    refusals = {last: "has no a-00002-of-00003.gguf", tmp_path / "b.gguf": "part 2 of 3", tmp_path: "a.gguf, b.gguf"}
    for model, message in refusals.items():
        with pytest.raises(edgekit.CheckpointError, match=message):
            export(model)


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16])
def test_a_float_file_takes_every_option(llama, export, tmp_path, kind):
    file = llama.quantized(kind)
    path, added = file.write(tmp_path / "a.gguf"), save_lora(tmp_path / "adapter", "elsewhere")
    tuned = export(path, adapter=tmp_path / "adapter", quant="fp32").weights[f"{MODULE}.weight"]
    assert np.allclose(tuned, file.floats("blk.1.attn_output.weight") + added, atol=1e-6)
    bundle = export(path, group_size=32)
    assert str(bundle.weights[f"{MODULE}.weight"].format) == "int4, groups of 32"
    assert "imported" not in bundle.manifest.options


def test_a_quantized_file_is_not_rounded_again(llama, export, tmp_path):
    path = llama.quantized(Type.Q4_0).write(tmp_path / "a.gguf")
    save_lora(tmp_path / "adapter", "elsewhere")
    for options in ({"max_size": "1MB"}, {"calibrate": "auto"}, {"adapter": tmp_path / "adapter"}):
        with pytest.raises(edgekit.EdgekitError, match="quantized"):
            export(path, **options)


def test_a_draft_model_and_a_plan_have_the_file_s_formats(converted, export, tmp_path):
    path = llama_in_blocks(Type.Q3_K, Type.Q5_1, Type.IQ2_XS, Type.IQ4_XS).write(tmp_path / "a.gguf")
    planned, own = PlannedModel(str(path)), export(path).weights
    formats = {name: WeightFormat.of(weight) for name, weight in own.items()}
    assert {name: x.format for name, x in planned.in_precision(planned.fixed).weights.items()} == formats
    assert not any(weight.format.group_size for weight in planned.widened().model.weights.values())
    name, target = "model.embed_tokens.weight", converted("llama")[0]
    assert np.array_equal(as_floats(export(target, draft=path).weights[f"draft-model/{name}"]), as_floats(own[name]))
    assert PlannedModel(str(target)).draft(str(path)).weights[f"+{path}/{name}"].format == formats[name]


def test_the_model_cache_follows_the_file_s_content(llama, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr("edgekit.api.export", functools.partial(edgekit.export, warm_seconds=0))
    path = str(llama.quantized(Type.Q4_0).write(tmp_path / "a.gguf"))
    first = find_bundle(path)
    assert find_bundle(path) == first
    llama.quantized(Type.Q8_0).write(tmp_path / "a.gguf")
    assert Bundle(find_bundle(path)).weights[f"{MODULE}.weight"].format.bits == 8 and not first.exists()


@pytest.mark.parametrize("family", ["llama3", "gemma4", "qwen3.5", "gpt-oss"])
def test_a_source_may_be_the_file_its_float_file_or_its_checkpoint(converted, export, tmp_path, family):
    folder, file = converted(family)
    floats, path = file.write(tmp_path / "f32.gguf"), file.quantized(Type.Q4_1).write(tmp_path / "q.gguf")
    imported, rounded = export(path), export(folder)
    for bundle, source in ((imported, path), (imported, floats), (imported, folder), (rounded, floats)):
        Original.of([bundle], str(source))
    kind = file.settings["general.architecture"]
    name = f"blk.1.ffn_down{'_exps' * (family == 'gpt-oss')}.weight"
    others = {
        "RoPE settings differ": file.changed({f"{kind}.rope.freq_base": 3e4}),
        "model.norm.weight": file.changed(tensors={"output_norm.weight": file.tensors["output_norm.weight"] + 0.01}),
        "down_proj": file.changed(tensors={name: file.tensors[name][::-1]}),
    }
    for message, other in others.items():
        for bundle in (imported, rounded):
            with pytest.raises(edgekit.InputError, match=message):
                Original.of([bundle], str(other.write(tmp_path / "other.gguf")))
    with pytest.raises(edgekit.InputError, match=r"exported from a file, q\.gguf"):
        Original.of([imported], None)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"llama.expert_count": 8}, {}, "mixture-of-experts model with the architecture 'llama'.*qwen3moe"),
        ({}, {"blk.0.ffn_up_exps.weight": ONES}, "mixture-of-experts"),
        ({"general.architecture": "clip"}, {}, "an mmproj"),
        ({"general.type": "adapter"}, {}, "a LoRA adapter"),
        ({"general.architecture": "rwkv7"}, {}, "'rwkv7', which is not supported.*qwen35"),
        ({"llama.attention.causal": False}, {}, "embeds text"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"llama.block_count": 2**30}, {}, "too few tensors"),
        ({"llama.context_length": None}, {}, r"a\.gguf lacks context_length"),
        ({"llama.attention.head_count": "four"}, {}, "head_count must be a whole number"),
        ({"llama.attention.key_length": 48, "llama.rope.dimension_count": 48}, {}, "cannot have the shape"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "without its factors"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer of a.gguf is 'bert'"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "shorter than"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor model.layers.1.mlp.up_proj"),
        ({}, {"blk.1.ffn_up.scale": ONES}, "does not account for: blk.1.ffn_up.scale"),
        ({}, {"blk.1.ffn_up.weight": ONES}, r"has shape \[4, 32\]"),
        ({}, {"blk.1.ffn_up.weight": np.ones((256, 128), "i1")}, "in I8"),
        ({}, {"blk.1.ffn_up.weight": (Type.Q8_0, np.full((256, 136), 255, "u1"))}, "NaN or infinity"),
    ],
)
def test_files_that_hold_something_else(llama, export, tmp_path, settings, tensors, message):
    with pytest.raises(edgekit.CheckpointError, match=message):
        export(llama.changed(settings, tensors).write(tmp_path / "a.gguf"))


def test_truncated_foreign_and_hostile_files(llama, export, tmp_path):
    whole = (path := llama.write(tmp_path / "a.gguf")).read_bytes()
    start, room = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + struct.pack("<Q", 1) + b"k", bytes(1 << 16)
    contents = {
        "not a GGUF file": [b"", b"PK\3\4" + room],
        "its tensors end at": [whole[:-100]],
        "header does not end": [whole[:20], whole[:2000], start + struct.pack("<IQ", 8, 1 << 60) + room],
        "header counts": [whole[:8] + struct.pack("<Q", 1 << 40) + room, start + struct.pack("<IIQ", 9, 8, 1 << 23)],
        "value of the type 9": [start + struct.pack("<IIQ", 9, 9, 1) + room],
        "version 1 of": [b"GGUF\1\0\0\0" + room],
        "big-endian": [llama.write(path, endianess=gguf.GGUFEndian.BIG).read_bytes()],
    }
    for message, each in contents.items():
        for content in each:
            path.write_bytes(content)
            with pytest.raises(edgekit.CheckpointError, match=message):
                export(path)
    with pytest.raises(edgekit.CheckpointError, match="There is no file"):
        export("models/missing.gguf")


def test_a_tag_names_one_model():
    names = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "m-UD-Q2_K_XL.gguf"]
    names += ["big-Q8_0.gguf", "small-Q8_0.gguf", *(parts := [f"Q6_K/m-Q6_K-0000{at}-of-00002.gguf" for at in (1, 2)])]
    expected = {"Q4_K": 0, "q4_k_m": 1, "F16": 2, "Q2_K_XL": 5, "small-Q8_0.gguf": 7}
    assert all(tagged_parts("me/m", names, tag) == [names[at]] for tag, at in expected.items())
    assert tagged_parts("me/m", names, "Q6_K") == parts
    assert tagged_parts("me/m", [*names, "model.safetensors"], None) == []
    with pytest.raises(edgekit.CheckpointError, match=r"several GGUF models for Q8_0.*: big-Q8_0.gguf, small"):
        tagged_parts("me/m", names, "Q8_0")


def test_nothing_but_a_gguf_file_needs_the_package():
    code = "import sys, edgekit.cli, edgekit.exporters.pipeline, edgekit.planning.search; exit('gguf' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
