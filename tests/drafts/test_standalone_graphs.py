"""What a caller without edgekit finds in the ONNX files: valid graphs, plain names, and how they fit together."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import edgekit
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.drafters import METHODS
from support.checkpoints import FAMILIES, rehash
from support.twin_memory import cpu_session

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1"
OUTPUT = re.compile(r"logits|best|chances|states\.before_(layer_\d+|final_norm)|[\w./-]+\.new(\.\d+)?")
SOURCES = {
    "eagle3-specforge": {"first": ["target"], "next": ["eagle3.first", "eagle3.next"]},
    "eagle": {"first": ["target"], "next": ["eagle.first", "eagle.next"]},
    "mtp": {"first": ["target"], "next": ["mtp.first", "mtp.next"]},
    "assistant": {"first": ["target"], "next": ["assistant.first", "assistant.next"]},
    "medusa-2": {"head0": ["target"], "head1": ["target"], "head2": ["target"]},
    "hydra++": {"prefix": ["target"], "head0": ["hydra.prefix"], "head1": ["hydra.head0"], "head2": ["hydra.head1"]},
    "dflash": {"context": ["target"], "block": None},
    "dspark": {"context": ["target"], "block": None, "head": ["dspark.block"]},
    "dflash2": {"context": ["target"], "block": None, "head": ["dflash2.block"]},
    "draft-model": {"model": None},
    "swift": {"skipping": None},
}
"""For a drafter of each method, the graphs whose states each of its own takes."""


def checked_facts(folder):
    """Each graph's facts, by its name."""
    facts = {}
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path, load_external_data=False)
        assert [output.name for output in model.graph.output if not OUTPUT.fullmatch(output.name)] == []
        assert "position" in model.doc_string
        (facts[path.stem],) = (json.loads(each.value) for each in model.metadata_props if each.key == "edgekit.graph")
    return facts


def test_every_method_is_covered():
    assert len(SOURCES) == len(METHODS)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(bundles, family):
    assert checked_facts(bundles(family, warm_seconds=0)) == {"target": {"graph": "target", "role": "target"}}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_drafter_in_both_forms(drafted, kind, tmp_path):
    folder = edgekit.export(drafted(kind, "int4"), tmp_path / "out", format="tensorrt")
    bundle, own, rewritten = Bundle(folder), checked_facts(folder), checked_facts(folder / "tensorrt")
    (spec,) = bundle.drafts.values()
    assert own.keys() == rewritten.keys() == {"target", *spec.graphs}
    for name in spec.graphs:
        facts, graph = own[name], bundle.graphs[name]
        assert facts.items() <= rewritten[name].items()
        assert all((folder / "tensorrt" / file).exists() for file in rewritten[name]["tables"].values())
        assert (facts["role"], facts["drafter"], facts["method"]) == ("drafter", spec.name, spec.method)
        assert facts.get("token_shift", 0) == METHODS[spec.method].shift
        assert graph.layout == (bundle.graphs[facts["cache_of"]].layout if "cache_of" in facts else ())
        assert ("logit_tokens" in facts) == bool(graph.vocabulary and bundle.draft_vocabulary(spec))
        assert (
            max((part["start"] + part["width"] for part in facts.get("states_in", ())), default=0) == graph.input_width
        )
        for source in facts.get("states_from", ()):
            assert all(part in own[source]["states_out"] for part in facts["states_in"])
    assert {name.split(".")[1]: own[name].get("states_from") for name in spec.graphs} == SOURCES[kind]


def test_states_are_named_for_their_layers_and_keep_their_columns_as_drafters_are_added(drafted, heads, tmp_path):
    drafts = [heads(kind)[0] for kind in ("eagle3-angelslim", "medusa-2")]
    folder = edgekit.export(drafted("eagle3-specforge", "int4"), tmp_path / "out", draft=drafts, warm_seconds=0)
    facts, names = checked_facts(folder), [f"states.before_layer_{layer}" for layer in (1, 3, 7, 4, 6)]
    assert [output.name for output in Bundle(folder).target.outputs] == [*names, "states.before_final_norm"]
    read = [(part["name"], part["start"]) for part in facts["eagle3-2.first"]["states_in"]]
    assert read == [(names[0], 0), (names[3], 384), (names[4], 512)]


def test_a_bundle_of_the_first_release_gains_all_this_when_it_is_rewritten(tmp_path):
    folder = edgekit.export(RELEASED, tmp_path / "out", draft="swift", format="tensorrt", warm_seconds=0)
    assert checked_facts(folder).keys() == checked_facts(folder / "tensorrt").keys() > Bundle(RELEASED).graphs.keys()


def test_a_trimmed_drafters_best_holds_token_ids(drafted, tmp_path):
    folder = edgekit.export(
        drafted("eagle3-specforge"), tmp_path / "out", format="tensorrt", draft_vocab=100, warm_seconds=0
    )
    session, random = cpu_session(folder / "tensorrt/eagle3.next.onnx"), np.random.default_rng(0)
    inputs = {}
    for port in session.get_inputs():
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        inputs[port.name] = np.zeros(shape, np.int64) if "int" in port.type else random.normal(size=shape).astype("<f4")
    (best,), (logits,) = session.run(["best", "logits"], inputs)
    place = json.loads(session.get_modelmeta().custom_metadata_map["edgekit.graph"])["logit_tokens"]
    ids, columns = safetensors.numpy.load_file(folder / place["file"])[place["tensor"]], np.argsort(-logits)[:8]
    assert best.tolist() == ids[columns].tolist() != columns.tolist()


def test_other_token_ids_need_other_engines(drafted, tmp_path):
    before = Bundle(drafted("eagle3-specforge"))
    file = shutil.copytree(before.folder, tmp_path / "copy") / "draft_vocabularies.safetensors"
    safetensors.numpy.save_file({"eagle3": np.arange(before.graphs["eagle3.next"].vocabulary, dtype=np.int32)}, file)
    rehash(file.parent)
    after = Bundle(file.parent)
    assert after.identity == before.identity and after.engine_identity != before.engine_identity
