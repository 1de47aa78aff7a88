"""Mixtures of experts in the libraries. In fp32 no token changes its experts, so those limits are tight."""

import re
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import edgekit
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.pipeline import replace_weights
from edgekit.exporters.progress import no_progress
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.backends.memory import RUNTIME_BYTES
from edgekit.runtimes.backends.tensorrt.engines import expert_forms, forms_for, interfaces_of
from edgekit.runtimes.backends.tensorrt.library import profile_shapes
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.dialects.expert_costs import tensorrt_expert_costs
from edgekit.runtimes.dialects.forms import ALL_ABILITIES, float_type, held_bytes, ort_cuda_form
from edgekit.runtimes.dialects.interface import CacheForm, Interface, graph_path
from edgekit.runtimes.dialects.mixtures import MixtureFinder, fused_mixtures
from edgekit.runtimes.dialects.ort_cuda import OPSETS, OrtCudaDialect
from edgekit.runtimes.dialects.ort_experts import trial
from edgekit.runtimes.dialects.tensorrt import TensorRtDialect
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, FP16, FP32, INT4, INT5, INT6, INT8, UINT4, UINT6
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS, WeightFormat
from edgekit.runtimes.ir.graph import TARGET, graph_inputs
from edgekit.runtimes.ir.operations import DOMAIN, bodies_for, experts, quantized_bodies
from edgekit.runtimes.ir.weights import as_floats
from edgekit.runtimes.option_checks import format_size
from support.checkpoints import MIXTURES, random_tokens, relative_error, save_checkpoint
from support.formats import random_matrix
from support.library_graphs import (
    PROFILES,
    assert_fits_tensorrt_10_3,
    logits_on_the_cpu,
    rtx_library,
    with_float_experts,
)
from support.mixtures import typical_error
from support.twin_memory import cpu_session

TOKENS = random_tokens(24)
ROWS = list(range(len(TOKENS)))
INPUTS = graph_inputs(0, TOKENS, [row - 1 for row in ROWS], ROWS)
FORMATS = [format for format in QUANTIZED_FORMATS if not format.has_two_stages]
PLAIN, ZEROS = WeightFormat(INT4, 64), WeightFormat(INT4, 32, has_zero_points=True)
Q4_K, Q6_K = WeightFormat(UINT4, 32, scale_type=UINT6), WeightFormat(INT6, 16, scale_type=INT8)
NVFP4, MXFP4 = WeightFormat(FP4, 16, scale_type=FP8), WeightFormat(FP4, 32, scale_type=E8M0)
BLOCK_FP8 = WeightFormat(FP8, 128, scale_type=FP32)
MIXES = {
    **{str(format): (format,) * 3 for format in {replace(x, group_size=0): x for x in FORMATS[::-1]}.values()},
    "groups and zero points differ": (ZEROS, WeightFormat(INT4, 128), PLAIN),
    "widths differ": (ZEROS, PLAIN, WeightFormat(INT5, 64)),
    "offsets and floats": (Q4_K, BLOCK_FP8, ZEROS),
}
"""The formats of gate, up and down: each type of code and scale in its smallest groups, and some that differ."""
ON_THE_CPU = {"geglu": ("swiglu", "Gelu"), "relu2": ("silu", "SquaredRelu")}
"""For activations that only the CUDA provider has: the one that differs by having Silu, and what that replaces."""


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A layer with four experts, which are wide enough for every format."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 4}
    source = save_checkpoint(tmp_path_factory.mktemp("source"), "gpt-oss", num_experts_per_tok=2, **sizes)
    base = Bundle(edgekit.export(source, tmp_path_factory.mktemp("base"), quant="fp16", warm_seconds=0))

    @cache
    def in_formats(*formats):
        names, folder = enumerate(zip(base.target.expert_matrices, formats, strict=True)), tmp_path_factory.mktemp("b")
        matrices = {name: random_matrix(own, *base.weights[name].shape, at, 0.05) for at, (name, own) in names}
        replace_weights(base, {name: LazyWeight.of(each) for name, each in matrices.items()}, {}, folder, no_progress)
        return folder

    return in_formats


def reference(bundle, graph=None):
    weights = {name: LazyWeight.of(each) for name, each in bundle.weights.items()}
    return list(evaluate(graph or bundle.target, weights, INPUTS))[-1][2]


def rewrite(bundle, target, folder):
    kernels = frozenset(mixture.kernel for mixture in fused_mixtures(bundle, float_type(bundle)))
    dialect, settings = {
        "ort-cuda": (OrtCudaDialect, {"expert_kernels": kernels}),
        "old ort-cuda": (OrtCudaDialect, {}),
        "blackwell": (TensorRtDialect, {}),
        "orin": (TensorRtDialect, {"abilities": frozenset()}),
    }[target]
    interface = Interface(bundle, TARGET, CacheForm.APPENDED, 320, dialect is TensorRtDialect, **settings)
    dialect.write([interface], folder)
    return interface, graph_path(folder, TARGET)


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


@pytest.mark.parametrize("target", ["old ort-cuda", "blackwell"])
@pytest.mark.parametrize("family", MIXTURES)
def test_standard_operators_match_the_reference(bundles, tmp_path, family, target):
    exact = Bundle(bundles(family), kv="fp32")
    expected = reference(exact)
    assert relative_error(logits_on_the_cpu(*rewrite(exact, target, tmp_path), TOKENS), expected) < 1e-4
    interface, path = rewrite(Bundle(bundles(family)), target, tmp_path)
    assert typical_error(logits_on_the_cpu(interface, path, TOKENS), expected) < 0.03
    graph = onnx.load(path, load_external_data=False).graph
    routers = [x.data_type for x in graph.initializer if x.name in exact.target.router_matrices]
    assert routers == [onnx.TensorProto.FLOAT] * len(exact.target.router_matrices)
    assert target == "blackwell" or "Shape" not in operators(path)


@pytest.mark.parametrize("family", MIXTURES)
def test_one_operator_runs_each_mixture(bundles, tmp_path, family):
    bundle = Bundle(bundles(family, "fp16" if family == "gpt-oss" else "int4"), kv="fp32")  # whose width is 96
    mixtures, (interface, path) = fused_mixtures(bundle, FP32), rewrite(bundle, "ort-cuda", tmp_path)
    assert operators(path).count("MoE" if family == "gpt-oss" else "QMoE") == len(bundle.target.router_matrices)
    name = mixtures[0].kernel.activation.name
    other, function = ON_THE_CPU.get(name, (name, ""))

    def for_the_cpu(model):
        for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "activation_type"):
            assert attribute.s.decode() == name
            attribute.s = other.encode()
        return with_float_experts(model)

    inner = {value for mixture in mixtures for value in mixture.inner_values}
    calls = [
        replace(x, function="Silu") if x.function == function and x.output in inner else x for x in bundle.target.calls
    ]
    expected = reference(bundle, replace(bundle.target, calls=tuple(calls)))
    assert relative_error(logits_on_the_cpu(interface, path, TOKENS, for_the_cpu), expected) < 1e-4


@pytest.mark.parametrize(
    ("mix", "target"),
    [*product(MIXES, ["ort-cuda", "blackwell", "orin"]), *product([*MIXES][-3:], ["old ort-cuda"])],
)
def test_every_format_keeps_its_values_and_its_size_is_known(mixed, tmp_path, mix, target):
    exact, bundle = Bundle(mixed(*MIXES[mix]), kv="fp32"), Bundle(mixed(*MIXES[mix]))
    expected = reference(exact)
    found = logits_on_the_cpu(*rewrite(exact, target, tmp_path), TOKENS, with_float_experts)
    assert relative_error(found, expected) < 1e-4
    interface, path = rewrite(bundle, target, tmp_path)
    is_fused = target == "ort-cuda" and not any(format.has_offsets for format in MIXES[mix])
    assert any(kind.endswith("MoE") for kind in operators(path)) == is_fused
    if is_fused:
        assert typical_error(logits_on_the_cpu(interface, path, TOKENS), expected) < 0.03
    if target == "orin":
        assert_fits_tensorrt_10_3(path, (64, 128))

    forms = partial(ort_cuda_form, floats=FP16) if "ort" in target else forms_for(bundle, interface.abilities)
    fused = {name: each.kernel.form for each in fused_mixtures(bundle, FP16) if is_fused for name in each.matrices}
    fused |= {} if "ort" in target else expert_forms(bundle, interface.abilities)
    stored = onnx.load(path, load_external_data=False).graph.initializer
    size = sum(int(each.external_data[2].value) for each in stored if each.external_data and ".weight" in each.name)
    assert held_bytes(bundle, forms, fused) == pytest.approx(size, rel=0.03)


@pytest.mark.parametrize("target", ["ort-cuda", "blackwell"])
def test_a_value_that_is_read_twice_keeps_its_calls_apart(mixed, tmp_path, target):
    bundle = Bundle(mixed(ZEROS, ZEROS, ZEROS), kv="fp32")
    calls = bundle.target.calls
    down = [call for call in calls if call.function == "ExpertLinear"][-1]
    unused = replace(down, function="Silu", inputs=(down.output,), output="unused", attributes={})
    bundle.graphs[TARGET] = replace(bundle.target, calls=(*calls[:-1], unused, calls[-1]), blocks=())
    assert not MixtureFinder(bundle.graphs[TARGET], bundle.weights).last_projections()
    assert relative_error(logits_on_the_cpu(*rewrite(bundle, target, tmp_path), TOKENS), reference(bundle)) < 1e-4


def test_int8_with_one_scale_a_row_keeps_its_values(bundles, tmp_path):
    """Side by side, the rows of down have a scale for each expert."""
    bundle = Bundle(bundles("granite-moe", "int8", format="tensorrt"), kv="fp32")
    found = logits_on_the_cpu(*rewrite(bundle, "orin", tmp_path), TOKENS)
    assert relative_error(found, reference(bundle)) < 1e-4
    assert {form.element for form in expert_forms(bundle, frozenset()).values()} == {INT4}


def test_a_negative_gain_has_no_logarithm(mixed):
    bundle = Bundle(mixed(PLAIN, PLAIN, PLAIN))
    gains = next(call.inputs[-1] for call in bundle.target.calls if call.function == "SoftmaxRouter")
    assert MixtureFinder(bundle.target, bundle.weights).mixtures(FP16)
    assert not MixtureFinder(bundle.target, bundle.weights | {gains: np.float32([1, 1, -1, 1])}).mixtures(FP16)


@pytest.mark.parametrize("format", [PLAIN, ZEROS, MXFP4, BLOCK_FP8], ids=str)
def test_the_trial_of_a_kernel_passes_only_one_that_reads_the_weights_rightly(mixed, format):
    (mixture,) = fused_mixtures(Bundle(mixed(format, format, format)), FP16)
    content, inputs, expected = trial(mixture.kernel, "float16", OPSETS)
    assert relative_error(cpu_session(content).run(["y"], inputs)[0], expected) < 0.03
    model = onnx.load_from_string(content)
    (node,) = (node for node in model.graph.node if node.op_type.endswith("MoE"))
    (limit,) = (attribute for attribute in node.attribute if attribute.name == "swiglu_limit")
    limit.f *= 100
    assert relative_error(cpu_session(model.SerializeToString()).run(["y"], inputs)[0], expected) > 0.5
    limit.f /= 100
    (weights,) = (tensor for tensor in model.graph.initializer if tensor.name == node.input[2])
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights)[..., ::-1], weights.name))
    assert relative_error(cpu_session(model.SerializeToString()).run(["y"], inputs)[0], expected) > 0.5


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.usefixtures("one_profile")
@pytest.mark.builds
def test_every_family_builds_an_engine(bundles, tmp_path, family):
    bundle = Bundle(bundles(family))
    assert_fits_tensorrt_10_3(rewrite(bundle, "blackwell", tmp_path)[1])
    interface = interfaces_of(bundle, 320, fused=True)[TARGET]
    TensorRtDialect.write([interface], tmp_path)
    size = rtx_library().build(graph_path(tmp_path, TARGET), interface).nbytes
    assert size > held_bytes(bundle, forms_for(bundle, ALL_ABILITIES))


@pytest.fixture(scope="module")
def granite_sized(tmp_path_factory):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 1, "num_local_experts": 32, "num_experts_per_tok": 8}
    source = save_checkpoint(tmp_path_factory.mktemp("source"), "granite-moe", intermediate_size=32, **sizes)
    return edgekit.export(source, tmp_path_factory.mktemp("wide"), quant="fp16", warm_seconds=0)


@pytest.mark.parametrize("formats", [(PLAIN, Q6_K, Q4_K), (NVFP4, MXFP4, BLOCK_FP8)], ids=["integers", "floats"])
@pytest.mark.builds
def test_an_engine_holds_experts_once_and_stores_none_dequantized(granite_sized, tmp_path, monkeypatch, formats):
    """A matrix in fp16 would take 67 MB of scratch memory, and so would the experts that four rows gather."""
    library, bundle, lines = rtx_library(), Bundle(granite_sized), []
    for seed, (name, format) in enumerate(zip(bundle.target.expert_matrices, formats, strict=True)):
        bundle.weights[name] = random_matrix(format, 1024, 1024, seed)[np.arange(32 * 1024) % 1024]
    monkeypatch.setattr(type(library.logger), "log", lambda logger, severity, line: lines.append(line))
    monkeypatch.setattr(PROFILES, lambda interface: profile_shapes(interface)[:1])
    interface, path = rewrite(bundle, "blackwell", tmp_path)
    assert library.build(path, interface).nbytes < 1.15 * (tmp_path / "weights.data").stat().st_size
    (scratch,) = re.findall(r"Total Activation Memory: (\d+)", " ".join(lines))
    assert int(scratch) < 60e6


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_portable_body_of_every_format(format):
    random, inputs = np.random.default_rng(0), 3 * format.input_multiple  # so that zero points end in half a byte
    matrix, name = random_matrix(format, 4 * 8, inputs), quantized_bodies.function_name("ExpertLinear", format)
    routes = experts.softmax_router.reference(random.normal(size=(3, 4)), np.ones(4), 2, 1, 0.0)
    model = onnx.parser.parse_model(bodies_for(experts.VERSION, {name}))
    sizes = {"experts": 4, "count": 2, "inputs": inputs, "outputs": 4 * 8}
    node = onnx.helper.make_node(name, ["x", *matrix.parts, "routes"], ["y"], domain=DOMAIN)
    node.attribute.extend(onnx.helper.make_attribute(*each) for each in sizes.items())
    x, given, y = (onnx.helper.make_tensor_value_info(each, 1, [3, None]) for each in ("x", "routes", "y"))
    parts = [onnx.numpy_helper.from_array(array, part) for part, array in matrix.parts.items()]
    model.graph.CopyFrom(onnx.helper.make_graph([node], "product", [x, given], [y], parts))
    used = [function for function in model.functions if function.name == name]
    model = onnx.helper.make_model(model.graph, opset_imports=model.opset_import, functions=used, ir_version=10)
    onnx.checker.check_model(model, full_check=True)
    session = cpu_session(model.SerializeToString())
    for slots in (1, 2):
        rows = random.standard_normal((3, slots * inputs), np.float32)
        expected = experts.expert_linear.reference(rows, as_floats(matrix), routes, 4, 2)
        assert relative_error(session.run(["y"], {"x": rows, "routes": routes})[0], expected) < 1e-5


@pytest.mark.parametrize("family", MIXTURES)
def test_a_bundle_s_own_graph_passes_the_full_check(bundles, family):
    onnx.checker.check_model(bundles(family) / "target.onnx", full_check=True)


def test_stock_onnx_runtime_runs_a_bundle_s_own_graph(mixed):
    bundle = Bundle(folder := mixed(*MIXES["offsets and floats"]))
    caches = {each.name: np.zeros((0, each.heads, each.head_size), "<f2") for each in bundle.target.caches}
    (stock,) = cpu_session(str(folder / "target.onnx")).run(["logits"], INPUTS | caches)
    assert typical_error(stock, reference(bundle)) < 0.005


@pytest.mark.parametrize("mix", MIXES)
def test_ort_cpu_multiplies_each_expert_by_its_own_rows(mixed, mix):
    bundle = Bundle(mixed(*MIXES[mix]))
    with closing(open_backend("ort-cpu", bundle, BackendOptions(128, 1))) as backend:
        sequence = backend.new_sequence(TARGET)
        found = [backend.extend(TARGET, sequence, part).copy() for part in (TOKENS[:1], TOKENS[1:])]  # some have none
    assert relative_error(np.vstack(found), reference(bundle)) < 0.05  # INT8 activations, and the router comes first


def test_ort_cpu_holds_plain_experts_once_and_widened_ones_twice_while_it_loads(mixed):
    def fits(format, bits):
        bundle = Bundle(mixed(format, format, format))
        counts = {name: np.prod(bundle.weights[name].shape) for name in bundle.target.matrices}
        weights = sum(
            size * (bits / 8 if name in bundle.target.expert_matrices else 4) for name, size in counts.items()
        )
        limit = RUNTIME_BYTES + bundle.cache_bytes(128) + bundle.weights["model.embed_tokens.weight"].nbytes + weights
        try:
            open_backend("ort-cpu", bundle, BackendOptions(128, 1, memory_limit=int(limit))).close()
        except edgekit.ResourceError:
            return False
        return True

    assert fits(PLAIN, 6.5) and not fits(PLAIN, 5.5)
    assert fits(WeightFormat(INT5, 64), 18.5) and not fits(WeightFormat(INT5, 64), 17.5)


def test_an_export_says_what_experts_cost(checkpoints, tmp_path, caplog):
    folder = edgekit.export(checkpoints("granite-moe"), tmp_path / "out", format="tensorrt", warm_seconds=0)
    bundle = Bundle(folder)
    shapes = {name: SimpleNamespace(shape=x.shape, format=WeightFormat.of(x)) for name, x in bundle.weights.items()}
    costs = tensorrt_expert_costs(bundle.target, shapes)
    assert costs in caplog.text and "up to row 2 " in costs
    forms = forms_for(bundle, ALL_ABILITIES)
    held = held_bytes(bundle, forms)
    routed = sum(
        forms(bundle.weights[name]).count_bytes(bundle.weights[name]) for name in bundle.target.expert_matrices
    )
    sizes = held, held - routed * 5 // 8, held + routed * 6 // 8  # a row takes 3 of 8
    assert re.findall(r"[\d.]+ [kKMG]?B", costs) == [format_size(size) for size in sizes]
