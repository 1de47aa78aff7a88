"""Every weight format in the libraries: their graphs keep its values, and TensorRT-RTX builds them."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import edgekit
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.pipeline import replace_weights
from edgekit.exporters.progress import no_progress
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.backends.memory import RUNTIME_BYTES
from edgekit.runtimes.backends.tensorrt.engines import forms_for
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.forms import ALL_ABILITIES, held_bytes, ort_cuda_form
from edgekit.runtimes.dialects.interface import CacheForm, Interface, graph_path
from edgekit.runtimes.dialects.ort_cuda import OrtCudaDialect
from edgekit.runtimes.dialects.tensorrt import TensorRtDialect
from edgekit.runtimes.ir.elements import FP4, FP8, FP16, FP32, INT4, INT5, INT6, INT8
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS, WeightFormat
from edgekit.runtimes.ir.graph import TARGET, graph_inputs
from edgekit.runtimes.ir.weights import as_floats
from support.checkpoints import random_tokens, relative_error
from support.formats import random_matrix
from support.library_graphs import assert_fits_tensorrt_10_3, logits_on_the_cpu, rtx_library

TOKENS = random_tokens(8)
FAMILIES = list({replace(format, group_size=0): format for format in QUANTIZED_FORMATS[::-1]}.values())
"""Each type of code and scale, in its smallest groups."""
FAMILIES += [WeightFormat(INT4, 128), WeightFormat(INT5, 64), WeightFormat(INT8, 64, has_two_stages=True)]
NVFP4, BLOCK_FP8 = WeightFormat(FP4, 16, scale_type=FP8), WeightFormat(FP8, 128, scale_type=FP32)
TARGETS = {
    "ort-cuda": (OrtCudaDialect, frozenset()),
    "blackwell": (TensorRtDialect, ALL_ABILITIES),
    "orin": (TensorRtDialect, frozenset()),
}


def reference_inputs():
    rows = list(range(len(TOKENS)))
    return graph_inputs(0, TOKENS, [row - 1 for row in rows], rows)


def reference_logits(bundle):
    weights = {name: LazyWeight.of(each) for name, each in bundle.weights.items()}
    return list(evaluate(bundle.target, weights, reference_inputs()))[-1][2]


def rewrite(bundle, target, folder):
    dialect, abilities = TARGETS[target]
    interface = Interface(bundle, TARGET, CacheForm.APPENDED, 320, dialect is TensorRtDialect, abilities)
    dialect.write([interface], folder)
    return interface, graph_path(folder, TARGET)


def error_in(bundle, target, folder):
    return relative_error(logits_on_the_cpu(*rewrite(bundle, target, folder), TOKENS), reference_logits(bundle))


def stored_types(folder):
    return {each.data_type for each in onnx.load(folder / "tensorrt/target.onnx").graph.initializer}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", FAMILIES, ids=str)
def test_graphs_keep_every_value_and_their_size_is_known(in_format, tmp_path, format, target):
    exact, bundle = Bundle(in_format(format), kv="fp32"), Bundle(in_format(format))  # matmuls have the cache's type
    assert error_in(exact, target, tmp_path) < 1e-5
    assert error_in(bundle, target, tmp_path) < 0.01

    stored = onnx.load(tmp_path / "target.onnx", load_external_data=False).graph.initializer
    size = sum(int(each.external_data[2].value) for each in stored if each.external_data and "layers" in each.name)
    forms = partial(ort_cuda_form, floats=FP16) if target == "ort-cuda" else forms_for(bundle, TARGETS[target][1])
    matrices = [bundle.weights[name] for name in bundle.target.matrices[:-1]]  # ort-cuda pads the head
    assert sum(forms(matrix).count_bytes(matrix) for matrix in matrices) == pytest.approx(size, rel=0.03)
    if target == "orin":
        assert_fits_tensorrt_10_3(tmp_path / "target.onnx", (64, 128))


@pytest.mark.parametrize("target", TARGETS)
def test_mixed_siblings_zero_scales_and_scales_by_row(base, tmp_path, target):
    def by_row(format, shape):
        matrix = random_matrix(format, *shape, size=0.05)
        return replace(matrix, scales=np.abs(matrix.scales[:, :1]).repeat(matrix.scales.shape[1], axis=1))

    makers = {
        "q_proj": lambda shape: random_matrix(WeightFormat(INT5, 64), *shape, size=0.05),
        "k_proj": lambda shape: random_matrix(WeightFormat(INT6, 64), *shape, size=0.05),
        "v_proj": lambda shape: random_matrix(WeightFormat(INT4, 64), *shape, size=0.05),
        "o_proj": lambda shape: by_row(BLOCK_FP8, shape),
        "gate_proj": lambda shape: by_row(WeightFormat(INT8, 64), shape),
        "up_proj": lambda shape: by_row(WeightFormat(INT8, 128), shape),
        "down_proj": lambda shape: random_matrix(NVFP4, *shape, size=0.05),
    }
    matrices = {name: makers[name.split(".")[-2]](base.weights[name].shape) for name in base.target.matrices[:-1]}
    for matrix in matrices.values():
        matrix.float_scales[3] = 0
    replace_weights(
        base, {name: LazyWeight.of(each) for name, each in matrices.items()}, {}, tmp_path / "b", no_progress
    )
    assert error_in(Bundle(tmp_path / "b", kv="fp32"), target, tmp_path) < 1e-5
    stored = onnx.load(tmp_path / "target.onnx").graph.initializer
    assert any("q_proj" in each.name and "k_proj" in each.name for each in stored)
    assert all(
        (onnx.numpy_helper.to_array(x) > 0).all() for x in stored if ".scales" in x.name and target != "ort-cuda"
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_staged_head_with_a_shortlist_scores_every_token(in_format, tmp_path, target):
    whole = in_format(WeightFormat(INT8, 64, has_two_stages=True))
    (text := tmp_path / "domain.txt").write_text("abc")
    bundle = Bundle(edgekit.export(whole, tmp_path / "out", vocab_from=text, warm_seconds=0, progress=False), kv="fp32")
    assert bundle.target.calls[-1].function == "Shortlist"
    found = logits_on_the_cpu(*rewrite(bundle, target, tmp_path), TOKENS)
    assert relative_error(found, reference_logits(Bundle(whole, kv="fp32"))) < 1e-5


@pytest.mark.parametrize("format", FAMILIES, ids=str)
@pytest.mark.usefixtures("one_profile")
@pytest.mark.builds
def test_every_family_builds_an_engine(in_format, tmp_path, format):
    library, bundle = rtx_library(), Bundle(in_format(format))
    interface, path = rewrite(bundle, "blackwell", tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert library.build(path, interface).nbytes > held_bytes(bundle, forms_for(bundle, ALL_ABILITIES))


@pytest.mark.parametrize("format", [each for each in FAMILIES if not each.is_plain], ids=str)
def test_stock_onnx_runtime_runs_the_portable_bodies_and_ort_cpu_their_widened_form(in_format, format):
    bundle = Bundle(folder := in_format(format))
    session = onnxruntime.InferenceSession(folder / "target.onnx", providers=["CPUExecutionProvider"])
    caches = {each.name: np.zeros((0, each.heads, each.head_size), "<f2") for each in bundle.target.caches}
    (stock,) = session.run(["logits"], reference_inputs() | caches)
    with closing(open_backend("ort-cpu", bundle, BackendOptions(128, 1))) as backend:
        widened = backend.extend(TARGET, backend.new_sequence(TARGET), TOKENS)
    assert max(relative_error(each, reference_logits(bundle)) for each in (stock, widened)) < 0.05  # INT8 activations


def test_ort_cpu_counts_widened_matrices_twice_while_it_loads(in_format):
    bundle = Bundle(in_format(BLOCK_FP8))
    floats = 4 * sum(np.prod(bundle.weights[name].shape) for name in bundle.target.matrices)
    rest = RUNTIME_BYTES + bundle.cache_bytes(128)
    open_backend("ort-cpu", bundle, BackendOptions(128, 1, memory_limit=int(rest + 2.1 * floats))).close()
    with pytest.raises(edgekit.ResourceError, match="the memory limit is"):
        open_backend("ort-cpu", bundle, BackendOptions(128, 1, memory_limit=int(rest + 1.9 * floats)))


@pytest.mark.parametrize(
    ("format", "device", "is_kept"),
    [
        *((BLOCK_FP8, device, device != "rtx-3090") for device in (None, "rtx-3090", "rtx-4090")),
        *((NVFP4, device, device in (None, "agx-thor")) for device in (None, "rtx-4090", "agx-thor", "orin-nano-8gb")),
    ],
    ids=str,
)
def test_an_export_keeps_small_floats_for_devices_that_have_them(in_format, tmp_path, caplog, format, device, is_kept):
    folder = edgekit.export(in_format(format), tmp_path / "out", format="tensorrt", device=device, progress=False)
    own = onnx.TensorProto.FLOAT4E2M1 if format is NVFP4 else onnx.TensorProto.FLOAT8E4M3FN
    assert (own in stored_types(folder)) == is_kept != ("TensorRT lacks these formats" in caplog.text)
    assert ("name it with --device" in caplog.text) == (device is None)
    table = np.load(folder / "tensorrt/model.embed_tokens.weight.npy")
    assert np.array_equal(table, as_floats(Bundle(folder).weights["model.embed_tokens.weight"]).astype("<f2"))
    if device == "orin-nano-8gb":
        assert_fits_tensorrt_10_3(folder / "tensorrt/target.onnx", (64, 128))
        assert own not in stored_types(edgekit.export(folder, tmp_path / "longer", context=256))
