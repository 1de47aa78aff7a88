"""The exported graphs, and real engines from them. TensorRT-RTX builds those without a GPU, but cannot run them."""

import logging
import mmap
import os
import sys

import numpy as np
import onnx
import pytest

import edgekit
from edgekit.cli.inspect import inspect
from edgekit.runtimes.backends.tensorrt.engines import ANY_RTX, Purpose, interfaces_of, saved_engines
from edgekit.runtimes.backends.tensorrt.library import RTX
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.interface import CacheForm, capacity_for, graph_path
from edgekit.runtimes.dialects.tensorrt import TensorRtDialect
from edgekit.runtimes.ir.weights import as_floats
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import FAMILIES, random_tokens, reference_logits, save_checkpoint
from support.draft_fixtures import KINDS
from support.library_graphs import assert_fits_tensorrt_10_3, rtx_library
from support.twin_memory import cpu_session

pytestmark = pytest.mark.builds

FORMATS = [
    ("fp32", {}),
    ("fp16", {}),
    ("int8", {}),
    ("int4", {}),
    ("int8", {"format": "tensorrt"}),
    *(("int4", {"format": "tensorrt", "group_size": size, "head_quant": "int4"}) for size in (32, 128)),
]


@pytest.fixture(scope="module")
def library():
    return rtx_library()


def assert_builds(library, bundle, graphs, folder):
    """In the default form, and in the fused one where that differs."""
    for fused in (False, True):
        interfaces = interfaces_of(bundle, capacity_for(512), fused)
        chosen = [interfaces[name] for name in graphs if not fused or interfaces[name].form is CacheForm.SCATTERED]
        TensorRtDialect.write(chosen, folder)
        for interface in chosen:
            if not fused:
                assert_fits_tensorrt_10_3(graph_path(folder, interface.name))
            assert library.build(graph_path(folder, interface.name), interface).nbytes > bundle.step_bytes(
                interface.name
            )


@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl", "gemma4-vl", "gemma4u-vl", "gemma3-vl", "mistral3-vl"])
@pytest.mark.usefixtures("one_profile")
def test_every_vision_family_builds(library, bundles, family, tmp_path):
    bundle = Bundle(bundles(family, format="tensorrt", warm_seconds=0))
    has_more_than_features = bundle.target.has_m_rope or family == "gemma3-vl"
    assert_builds(library, bundle, [*bundle.vision_graphs, *["target"] * has_more_than_features], tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("one_profile")
def test_every_architecture_builds(library, bundles, family, tmp_path):
    assert_builds(library, Bundle(bundles(family, format="tensorrt")), ["target"], tmp_path)


@pytest.mark.parametrize(("quant", "options"), FORMATS)
def test_every_weight_format_builds(library, bundles, quant, options, tmp_path):
    assert_builds(library, Bundle(bundles("llama", quant, **options)), ["target"], tmp_path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("one_profile")
def test_every_drafter_builds(library, drafted, kind, tmp_path):
    bundle = Bundle(drafted(kind, "int4"))
    (spec,) = bundle.drafts.values()
    assert_builds(library, bundle, dict.fromkeys(spec.graphs[:2]), tmp_path)  # later heads are like the first two


def test_engines_are_built_ahead_of_time_with_a_drafter_and_a_trimmed_head(library, checkpoints, tmp_path):
    (tmp_path / "domain.txt").write_text("abc")
    options = {"draft": "swift", "vocab_from": tmp_path / "domain.txt", "warm_seconds": 0}
    folder = edgekit.export(
        checkpoints("llama3"), tmp_path / "out", format="tensorrt", engines=True, context=100, **options
    )
    assert not list(saved_engines(Bundle(folder)))
    bundle = Bundle(folder, trust_engines=True)
    (engines,) = saved_engines(bundle)
    assert engines.is_fused and engines.files.keys() == bundle.graphs.keys()
    assert not engines.unfit_because(
        bundle, Purpose(bundle.identity, str(library), ANY_RTX, capacity_for(100)), frozenset()
    )
    assert {"tensorrt/target.engine", "tensorrt/swift.skipping.onnx"} < bundle.manifest.files.keys()

    # Without a GPU it cannot load one, but it takes the arguments, and its reason reaches the user.
    with engines.path("target").open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        assert library.api.Runtime(library.logger).deserialize_cuda_engine(content) is None
    assert "cuda" in str(library.failure("refuses it")).lower()


def test_an_encoder_s_engine_serves_smaller_pictures_and_no_larger():
    small, large = (Purpose("weights", "library", ANY_RTX, 320, patches=patches) for patches in (256, 1024))
    assert not small.differences(built_for=large)
    assert large.differences(built_for=small) == ["patches 256, not 1024"]


def test_an_engine_holds_its_weights_once_and_in_four_bits(library, checkpoints, tmp_path):
    wide = save_checkpoint(tmp_path / "in", "llama", hidden_size=512, intermediate_size=8192)
    sizes = []
    for name, checkpoint in (("narrow", checkpoints("llama")), ("wide", wide)):
        folder = edgekit.export(checkpoint, tmp_path / name, format="tensorrt", engines=True, warm_seconds=0)
        sizes.append([(folder / file).stat().st_size for file in ("tensorrt/target.engine", "weights.bin")])
    more_engine, more_weights = np.subtract(sizes[1], sizes[0])
    assert more_engine < 1.2 * more_weights


def test_a_graph_that_does_not_parse_is_reported(library, bundles, tmp_path):
    interface = interfaces_of(Bundle(bundles("llama")), 320, fused=False)["target"]
    with pytest.raises(edgekit.BackendError, match=r"cannot read the graph target\. In node"):
        library.build(bundles("llama") / "target.onnx", interface)


def test_the_documented_contract_is_enough_to_run_the_graph(checkpoints, bundles):
    folder, tokens = bundles("qwen3", format="tensorrt"), random_tokens(12)
    session = cpu_session(str(folder / "tensorrt/target.onnx"))
    table = np.load(folder / "tensorrt/model.embed_tokens.weight.npy")
    caches = {port.name: np.zeros(port.shape, "<f2") for port in session.get_inputs() if "self_attn" in port.name}
    for start, stop in ((0, 7), (7, 12)):
        rows = np.arange(stop - start)
        inputs = {"embedded": table[tokens[start:stop]].astype("<f4"), "positions": start + rows, "selected": rows}
        inputs["mask"] = np.tile(np.where(np.arange(256) < start, 0, -3e4), (1, 1, len(rows), 1)).astype("<f2")
        inputs["mask.new"] = np.where(rows <= rows[:, None], 0, -3e4)[None, None].astype("<f2")
        logits, new_rows = session.run(["logits", "rows.new.0"], inputs | caches)
        for cache, part in zip(caches.values(), np.split(new_rows, len(caches), axis=1), strict=True):
            cache[:, :, start:stop] = part
    assert (
        kl_divergence(reference_logits(checkpoints("qwen3"), tokens, Bundle(folder).weights)[7:], logits).max() < 2e-4
    )
    arguments = (folder / "tensorrt/target.trtexec").read_text()
    assert "--maxShapes=embedded:256x128,positions:256,selected:64,mask:1x1x256x768,mask.new:1x1x256x256" in arguments


@pytest.mark.parametrize(("quant", "limit"), [("int8", 0.01), ("int4", 0.11)])
def test_weights_made_for_it_convert_exactly_and_in_silence(checkpoints, bundles, tmp_path, caplog, quant, limit):
    with caplog.at_level(logging.WARNING):
        folder = edgekit.export(checkpoints("llama3"), tmp_path / "out", quant=quant, format="tensorrt", warm_seconds=0)
    assert "TensorRT" not in caplog.text
    stored = {
        each.name: onnx.numpy_helper.to_array(each)
        for each in onnx.load(folder / "tensorrt/target.onnx").graph.initializer
    }
    assert not any(name.endswith(".offsets") for name in stored)
    for name in ("lm_head.weight", "model.layers.1.mlp.down_proj.weight"):
        codes, scales = stored[f"{name}.codes"].astype("<f4"), np.atleast_2d(stored[f"{name}.scales"])
        values, exact = as_floats(Bundle(folder).weights[name]), Bundle(bundles("llama3", "fp32")).weights[name]
        assert np.array_equal((codes * scales.repeat(len(codes) // len(scales), axis=0)).T, values)
        assert np.linalg.norm(values - exact) < limit * np.linalg.norm(exact)


def test_the_format_is_added_to_a_bundle_kept_and_dropped(bundles, tmp_path):
    added = edgekit.export(bundles("llama"), tmp_path / "added", format="tensorrt", context=64)
    assert Bundle(added).identity == Bundle(bundles("llama")).identity
    kept = edgekit.export(added, tmp_path / "kept", draft="swift", warm_seconds=0)
    assert "1x1x256x320" in (kept / "tensorrt/swift.skipping.trtexec").read_text()
    dropped = edgekit.export(kept, tmp_path / "dropped", format="onnx")
    assert not (dropped / "tensorrt").exists() and "tensorrt" not in Bundle(dropped).manifest.options
    os.truncate(kept / "tensorrt/weights.data", 100)
    edgekit.load(kept).close()
    with pytest.raises(edgekit.BundleError, match=r"tensorrt/weights\.data has 100 bytes"):
        inspect(str(kept))
    assert (
        "1x1x256x384"
        in (edgekit.export(added, tmp_path / "longer", context=128) / "tensorrt/target.trtexec").read_text()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "trt"}, "format must be one of onnx, tensorrt"),
        ({"engines": True}, "apply only to `--format tensorrt`"),
        ({"format": "tensorrt", "context": 513}, "takes at most 512"),
        ({"format": "tensorrt", "engines": True}, "needs the Python module tensorrt_rtx. Run `.*tensorrt-rtx`"),
    ],
)
def test_refusals(checkpoints, tmp_path, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, RTX, None)
    with pytest.raises(edgekit.EdgekitError, match=message):
        edgekit.export(checkpoints("llama"), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
