"""Calibrating, pruning and training mixtures of experts."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import edgekit
from edgekit.exporters.calibration.expert_hessians import MixtureHessians
from edgekit.exporters.calibration.fisher import measure_fisher
from edgekit.exporters.calibration.hessians import measure_hessians
from edgekit.exporters.calibration.kl_probe import KlProbe
from edgekit.exporters.calibration.stages import Network, batches_of, run_stage
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.compression.compressor import Compressor
from edgekit.exporters.compression.sublayer import SublayerRecipe
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.progress import no_progress
from edgekit.exporters.pruning.expert_removal import choose_experts, without_experts
from edgekit.exporters.pruning.reap import measure_saliency
from edgekit.exporters.quantization.default_mix import with_wider_matrices
from edgekit.exporters.quantization.precision import Precision, choose_formats
from edgekit.exporters.quantization.rtn import quantize
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.torch_graph import KERNELS
from edgekit.exporters.training import recovery
from edgekit.exporters.training.adapters import LoraAdapter, ScaleAdapter
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import FP16, FP32, INT4, INT5, INT8
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.operations.attention import sink_attention
from edgekit.runtimes.ir.operations.experts import expert_linear, split_routes
from support.checkpoints import MIXTURES, as_floats, load_oracle, random_tokens, reference_logits, relative_error
from support.counting import count_training_steps
from support.packing import save_packed
from support.variants import TEXT, UNSEEN, divergence, is_sparse, size_of

PASSAGES = [random_tokens(length, length) for length in (150, 90)]
BATCHES = list(batches_of(PASSAGES, "cpu"))
QUICK = {"calibrate": TEXT, "calibration_tokens": 700, "warm_seconds": 0, "progress": False}
EXPERTS = "model.layers.0.block_sparse_moe.experts."
VARIANTS = {
    "granite-moe": {"int4": {}},
    "gpt-oss": {"narrow": {"prune": ["experts:0.25", "width:0.2"], "quant": "fp32"}},
    "qwen3.5-moe": {"all": {"prune": ["depth:0.3", "experts:0.5", "2:4"], "max_size": "560KB"}},
}


@pytest.fixture(scope="module")
def models(checkpoints):
    return functools.cache(lambda family: Original(Source(str(checkpoints(family)))).build())


@pytest.fixture(scope="module")
def compressed(checkpoints, tmp_path_factory):
    @functools.cache
    def export(family):
        return edgekit.export(checkpoints(family), tmp_path_factory.mktemp("out"), variants=VARIANTS[family], **QUICK)

    return export


def logits_of(model):
    network = Network(model, "cpu")
    return torch.cat(network.values(BATCHES, network.stages)).numpy()


def changed(model, name, change):
    return replace(model, weights=model.weights | {name: LazyWeight.of(change(model.weights[name].whole().copy()))})


def mixture_values(network, index=1):
    """Every value of a sublayer, and the routes of its experts."""
    stage, (stream,) = network.sublayers[index], network.values(BATCHES, network.stages[: index + 1])
    values = run_stage(stage, network.load(stage), BATCHES[0], stream)
    return values, *split_routes(values[next(x.inputs[2] for x in stage.matmuls if x.function == "ExpertLinear")])


@pytest.mark.parametrize("family", MIXTURES)
def test_stages_compute_the_model_and_awq_changes_nothing_that_it_computes(checkpoints, models, family, tmp_path):
    model, int8 = models(family), WeightFormat(INT8, 32)
    expected = np.concatenate([reference_logits(checkpoints(family), passage) for passage in PASSAGES])
    assert relative_error(logits_of(model), expected) < 1e-4
    mixtures, graph = [block for block in model.sublayers if block.kind == "experts"], model.graphs[TARGET]
    exact = [WeightFormat(FP32)]
    formats = {name: exact for block in model.sublayers for name in block.matrices}
    formats |= {block.writer: [int8, *exact] for block in mixtures}  # which asks for AWQ
    compressor = Compressor(model, PASSAGES, Store(tmp_path), no_progress)
    scaled = compressor.compress(model, formats, SublayerRecipe({}, False), {}).model
    assert relative_error(logits_of(scaled), expected) < 1e-4
    moved = {name for name, was in model.weights.items() if (was.whole() != scaled.weights[name].whole()).any()}
    inner = {name for block in mixtures for name in block.matrices if ".up_proj" in name or ".down_proj" in name}
    assert {name.replace(".bias", ".weight") for name in moved} == (set() if family == "gpt-oss" else inner)
    assert inner & graph.expert_matrices.keys()


@pytest.mark.parametrize("cap", [0.0, 2.0])
def test_fused_attention_with_sinks_has_the_values_and_gradients_of_its_reference(cap):
    torch.manual_seed(0)
    q, k, v, sinks = (torch.randn(shape, requires_grad=True) for shape in ((9, 64), (9, 2, 16), (9, 2, 16), (4,)))
    rows, settings = torch.arange(9), {"scale": 0.3, "cap": cap, "window": 4, "bidirectional": 0}
    results = []
    for attend in (KERNELS["SinkAttention"], sink_attention.reference):
        y = attend(q, k, v, rows, rows, rows <= rows[:, None], sinks, **settings)
        results.append([y, *torch.autograd.grad(y.square().sum(), [q, k, v, sinks])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_an_expert_s_hessian_is_its_own_tokens_by_their_weights_or_else_the_layer_s(models, tmp_path, monkeypatch):
    monkeypatch.setattr("edgekit.exporters.calibration.expert_hessians._LAYER_TOKENS_PER_INPUT", 1e-6)
    never = np.eye(8, dtype=np.float32)[5] * -100
    network = Network(changed(models("gpt-oss"), "model.layers.0.mlp.router.bias", never.__add__), "cpu")
    measure_hessians(network, BATCHES, store := Store(tmp_path), no_progress)
    stage, (values, ids, shares) = network.sublayers[1], mixture_values(network)
    experts = list(MixtureHessians(stage, network.load(stage), store).by_expert())
    squares, (readers, writer) = values[stage.matmuls[0].inputs[0]].square(), experts[0]
    for expert, counts in [(2, shares.square() * (ids == 2)), (5, shares.square())]:
        torch.testing.assert_close(experts[expert][readers].diagonal(), counts.sum(1) @ squares / counts.sum())
    even = experts[5][writer]
    assert not (ids == 5).any() and even[0, 0] > 0 and torch.equal(even, torch.eye(96) * even[0, 0])
    assert [array.shape for array in store.read(stage.name).values()] == [(240, 128)]


def test_sensitivity_predicts_the_divergence_that_noise_in_one_expert_causes(models):
    network, name = Network(models("granite-moe"), "cpu"), EXPERTS.replace("0", "1") + "down_proj.weight"
    values, ids, _ = mixture_values(network, 3)
    expert, weight = int(ids.flatten().mode().values), network.model.weights[name].whole()
    noises = np.random.default_rng(0).normal(0, 0.02, (6, 8, 128, 64)) * (np.arange(8) == expert)[:, None, None]
    noisy = [{name: LazyWeight.of(weight + noise.reshape(weight.shape).astype(np.float32))} for noise in noises]
    slots = values[network.sublayers[3].matmuls[-1].inputs[0]].unflatten(1, (3, -1))[ids == expert]
    sensitivity = measure_fisher(network, BATCHES, no_progress)[name].reshape(8, -1)[expert].sum()
    predicted = sensitivity * 0.02**2 * slots.square().sum(1).mean().item()
    assert predicted == pytest.approx(np.mean(KlProbe(network, BATCHES).divergences(noisy)), rel=0.4)


def test_calibration_lowers_the_divergence_at_the_same_size(checkpoints, bundles, compressed):
    source, calibrated, rounded = checkpoints("granite-moe"), compressed("granite-moe") / "int4", bundles("granite-moe")
    assert divergence(source, calibrated) < 0.9 * divergence(source, rounded)
    assert Bundle(calibrated).weight_bytes == Bundle(rounded).weight_bytes
    for name in Bundle(rounded).target.router_matrices:
        np.testing.assert_array_equal(Bundle(calibrated).weights[name], Bundle(rounded).weights[name])


def test_spare_bytes_widen_attention_and_shared_experts_before_routed_ones(models):
    model = models("qwen3.5-moe")
    formats = choose_formats(model, Precision(group_size=64))
    wider = with_wider_matrices(model, formats, spare := 20_000)
    grown = {name for name in formats if wider[name] != formats[name]}
    assert 0 < sum(np.prod(model.weights[x].shape) * (wider[x].bits - formats[x].bits) / 8 for x in grown) <= spare
    routed = model.graphs[TARGET].expert_matrices
    leads = [wider[name.replace("experts", "shared_expert")].bits - wider[name].bits for name in routed]
    assert {formats[name].element for name in grown} == {INT4} and min(leads) >= 0 and len(grown & {*routed}) <= 1
    last = f"model.layers.{model.head.layer - 1}.mlp.shared_expert."
    assert wider[last + "gate_proj.weight"] == wider[last + "up_proj.weight"]
    assert wider[last + "up_proj.weight"].bits >= INT5.bits


def test_saliency_is_the_mean_weighted_norm_and_the_least_goes_first(models):
    quiet = np.where(np.isin(np.arange(8), [1, 6]), 0.01, 1).repeat(128)[:, None].astype(np.float32)
    network = Network(changed(models("granite-moe"), EXPERTS + "down_proj.weight", quiet.__mul__), "cpu")
    (values, ids, shares), saliency = mixture_values(network), measure_saliency(network, BATCHES, no_progress)
    added = shares * values[network.sublayers[1].matmuls[-1].output].unflatten(1, (3, 128)).norm(dim=2)
    np.testing.assert_allclose(saliency["0"], [added[ids == expert].mean() for expert in range(8)], rtol=1e-5)
    assert choose_experts(network.model, 0.25, saliency)["0"] == [0, 2, 3, 4, 5, 7]


@pytest.mark.parametrize(
    ("family", "bias"),
    [("gpt-oss", "router.bias"), ("lfm2-moe", "expert_bias"), ("nemotron-moe", "correction_bias")],
)
def test_experts_that_are_never_chosen_go_without_a_trace(models, family, bias):
    model = models(family)
    saliency, period = {}, 3 if family == "nemotron-moe" else 4
    for at, name in enumerate([name for name in model.weights if name.endswith(bias)]):
        penalty = (np.arange(model.weights[name].shape[0]) % period == at) * np.float32(-100)
        model, saliency[name.split(".")[2]] = changed(model, name, penalty.__add__), penalty
    pruned = without_experts(model, choose_experts(model, 0.25, saliency))
    assert relative_error(logits_of(pruned), logits_of(model)) < 1e-5
    assert {each.total for each in pruned.graphs[TARGET].expert_matrices.values()} == {8 if "nem" in family else 6}


def test_each_expert_keeps_its_gain_and_each_group_loses_as_many(models):
    model, gains = models("gemma4-moe"), "model.layers.1.router.per_expert_scale"
    pruned = without_experts(model, {"0": [0, 1, 2, 3], "1": [1, 4, 6, 7]})
    assert pruned.weights[gains].whole().tolist() == model.weights[gains].whole()[[1, 4, 6, 7]].tolist()
    rising = dict.fromkeys("13", np.arange(12.0))
    assert choose_experts(models("nemotron-moe"), 0.3, rising)["1"] == [1, 2, 4, 5, 7, 8, 10, 11]


@pytest.mark.parametrize(
    ("family", "prune", "message"),
    [
        ("llama", "experts:0.25", "this model is dense"),
        ("granite-moe", "experts:0.75", "drop 6 of the 8 experts in each layer. A token takes 3, and at least 3"),
        ("granite-moe", "experts:0.05", "drop 0 of the 8"),
        ("nemotron-moe", "experts:0.6", "drop 2 of the 3 experts in each of the router's groups"),
    ],
)
def test_impossible_shares_are_refused(checkpoints, tmp_path, family, prune, message):
    with pytest.raises(edgekit.InputError, match=message):
        edgekit.export(checkpoints(family), tmp_path / "out", prune=prune)
    assert not list(tmp_path.iterdir())


def test_width_cuts_heads_with_their_sinks_and_runs_alike_on_both_backends(checkpoints, compressed):
    bundle, logits = Bundle(compressed("gpt-oss") / "narrow"), []
    for backend in ("cpu", "ort-cpu"):
        with edgekit.load(bundle.folder, backend=backend) as model:
            logits.append(model.logits(UNSEEN[:80]))
    assert relative_error(*logits) < 1e-4 and 0 < divergence(checkpoints("gpt-oss"), bundle.folder) < 1
    assert sorted(len(x) for name, x in bundle.weights.items() if name.endswith("sinks")) == [2, 4]
    assert {bundle.weights[name].shape for name in bundle.target.expert_matrices} == {(6 * 96, 128), (6 * 128, 96)}
    assert {layer: len(ids) for layer, ids in bundle.manifest.source["kept_experts"].items()} == {"0": 6, "1": 6}


def test_all_methods_combine_within_a_size(checkpoints, compressed):
    bundle = Bundle(compressed("qwen3.5-moe") / "all")
    assert 500_000 < size_of(bundle.folder) <= 560_000 and divergence(checkpoints("qwen3.5-moe"), bundle.folder) < 1.5
    mixtures = [block for block in bundle.target.blocks if block.kind == "experts"]
    assert [*bundle.manifest.source["kept_experts"]] == [str(block.layer) for block in mixtures]
    for block in mixtures:
        router, gate, up, _, shared_gate, *shared = weights = [bundle.weights[name] for name in block.matrices]
        assert gate.format == up.format and shared[0].format == shared[1].format and up.shape == (4 * 64, 128)
        assert (WeightFormat.of(router).element, shared_gate.element) == (FP16, INT8)
        assert [at for at, weight in enumerate(weights) if not is_sparse(as_floats(weight))] == [0, 4]


def test_an_imported_checkpoint_loses_experts_and_keeps_the_others_codes(checkpoints, tmp_path):
    packed, weights = save_packed(checkpoints("qwen3-moe"), tmp_path / "in")
    bundle = Bundle(edgekit.export(packed, tmp_path / "out", prune=["experts:0.25", "depth:0.3"], **QUICK))
    layer, ids = next(iter(bundle.manifest.source["kept_experts"].items()))
    stored = bundle.weights[f"model.layers.{layer}.mlp.experts.up_proj.weight"]
    expected = np.vstack([weights[f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"] for expert in ids])
    assert len(ids) == 6 and stored.element is INT4 and Original.of([bundle], str(packed))
    np.testing.assert_allclose(as_floats(stored), expected, rtol=1e-6)


@pytest.fixture
def train(checkpoints, tmp_path, monkeypatch):
    count_training_steps(monkeypatch)
    return functools.partial(edgekit.train, output=tmp_path / "trained", data_minutes=1, progress=False)


@pytest.mark.parametrize(("kind", "flag"), [(ScaleAdapter, False), (LoraAdapter, False), (LoraAdapter, True)])
def test_each_expert_has_its_own_adapter_which_merges_exactly(kind, flag):
    torch.manual_seed(0)
    adapter = kind(quantize(torch.randn(4 * 16, 64).numpy(), WeightFormat(INT4, 32)), 4, "cpu", flag)
    adapter.up.data.normal_(0, 0.1)
    x, routes = torch.randn(3, 64), torch.tensor([[0, 3, 0.5, 0.5], [3, 1, 0.5, 0.5], [1, 0, 0.5, 0.5]])
    y = KERNELS["ExpertLinear"](x, adapter, routes, 4, 2)
    expected = expert_linear.reference(x.numpy(), adapter.merged().whole(), routes.numpy(), 4, 2)
    assert relative_error(y.detach().numpy(), expected) < 2e-3
    y.square().sum().backward()
    assert [each.grad.flatten(1).any(1).tolist() for each in (adapter.up, adapter.down)] == [
        [True, True, False, True]
    ] * 2


def test_recovery_brings_a_pruned_mixture_closer(checkpoints, compressed, train):
    before = Bundle(compressed("gpt-oss") / "narrow")
    after = Bundle(train(before.folder, method="recover", source=checkpoints("gpt-oss"), minutes=0.15))
    start, end = after.manifest.options["recovery"]["held_out_kl"]
    assert end < start and after.target == before.target
    assert all((before.weights[name] != after.weights[name]).any() for name in before.target.expert_matrices)


def test_recovery_that_cannot_fit_is_refused_at_once(bundles, train, monkeypatch, tmp_path):
    monkeypatch.setattr(recovery, "total_memory", lambda: 10**6)
    with pytest.raises(edgekit.ResourceError, match="with every expert, in fp32"):
        train(bundles("granite-moe"), method="recover")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("method", "init"), [("eagle3", None), ("draft-model", "gpt-oss")])
def test_drafters_train_for_a_mixture_and_may_be_one(checkpoints, bundles, train, tmp_path, method, init):
    target = bundles("granite-moe")
    head = train(target, method=method, init=init and checkpoints(init), minutes=0.07)
    bundle = Bundle(edgekit.export(target, tmp_path / "fast", draft=head, warm_seconds=0))
    with edgekit.load(bundle.folder, backend="cpu") as model:
        plain, drafted = (model.generate("abc", max_tokens=12, draft=draft) for draft in ("none", *bundle.drafts))
    assert plain.token_ids == drafted.token_ids
    if init:
        old, new = (Original(Source(str(each))).build().weights for each in (checkpoints(init), head))
        same = {name for name in old if name.startswith("model.l") and (old[name].whole() == new[name].whole()).all()}
        assert same == {name for name in old if ".mlp." in name}
        old, new = (load_oracle(each).state_dict() for each in (checkpoints(init), head))
        assert all(torch.equal(old[name], new[name]) for name in old if ".mlp." in name)
