"""A bundle may come from anyone. It runs or is refused, and never reaches outside its folder or its limits."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import edgekit
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.text import chat_template
from edgekit.runtimes.text.chat_template import ChatTemplate
from support import fuzzing
from support.checkpoints import edit_json, relative_error
from support.cpu_kernels import with_one_set
from support.vision import logits_after

SEEDS = int(os.environ.get("EDGEKIT_FUZZ_SEEDS", 100))
FIRST_FORMAT = Path(__file__).parent / "fixtures" / "format-1"
SECOND_RELEASE = FIRST_FORMAT.with_name("release-0.2.0")


def test_a_bundle_of_the_first_format_still_writes_its_text(backend):
    expected = json.loads(FIRST_FORMAT.with_suffix(".json").read_text())
    with edgekit.load(FIRST_FORMAT, backend=backend) as model:
        assert model.generate(expected["prompt"], max_tokens=12).token_ids == expected["token_ids"]
        assert model.generate(expected["prompt"], max_tokens=12, draft="eagle3").token_ids == expected["token_ids"]


def test_a_bundle_of_the_first_format_still_gives_its_logits(backend):
    """Of the model and its drafter, as that release's cpu and cuda backends gave them. Only a CPU rounds to INT8."""
    bundle, expected = Bundle(FIRST_FORMAT), np.load(FIRST_FORMAT.with_suffix(".npz"))
    tokens, rows = expected["tokens"].tolist(), list(range(len(expected["tokens"])))
    with closing(open_backend(backend, bundle, BackendOptions(64, 1))) as opened:
        states = opened.new_states(len(rows), bundle.target.output_width)
        for graph, flow in {"target": {"writes": (states, 0)}, "eagle3.first": {"reads": (states, rows)}}.items():
            (scores,) = opened.run(graph, [Segment.chain(opened.new_sequence(graph), tokens, rows)._replace(**flow)])
            stored, limit = (expected[f"{graph}.gpu"], 0.01) if opened.uses_gpu else (expected[graph], 0.05)
            assert relative_error(scores.logits, stored) < limit


@pytest.mark.parametrize("name", ["vision", "experts"])
def test_a_bundle_and_a_prefix_of_0_2_0_still_open_whole(name):
    """Both are hybrids in the default mix of widths. The prefix was saved with another type of cache."""
    pictures = [{"type": "image", "image": SECOND_RELEASE / "picture.png"}] * (name == "vision")
    chat = [{"role": "user", "content": [*pictures, {"type": "text", "text": "Why?"}]}]
    with edgekit.load(SECOND_RELEASE / name, backend="cpu") as model:
        assert relative_error(logits_after(model, chat, [*range(20)]), np.load(SECOND_RELEASE / f"{name}.npy")) < 0.05
    with edgekit.load(SECOND_RELEASE / name, backend="cpu") as model:
        model.load_prefix(SECOND_RELEASE / f"{name}.prefix")
        chat += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "How?"}]
        stats = model.generate(chat, max_tokens=1).stats
        assert stats.cached_tokens and not stats.encoded_tokens


@pytest.mark.parametrize("change", [fuzzing.change_manifest, fuzzing.change_table])
def test_fuzzed_manifests_and_tables(change):
    outcomes = fuzzing.fuzz(FIRST_FORMAT, change, fuzzing.use_as_a_user, range(SEEDS))
    assert outcomes["ran"] and outcomes["refused"]


def test_what_fuzzing_has_found(tmp_path):
    def assert_refused(message, name, content):
        folder = shutil.copytree(FIRST_FORMAT, tmp_path / message)
        (folder / name).write_bytes(content) if name == "edgekit.json" else fuzzing.rewrite(folder, name, content)
        with pytest.raises(edgekit.BundleError, match=message):
            fuzzing.use_as_a_user(folder)

    manifest = json.loads((FIRST_FORMAT / "edgekit.json").read_text())
    manifest["drafts"][0]["method"] = []
    assert_refused("method", "edgekit.json", json.dumps(manifest).encode())
    model = onnx.load(FIRST_FORMAT / "target.onnx", load_external_data=False)
    model.graph.input[-1].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    assert_refused("is uint8", "target.onnx", model.SerializeToString())
    table = safetensors.numpy.load_file(FIRST_FORMAT / "corpus.safetensors") | {"suffixes": np.array(1)}
    assert_refused("wrong type or shape", "corpus.safetensors", safetensors.numpy.save(table))


def test_fuzzed_graphs_under_the_sanitisers(bundles, tmp_path):
    """Only plain C is built, since the other sets share its addressing and take long to compile."""
    flags = ["-shared", "-fPIC", "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["gcc", *flags, *with_one_set("plain"), "-lm", "-o", tmp_path / "kernels.so"], check=True)
    found = (
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    )
    environment = {"LD_PRELOAD": " ".join(map(str.strip, found)), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, fuzzing.__file__, tmp_path / "kernels.so", str(SEEDS), FIRST_FORMAT, bundles("gemma2")]
    outcomes = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert outcomes["ran"] and outcomes["refused"]


@pytest.mark.parametrize("name", ["edgekit.json", "weights.bin", "chat_template.jinja"])
def test_links_and_pipes(bundle, tmp_path, name):
    (bundle / name).symlink_to((bundle / name).rename(tmp_path / "outside"))
    with pytest.raises(edgekit.BundleError, match=f"{name} is a link that leaves"):
        edgekit.load(bundle)
    (bundle / name).unlink()
    os.mkfifo(bundle / name)
    with pytest.raises(edgekit.BundleError, match=f"{name} is not a plain file"):
        edgekit.load(bundle)


def test_a_bundle_in_the_hub_s_cache_opens(bundle, tmp_path, host_backend):
    blobs, snapshot = bundle.rename(tmp_path / "blobs"), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(blobs.iterdir())):
        (snapshot / path.name).symlink_to(f"../../blobs/{path.rename(blobs / str(number)).name}")
    with edgekit.load(snapshot, backend=host_backend) as model:
        assert model.generate("Hi", max_tokens=1).token_ids


def test_onnx_runtime_runs_our_function_bodies_and_not_a_bundle_s(bundle, bundles):
    model = onnx.load(bundle / "target.onnx", load_external_data=False)
    for function in model.functions:
        function.node[-1].op_type = "NoSuchOperator"
    fuzzing.rewrite(bundle, "target.onnx", model.SerializeToString())
    with edgekit.load(bundle, backend="ort-cpu") as changed, edgekit.load(bundles("llama"), backend="ort-cpu") as whole:
        assert np.array_equal(changed.logits([1, 2, 3]), whole.logits([1, 2, 3]))


def test_an_attribute_can_neither_read_another_file_nor_hold_a_graph(bundle):
    secret = onnx.TensorProto(
        dims=[4], data_type=2, data_location=1, external_data=[{"key": "location", "value": "../x"}]
    )
    original = (bundle / "target.onnx").read_bytes()
    for value, message in ((secret, r"names the file \.\./x"), (onnx.GraphProto(name="body"), "can hold code")):
        model = onnx.load_from_string(original)
        node = next(x for x in model.graph.node if x.op_type == "QuantizedLinear")
        node.attribute.append(onnx.helper.make_attribute("a", value))
        fuzzing.rewrite(bundle, "target.onnx", model.SerializeToString())
        with pytest.raises(edgekit.BundleError, match=message):
            edgekit.load(bundle, backend="ort-cpu")


def test_sizes_and_nesting(bundle):
    os.truncate(bundle / "target.onnx", 65 << 20)
    with pytest.raises(edgekit.BundleError, match="limit of 64 MiB"):
        edgekit.load(bundle)
    edit_json(bundle / "edgekit.json", source={"name": json.loads("[" * 20 + "]" * 20)})
    with pytest.raises(edgekit.BundleError, match="nested more than 16"):
        edgekit.load(bundle)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "runs for over 0.3 s"),
        ("{{ 9 ** (9 ** 9) }}", "runs for over"),
        ("{{ messages[0].role * 10 ** 10 }}", "needs over 512 MiB"),
        ("{{ messages[0].role * 10 ** 7 }}", "writes more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include 'other' %}", "no loader"),
    ],
)
def test_a_template_has_limits_and_the_next_still_works(monkeypatch, source, message):
    monkeypatch.setattr(chat_template, "MOST_SECONDS", 0.3 if "runs for" in message else 300)
    monkeypatch.setattr(chat_template, "WORKER", chat_template._Worker())
    with pytest.raises(edgekit.InputError, match=message):
        ChatTemplate(source, {}).render([{"role": "user"}], {})
    assert ChatTemplate("{{ messages | length }}", {}).render([], {}) == "0"


def test_python_files_in_the_working_folder_are_not_imported(tmp_path, monkeypatch):
    for name in ("types", "runpy", "pkgutil", "json"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chat_template, "WORKER", chat_template._Worker())
    assert ChatTemplate("fine", {}).render([], {}) == "fine"
