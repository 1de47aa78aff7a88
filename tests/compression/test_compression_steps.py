"""Each step on its own, against a plain statement of what it is for."""

import functools
import itertools

import numpy as np
import pytest
import torch

from edgekit.exporters.calibration.fisher import measure_fisher
from edgekit.exporters.calibration.hessians import Hessians, cholesky, measure_hessians
from edgekit.exporters.calibration.kl_probe import KlProbe
from edgekit.exporters.calibration.stages import Network, batches_of, run_stage
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.progress import no_progress
from edgekit.exporters.pruning import sparsity
from edgekit.exporters.quantization import mixed_precision
from edgekit.exporters.quantization.awq import apply_awq
from edgekit.exporters.quantization.gptq import Gptq
from edgekit.exporters.quantization.rtn import quantize
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.torch_graph import run_graph
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import LOGITS, TARGET
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import FAMILIES, RECURRENT, as_floats, random_tokens, reference_logits, relative_error

PASSAGES = [random_tokens(length, length) for length in (150, 90, 200, 100)]
BATCHES = list(batches_of(PASSAGES, "cpu"))


@pytest.fixture
def networks(checkpoints):
    return lambda family: Network(Original(Source(str(checkpoints(family)))).build(), "cpu")


@pytest.fixture
def problem():
    """A matrix, and the moments of inputs that are correlated and have a mean."""
    torch.manual_seed(0)
    inputs = torch.randn(2000, 24) @ torch.randn(24, 256) + 2 * torch.randn(2000, 256) + 1
    return torch.randn(40, 256), inputs.T @ inputs / len(inputs)


def output_errors(error, hessian):
    return (torch.as_tensor(error) @ hessian * torch.as_tensor(error)).sum(1)


@pytest.mark.parametrize("family", FAMILIES)
def test_stages_on_joined_passages_compute_the_model(checkpoints, networks, family):
    network = networks(family)
    expected = np.concatenate([reference_logits(checkpoints(family), passage) for passage in PASSAGES])
    assert relative_error(torch.cat(network.values(BATCHES, network.stages)).numpy(), expected) < 1e-4


@pytest.mark.parametrize("family", ["llama3", "qwen3", "muse", "gemma4", "gemma4u", *RECURRENT])
def test_balancing_changes_the_weights_and_not_what_they_compute(networks, family, tmp_path):
    network = networks(family)
    measure_hessians(network, BATCHES, Store(tmp_path), no_progress)
    stream = network.values(BATCHES, [network.embedding])[0]
    for stage in network.sublayers:
        block, weights, moments = stage.block, network.load(stage), Hessians.load(Store(tmp_path), stage, "cpu")
        expected = run_stage(stage, weights, BATCHES[0], stream)[block.output]
        power = output_errors(weights[block.writer], moments.written)
        apply_awq(stage, weights, moments)
        changed = {
            name for name, was in network.load(stage).items() if not torch.allclose(weights[name], was, rtol=0.01)
        }
        assert changed >= set(block.readers if block.norm else ())
        assert block.writer in changed or not (block.is_linear or family in ("granite4h", "nemotron"))
        found = run_stage(stage, weights, BATCHES[0], stream)[block.output]
        torch.testing.assert_close(found, stream := expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output_errors(weights[block.writer], moments.written), power, atol=0, rtol=1e-4)


@pytest.mark.parametrize(("family", "growth"), [("gemma4u", 2), ("llama", 16)])
def test_balancing_leaves_gemma_most_of_its_headroom(networks, family, growth, tmp_path):
    network = networks(family)
    measure_hessians(network, BATCHES, Store(tmp_path), no_progress)
    weights, moments = network.load(stage := network.sublayers[1]), Hessians.load(Store(tmp_path), stage, "cpu")
    moments.written[0, 0] *= 1e-12  # a channel that the text leaves quiet
    before = weights[stage.block.writer].clone()
    apply_awq(stage, weights, moments)
    assert (before / weights[stage.block.writer]).max() == pytest.approx(growth)


def test_the_delta_rule_runs_on_threads_that_training_has_set(checkpoints, networks, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    network, expected = networks("qwen3.5"), reference_logits(checkpoints("qwen3.5"), PASSAGES[0])
    assert relative_error(network.values(BATCHES[:1], network.stages)[0][: len(expected)].numpy(), expected) < 1e-4


def test_lent_values_are_saved_once_and_resumed_from(networks, tmp_path, monkeypatch):
    network, written, write = networks("gemma4"), [], Store.write

    def interrupted_write(store, name, arrays):
        written.append(name)
        if name == network.sublayers[7].name and written.count(name) == 1:
            raise KeyboardInterrupt
        write(store, name, arrays)

    measure_hessians(network, BATCHES, whole := Store(tmp_path / "whole"), no_progress)
    monkeypatch.setattr(Store, "write", interrupted_write)
    with pytest.raises(KeyboardInterrupt):
        measure_hessians(network, BATCHES, resumed := Store(tmp_path / "resumed"), no_progress)
    measure_hessians(network, BATCHES, resumed, no_progress)
    lent = [name for stage in network.stages for name in stage.lends]
    assert [written.count(name) for name in (network.sublayers[0].name, *lent)] == [1] * 6
    assert not any(name in resumed for name in lent)
    np.testing.assert_equal(*(store.read(network.sublayers[-1].name) for store in (whole, resumed)))


def test_sensitivity_follows_shared_keys_and_values_back_to_their_lender(networks):
    network, batch = networks("gemma4"), BATCHES[0]
    weights = {name: each for stage in network.stages for name, each in network.load(stage).items()}
    weights[network.embedding.block.writer].requires_grad_()
    values = run_graph(network.model.graphs[TARGET], weights, batch.inputs())
    drawn = torch.multinomial(values[LOGITS].detach().softmax(1), 1, generator=torch.Generator().manual_seed(0))
    products = {call.inputs[1]: values[call.output] for stage in network.sublayers for call in stage.matmuls}
    loss = torch.nn.functional.cross_entropy(values[LOGITS], drawn[:, 0], reduction="sum")
    found = measure_fisher(network, [batch], no_progress)
    for name, slope in zip(products, torch.autograd.grad(loss, [*products.values()]), strict=True):
        np.testing.assert_allclose(found[name], slope.square().mean(0) / 2, rtol=1e-3)


@pytest.mark.parametrize("positive", [False, True])
def test_compensation_halves_the_error_and_reports_it(problem, positive):
    matrix, hessian = problem
    rounded, reported = Gptq(hessian, positive, keeps_zeros=False).quantize(matrix, WeightFormat(INT4, 64))
    errors = output_errors(as_floats(rounded) - matrix.numpy(), hessian)
    nearest = output_errors(
        as_floats(quantize(matrix.numpy(), WeightFormat(INT4, 64), None, positive)) - matrix.numpy(), hessian
    )
    assert errors.sum() < nearest.sum() / 2 and (rounded.scales > 0).all() == positive
    np.testing.assert_allclose(reported, errors, rtol=1e-3)


def test_a_singular_hessian_is_damped():
    factor = cholesky(torch.ones(64, 64))
    assert factor.isfinite().all() and torch.allclose(factor @ factor.T, torch.ones(64, 64), atol=0.02)


def test_each_step_of_sparsity_lowers_the_error(problem):
    matrix, hessian = problem
    mask = sparsity.best_two_of_four(matrix.abs() * hessian.diagonal().sqrt())
    first, pulls = output_errors(matrix * ~mask, hessian), (matrix * ~mask) @ hessian
    sparsity.refine_mask(matrix, mask, pulls, hessian)
    refined, sparse = output_errors(matrix * ~mask, hessian), sparsity.sparsified(matrix, hessian)
    assert (refined < first).all() and (output_errors(matrix - sparse, hessian) < refined).all()
    assert ((sparse != 0) == mask).all() and (mask.unflatten(1, (-1, 4)).sum(2) == 2).all()


def test_sensitivity_predicts_the_divergence_that_noise_causes(networks):
    network, random = networks("llama"), np.random.default_rng(0)
    stage = network.sublayers[1]
    weight = network.model.weights[stage.block.writer].whole()
    noises = random.normal(0, 0.01, (8, *weight.shape)).astype(np.float32)
    measured = KlProbe(network, BATCHES).divergences(
        [{stage.block.writer: LazyWeight.of(weight + noise)} for noise in noises]
    )
    streams, weights = network.values(BATCHES, network.stages[:2]), network.load(stage)
    inputs = [
        run_stage(stage, weights, *pair)[stage.matmuls[-1].inputs[0]] for pair in zip(BATCHES, streams, strict=True)
    ]
    errors = 0.01**2 * torch.cat(inputs).square().sum(1).mean().item()
    predicted = measure_fisher(network, BATCHES, no_progress)[stage.block.writer].sum() * errors
    assert predicted == pytest.approx(np.mean(measured), rel=0.3)


def test_a_probe_gives_each_change_its_own_divergence(checkpoints, networks):
    network, names = networks("llama3"), [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (0, 1)]
    weights = {name: weight.whole() for name, weight in network.model.weights.items()}
    halved = LazyWeight.of(weights[names[0]] / 2)
    changes = [{}, {names[0]: halved}, {names[0]: halved, names[1]: halved}, {names[1]: halved}]

    def logits(change):
        return reference_logits(checkpoints("llama3"), PASSAGES[0], weights | dict.fromkeys(change, halved.whole()))

    found = KlProbe(network, list(batches_of(PASSAGES[:1], "cpu"))).divergences(changes)
    assert found == pytest.approx([kl_divergence(logits({}), logits(change)).mean() for change in changes], abs=1e-4)


@pytest.mark.parametrize("size", [230_000, 260_000, 300_000, 10**6])
def test_allocation_is_the_best_that_fits(size):
    random, options = np.random.default_rng(size), {}
    for name in "abcde":
        sizes, harms = np.sort(random.integers(6, 20, 4)) * 4096, np.sort(random.exponential(size=4))[::-1]
        options[name] = [mixed_precision.Option(None, int(size), harm) for size, harm in zip(sizes, harms, strict=True)]
    fitting = [choice for choice in itertools.product(*options.values()) if sum(each.size for each in choice) <= size]
    best = min(fitting, key=lambda choice: sum(each.kl for each in choice))
    assert mixed_precision.allocate(options, {}, size) == dict(zip(options, best, strict=True))
