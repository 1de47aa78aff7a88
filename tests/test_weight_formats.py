"""Every weight format: how it is packed and stored, and what each backend computes from it."""

import functools
from contextlib import closing

import ml_dtypes
import numpy as np
import onnx
import pytest

import edgekit
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.quantization.rtn import quantize
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, INT3, INT4, INT5, INT6, IQ4, Element
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS, WeightFormat
from edgekit.runtimes.ir.graph import TARGET, graph_inputs, only_used
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats
from edgekit.runtimes.validation.batch_invariance import check_batch_invariance
from support.checkpoints import random_tokens, rehash, relative_error, save_checkpoint
from support.formats import bundle_in_format, random_matrix

TOKENS = random_tokens(20)


@pytest.fixture(scope="module")
def in_format(tmp_path_factory):
    """By format, and by whether it has a layer. Without one it is wide enough for scales to be decoded in parts."""

    @functools.cache
    def base(has_layer):
        sizes = {"hidden_size": 256 if has_layer else 2304, "head_dim": 64, "num_hidden_layers": 1}
        source = save_checkpoint(tmp_path_factory.mktemp("source"), "llama", **sizes)
        bundle = Bundle(edgekit.export(source, tmp_path_factory.mktemp("base"), quant="fp16", warm_seconds=0))
        if not has_layer:
            bundle.graphs[TARGET] = bundle.target.without(bundle.target.blocks[1:-1])
            bundle.weights = only_used(bundle.weights, bundle.graphs)
        return bundle

    return functools.cache(
        lambda format, has_layer=False: bundle_in_format(base(has_layer), tmp_path_factory.mktemp("bundle"), format)
    )


def reference_logits(bundle):
    rows, weights = list(range(len(TOKENS))), {name: LazyWeight.of(each) for name, each in bundle.weights.items()}
    return list(evaluate(bundle.target, weights, graph_inputs(0, TOKENS, [row - 1 for row in rows], rows)))[-1][2]


@pytest.mark.parametrize("element", [element for element in Element if element.is_coded], ids=lambda x: x.value)
def test_codes_are_packed_as_one_stream_of_bits_lowest_first(element):
    codes = np.random.default_rng(0).integers(2**element.bits, size=(3, 2, 24), dtype=np.uint8)
    bits = np.unpackbits(codes[..., None], axis=-1, count=element.bits, bitorder="little").reshape(3, 2, -1)
    assert np.array_equal(packed := element.pack(codes), np.packbits(bits, axis=-1, bitorder="little"))
    assert np.array_equal(element.unpack(packed), codes)


@pytest.mark.parametrize(
    ("element", "dtype"),
    [(FP4, ml_dtypes.float4_e2m1fn), (FP8, ml_dtypes.float8_e4m3fn), (E8M0, ml_dtypes.float8_e8m0fnu)],
)
def test_small_floats_have_their_standard_values(element, dtype):
    standard = np.arange(2**element.bits, dtype=np.uint8).view(dtype).astype(np.float32)
    assert np.array_equal(element.values[np.isfinite(standard)], standard[np.isfinite(standard)])


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_a_format_knows_its_size_and_a_bundle_keeps_it(in_format, format):
    matrix = random_matrix(format, 8, 4096)
    assert matrix.format == format and matrix.nbytes == pytest.approx(8 * 4096 * format.bytes_per_weight, rel=0.002)
    bundle = Bundle(folder := in_format(format, has_layer=True))
    assert bundle.weights[bundle.target.matrices[0]].format == format
    onnx.checker.check_model(folder / "target.onnx", full_check=True)


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_a_backend_multiplies_by_the_stored_values(in_format, host_backend, format):
    bundle = Bundle(in_format(format))
    with closing(open_backend(host_backend, bundle, BackendOptions(128, 2))) as backend:
        found = backend.extend(TARGET, backend.new_sequence(TARGET), TOKENS)
    assert relative_error(found, reference_logits(bundle)) < 0.015  # which is what INT8 activations cost


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_trees_stay_exact(in_format, format):
    bundle = Bundle(in_format(format, has_layer=True))
    with closing(open_backend("cpu", bundle, BackendOptions(128, 2))) as backend:
        check_batch_invariance(backend, TOKENS[:16])
        found = backend.extend(TARGET, backend.new_sequence(TARGET), TOKENS)
    assert relative_error(found, reference_logits(bundle)) < 0.1


def test_parts_that_do_not_fit_their_format_are_refused(in_format):
    folder = in_format.__wrapped__(next(each for each in QUANTIZED_FORMATS if each.scale_type.is_unsigned))
    assert isinstance(Bundle(folder).weights["model.embed_tokens.weight"].offsets, QuantizedMatrix)
    model = onnx.load(folder / "target.onnx", load_external_data=False)
    next(each for each in model.graph.initializer if each.name.endswith(".offsets.codes")).dims[2] -= 1
    (folder / "target.onnx").write_bytes(model.SerializeToString())
    rehash(folder)
    with pytest.raises(edgekit.BundleError, match="do not form a quantized matrix"):
        Bundle(folder)


@pytest.mark.parametrize(
    ("finer", "plain"),
    [
        (WeightFormat(INT3, 16, scale_type=INT6), WeightFormat(INT3, 32)),
        (WeightFormat(IQ4, 32, scale_type=INT6), WeightFormat(INT4, 32)),
        (WeightFormat(INT5, 32, scale_type=INT6), WeightFormat(INT5, 64)),
    ],
    ids=str,
)
def test_quantized_scales_lose_less_in_no_more_bytes(finer, plain):
    values = np.random.default_rng(0).standard_t(10, (150, 512)).astype(np.float32)
    values[3], values[5, :32] = 0, 0
    matrices = quantize(values, finer), quantize(values, plain)
    errors = [np.square(as_floats(matrix) - values).mean() for matrix in matrices]
    assert matrices[0].format == finer and matrices[0].nbytes <= matrices[1].nbytes and errors[0] < 0.87 * errors[1]
