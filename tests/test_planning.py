"""The cost model, `edgekit plan`, and `export --device`."""

import importlib
import json
import logging
import shlex
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.exporters.architectures.graph_builder import GraphBuilder
from edgekit.exporters.model import Model
from edgekit.exporters.progress import no_progress
from edgekit.exporters.quantization.precision import Precision
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.planning import device_benchmark
from edgekit.planning.expected_tokens import best_trees
from edgekit.planning.planned_model import PlannedModel
from edgekit.planning.random_bundle import RandomBundle
from edgekit.planning.search import ConfigurationSearch
from edgekit.planning.workload import ShapesOnly, workload_of
from edgekit.profiles.catalogue import SHARES, look_up
from edgekit.profiles.cost import BACKEND_TRAITS, Attention, Matrices, Rates, Workload, prefill_seconds, step_cost
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import INT8
from edgekit.runtimes.ir.graph import TARGET
from support.checkpoints import RECURRENT, random_tokens

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"max_position_embeddings": 131072}
LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"tie_word_embeddings": True}


@pytest.fixture
def config(tmp_path):
    """A folder with nothing but a config."""

    def write(values, name="a model"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(values))
        return str(tmp_path / name)

    return write


@pytest.fixture
def board(tmp_path):
    """The file of an Orin Nano that has this much memory for a model."""

    def write(memory_bytes, **rates):
        device, path = look_up("orin-nano-8gb"), tmp_path / f"{memory_bytes}.json"
        device = replace(device, name="board", memory_bytes=int(memory_bytes), rates=device.rates._replace(**rates))
        path.write_text(json.dumps(device.to_dict()))
        return str(path)

    return write


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def plan(model, device, *more):
    report = json.loads(command("plan", model, "--device", device, "--json", *more))
    return report, report["configurations"][report["recommended"]]


def test_a_step_costs_its_bytes_its_arithmetic_and_its_launches():
    rates = Rates(100, 1000, 500, 1, 2000, 50, 0.25, overlap=1)
    matrices = Matrices("int4", False, 400, 200), Matrices("int8", True, 100, 100)
    work = Workload(matrices, (Attention(0, 10, 4), Attention(8, 10, 4)), 5, 25, launches=2, widest=1)
    reading = (200 + 100 + 4 * (21 + 8)) / 100
    computing = 2 * 400 / 1000 + 100 / 500 + 2 * 2 * 10 * (21 + 8) / 2000 + (2 * 5 + 25) / 50 + 0.5
    cost = step_cost(rates, BACKEND_TRAITS["cpu"], work, rows=2, selected=1, context=20)
    assert cost == pytest.approx((reading + computing, reading, computing))
    assert step_cost(rates._replace(overlap=50), BACKEND_TRAITS["cpu"], work, 2, 1, 20).seconds == pytest.approx(
        reading + 1.2
    )
    chunks = [(64, 0, 0), (6, 1, 64)]
    assert prefill_seconds(rates, BACKEND_TRAITS["cpu"], work, 70) == sum(
        step_cost(rates, BACKEND_TRAITS["cpu"], work, *chunk).seconds for chunk in chunks
    )


@pytest.mark.parametrize(("family", "quant"), [("llama", "int4"), ("llama3", "int8"), ("qwen3", "fp32")])
def test_the_config_alone_gives_the_bundle_s_bytes(checkpoints, bundles, family, quant):
    bundle, planned = Bundle(bundles(family, quant)), PlannedModel(str(checkpoints(family)))
    shapes = planned.in_precision(Precision(quant))
    work = workload_of(shapes.graphs[TARGET], shapes.weights)
    assert work == workload_of(bundle.target, Model.of(bundle).weights)
    assert sum(matrices.size_bytes for matrices in work.matrices) == bundle.step_bytes()
    assert sum(layers.cache_bytes for layers in work.attention) == bundle.target.cache_bytes(1)
    assert (
        ConfigurationSearch(planned, look_up("rtx-4090")).configure(Precision(quant), (), None).weight_bytes
        == bundle.weight_bytes
    )


@pytest.mark.parametrize("family", ["gemma4", "gemma4u", *RECURRENT])
def test_planned_memory_is_what_the_runtime_counts(checkpoints, bundles, family):
    bundle, planned = Bundle(bundles(family)), PlannedModel(str(checkpoints(family)))
    configuration = ConfigurationSearch(planned, look_up("rtx-4090")).configure(Precision(), (), None)
    assert configuration.weight_bytes == bundle.resident_bytes
    assert (bundle.resident_bytes < bundle.weight_bytes) == (family == "gemma4")
    assert all(configuration.cache_bytes(length) == bundle.cache_bytes(length) for length in (0, 100, 5000))
    shapes = planned.in_precision(Precision())
    assert workload_of(shapes.graphs[TARGET], shapes.weights) == workload_of(bundle.target, Model.of(bundle).weights)
    assert plan(checkpoints(family), "rtx-4090", "--draft", "swift")[1]["context"] == 512


@pytest.mark.parametrize("drafter", ["gemma4", "qwen3.5"])
def test_a_draft_model_s_caches_are_planned_as_they_are_loaded(checkpoints, bundles, tmp_path, drafter):
    planned = PlannedModel(str(bundles("llama")))
    search = ConfigurationSearch(planned, look_up("rtx-4090"))
    configuration = search.configure(Precision(), [planned.draft(str(checkpoints(drafter)))], None)
    bundle = Bundle(edgekit.export(bundles("llama"), tmp_path / "out", draft=checkpoints(drafter), warm_seconds=0))
    assert (configuration.weight_bytes, configuration.cache_bytes(5000)) == (
        bundle.resident_bytes,
        bundle.cache_bytes(5000),
    )


def test_a_step_reads_and_writes_the_recurrent_states_once(bundles):
    bundle, rates = Bundle(bundles("qwen3.5")), Rates(100, 1000, 500, 1, 2000, 50, 0.25, overlap=1)
    work, scans, tails = workload_of(bundle.target, Model.of(bundle).weights), 2 * 4 * 32 * 48, 2 * 3 * 320
    assert (work.state_bytes, work.state_products) == (4 * (scans + tails), 4 * scans + tails)
    whole, bare = (step_cost(rates, BACKEND_TRAITS["cpu"], x, 8, 8, 20) for x in (work, work._replace(state_bytes=0)))
    assert whole.reading_seconds - bare.reading_seconds == pytest.approx(2 * work.state_bytes / 100)
    assert whole.computing_seconds - bare.computing_seconds == pytest.approx(8 * work.state_products / 2000)


def test_attention_to_another_layer_s_cache_or_another_graph_s_is_counted(bundles):
    bundle = Bundle(bundles("gemma4"))
    work = workload_of(bundle.target, Model.of(bundle).weights)
    assert work.attention == (Attention(20, 2 * 128, 2 * 256), Attention(0, 2 * 256, 2 * 512))
    net, caches = GraphBuilder(ShapesOnly()), bundle.target.caches
    net.borrow_caches(caches)
    mixed = net.call("CrossAttention", net.columns(0, 128), caches[0].name, caches[1].name, scale=1.0, window=20)
    assert workload_of(net.finish(None, mixed), {}).attention == (Attention(20, 128, 256),)


def test_the_longest_context_of_a_hybrid_counts_its_states_once(config):
    planned = PlannedModel(config({"model_type": "qwen3_5_text"}))
    needed = ConfigurationSearch(planned, device := look_up("rtx-4090")).configure(Precision(), (), None).memory(8192)
    exact = ConfigurationSearch(planned, replace(device, memory_bytes=needed))
    assert exact.configure(Precision(), (), None).longest_context() == 8192


@pytest.mark.parametrize("family", ["gemma4", "gemma4u", *RECURRENT])
def test_random_bundles_of_every_kind_of_layer_run(checkpoints, bundles, family):
    bundle = RandomBundle(Original(Source(str(checkpoints(family)))).architecture, 64, INT8)
    assert bundle.workload() == workload_of(bundle.target, Model.of(Bundle(bundles(family))).weights)
    assert not any(bundle.weights[name].codes.strides[0] for name in bundle.target.mapped_tables.values())
    with closing(open_backend("cpu", bundle, BackendOptions(128, 1))) as backend:
        logits = backend.extend(TARGET, backend.new_sequence(TARGET), random_tokens(100))
    assert np.isfinite(logits).all() and logits.std(axis=1).min() > 0.5


def test_sizes_that_no_graph_can_have_get_no_plan(config):
    with pytest.raises(edgekit.CheckpointError, match="too wide"):
        plan(config({"model_type": "qwen3_5_text", "linear_key_head_dim": 2**21}), "rtx-4090")


def test_probing_finds_the_rates_of_a_simulated_device(monkeypatch):
    true = Rates(30e9, 150e9, 120e9, 50e9, 40e9, 2e9, 1e-6, 2.5)

    class Simulated:
        def __init__(self, bundle, options):
            self.work = bundle.workload()

        tune = use_tuning = close = lambda self, *tuning: {}

        def measure_bandwidth(self):
            return 45e9

    def time_steps(backend):
        return [
            ((n, at), step_cost(true, BACKEND_TRAITS["cpu"], backend.work, n, n, at).seconds)
            for n, at in device_benchmark._STEPS
        ]

    monkeypatch.setitem(device_benchmark.BACKENDS, "cpu", Simulated)
    monkeypatch.setattr(device_benchmark, "_time_steps", time_steps)
    monkeypatch.setattr(device_benchmark, "_SWEEPS", 1)
    found = device_benchmark.probe_device("cpu", 1, None, no_progress).rates
    assert found[:5] == pytest.approx(true[:5], rel=0.05) and found.overlap == pytest.approx(2.5, rel=0.1)


def test_published_jetson_speeds_are_reproduced_by_the_catalogue_s_constants(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    published = importlib.import_module("published")
    shares = published.fit_shares(lambda figure: figure.kernels)
    errors = published.errors_of(shares)
    held_out = [abs(errors[figure]) for figure in published.DECODING if figure not in published.FITTED]
    assert len(held_out) == 16 and max(held_out) < 0.25
    assert published.mean_shares(shares) == pytest.approx(SHARES, rel=0.02)


def test_a_tree_takes_the_likeliest_paths():
    chain, flat = best_trees(0.9, 8), best_trees(0.9, 1)
    assert chain[2].tokens == pytest.approx(1 + 0.9 + 0.81) and chain[2].levels == (1, 1)
    assert flat[-1].tokens < 2 and flat[-1].levels == (1,)
    continued = best_trees(0.9, 1, beyond=0.5)[2]
    assert continued.tokens == pytest.approx(1 + 0.9 + 0.45) and continued.levels == (1,)


def test_a_plan_lists_what_fits_from_a_config_alone(config):
    model = config(LLAMA_8B)
    report, best = plan(model, "orin-nx-16gb")
    rows = report["configurations"]
    assert {each["quant"] for each in rows} == {"int4", "int8"}
    assert {each["drafter"] for each in rows} == {"training-free", "new head"}
    assert all(each["predicted_memory_bytes"] < report["device"]["memory_bytes"] for each in rows)
    assert (best["quant"], best["context"], best["drafter"], report["limit"]) == (
        "int4",
        4096,
        "training-free",
        "bandwidth",
    )
    assert 14 < best["predicted_plain_tokens_per_second"] < 20  # its 4.5 GB at 102 GB/s would give 22
    text = " ".join(command("plan", model, "--device", "orin-nx-16gb").split())
    assert "PREDICTIONS" in text and "right 50% of the time" in text and text.endswith(report["command"])


def test_the_limit_is_memory_bandwidth_or_compute(config, board):
    model = config(LLAMA_8B)
    devices = [board(5.65e9), "agx-orin-64gb", board(7e9, int4_per_second=5e11)]
    reports = [plan(model, device) for device in devices]
    assert [report["limit"] for report, _ in reports] == ["memory", "bandwidth", "compute"]
    assert reports[0][1]["context"] < 4096 and reports[1][1]["tree_size"] > reports[2][1]["tree_size"]


def test_a_model_that_cannot_fit_gets_the_shortfall_and_remedies_that_work(config, board):
    model = config(LLAMA_8B)
    with pytest.raises(edgekit.ResourceError, match=r"int4 head.* GB too little.*a device such as orin-nano-8gb"):
        plan(model, "orin-nano-4gb")
    with pytest.raises(edgekit.ResourceError, match=r"MB too little.*--prune depth:0\.05"):
        plan(model, board(4.9e9))
    with pytest.raises(edgekit.ResourceError, match=r"--context \d+") as refusal:
        plan(model, "orin-nano-8gb", "--context", 65536)
    shorter = int(str(refusal.value).split("--context ")[1].split(";")[0])
    assert plan(model, "orin-nano-8gb", "--context", shorter)[1]["context"] == shorter


def test_a_drafter_is_recommended_only_where_it_pays(config):
    model, small = config(LLAMA_8B), config(LLAMA_1B | {"num_hidden_layers": 4}, "small")
    report, best = plan(model, "orin-nx-16gb", "--draft", small, "--draft", "swift", "--acceptance", 0.7)
    assert best["drafter"] == small and f"--draft {shlex.quote(small)} --draft-vocab" in report["command"]
    assert len(report["warnings"]) == 1 and "swift is predicted to lose" in report["warnings"][0]
    report, best = plan(model, "orin-nx-16gb", "--draft", small, "--acceptance", 0.2)
    assert best["drafter"] == "training-free" and "%. It would need" in report["warnings"][0]
    assert best["assumed_acceptance"] == 0.5


def test_a_quantized_checkpoint_is_planned_as_it_is_stored(config):
    model = config(LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}})
    report, best = plan(model, "rtx-4090")
    assert (best["quant"], best["head_quant"]) == ("int4", "fp16") and "quant" not in report["command"].split(" -o ")[1]


def test_what_export_would_refuse_gets_no_plan(config, checkpoints):
    with pytest.raises(edgekit.CheckpointError, match="bitsandbytes"):
        plan(config(LLAMA_8B | {"quantization_config": {"quant_method": "bitsandbytes"}}), "rtx-4090")
    with pytest.raises(edgekit.CheckpointError, match="tokenizer"):
        plan(config(LLAMA_8B, "other"), "rtx-4090", "--draft", checkpoints("llama"))


def test_the_printed_command_exports_what_was_recommended(checkpoints, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report, best = plan(checkpoints("llama"), "rtx-4090", "--context", 100)
    assert best["quant"] == "int8"  # so small a model is no faster in INT4
    words = shlex.split(report["command"])
    command(*words[1:], "--warm-seconds=0")
    with edgekit.load(words[4]) as model:
        assert (model.context, model._session.bundle.manifest.options["quant"]) == (100, "int8")
    assert plan(words[4], "rtx-4090", "--context", 100)[1] == best


@pytest.mark.parametrize(("flags", "quant"), [({}, "int8"), ({"quant": "int4"}, "int4"), ({"quant": "fp16"}, "fp16")])
def test_an_export_for_a_device_fills_only_what_was_left_open(checkpoints, tmp_path, caplog, flags, quant):
    caplog.set_level(logging.INFO, "edgekit")
    folder = edgekit.export(checkpoints("llama"), tmp_path / "out", device="rtx-4090", warm_seconds=0, **flags)
    options = Bundle(folder).manifest.options
    assert (options["quant"], options["device"]) == (
        quant,
        "rtx-4090",
    ) and "Predicted on the cuda backend" in caplog.text


@pytest.mark.parametrize("device", ["orin-nano-8gb", "agx-orin-64gb:30w"])
def test_engines_for_a_jetson_are_refused_before_tensorrt_is_asked_for(checkpoints, tmp_path, monkeypatch, device):
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    options = {"format": "tensorrt", "engines": True, "warm_seconds": 0}
    with pytest.raises(
        edgekit.InputError, match=r"cannot load those engines.*edgekit prepare BUNDLE --backend tensorrt"
    ):
        edgekit.export(checkpoints("llama"), tmp_path / "out", device=device, **options)
    with pytest.raises(edgekit.BackendError, match="tensorrt-rtx"):
        edgekit.export(checkpoints("llama"), tmp_path / "out", device="rtx-4090", **options)
    assert not any(tmp_path.iterdir())


def test_a_bundle_takes_a_device_s_context(bundles, tmp_path):
    folder = edgekit.export(bundles("llama"), tmp_path / "out", device="orin-nano-4gb", context=77)
    assert (
        Bundle(folder).manifest.default_context == 77 and Bundle(folder).identity == Bundle(bundles("llama")).identity
    )


def test_an_export_warns_before_it_needs_the_weights(config, board, tmp_path, caplog):
    model = config(LLAMA_8B)
    cases = {
        "orin-nano-4gb": "should not fit",
        "rtx-4090": "swift is predicted to lose",
        board(5.7e9): "Only a context",
    }
    for device, warning in cases.items():
        assert warning not in caplog.text
        with pytest.raises(edgekit.CheckpointError):
            edgekit.export(model, tmp_path / "out", device=device, draft="swift")
        assert warning in caplog.text


def test_a_model_that_the_device_s_backend_cannot_run_gets_a_warning(config, tmp_path, caplog):
    model, refusal = config(LLAMA_1B | {"head_dim": 384}), "The cuda backend takes head sizes"
    (warning,) = plan(model, "rtx-4090")[0]["warnings"]
    assert warning.startswith(refusal) and "this model has 384" in warning
    assert not plan(config(LLAMA_1B, "usual"), "rtx-4090")[0]["warnings"]
    with pytest.raises(edgekit.CheckpointError):  # it goes on, and finds only a config
        edgekit.export(model, tmp_path / "out", device="rtx-4090")
    assert warning in caplog.text


@pytest.mark.parametrize("flags", [["--acceptance=1.5"], ["--context=0"], ["--context=999999"], ["--draft=swift:2"]])
def test_bad_options_are_refused(config, flags):
    with pytest.raises(edgekit.InputError):
        plan(config(LLAMA_8B), "rtx-4090", *flags)


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("flags", [{}, {"kv": "int4"}, {"kv": "int8", "kv_budget": 300}])
def test_a_plan_counts_the_caches_that_loading_does(bundles, family, flags):
    def recommended(*more):
        own = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        command = ["plan", str(bundles(family)), "--device=orin-nano-8gb", "--context=512", "--json", *own, *more]
        report = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
        return report["configurations"][report["recommended"]] | {"run": shlex.split(report["run_command"])}

    alone, served = recommended(), recommended("--max-batch=3", "--memory-limit=2GB")
    assert alone["predicted_cache_bytes"] == Bundle(bundles(family), **flags).cache_bytes(512)
    assert served["predicted_cache_bytes"] == 3 * alone["predicted_cache_bytes"]
    assert (alone["predicted_prefix_cache_bytes"], served["predicted_prefix_cache_bytes"]) == (0, 250_000_000)
    assert served["predicted_memory_bytes"] > alone["predicted_memory_bytes"] + 250_000_000
    assert (alone["run"][1], served["run"][1], served["run"][-2:]) == ("run", "serve", ["--prefix-cache", "250MB"])
    with pytest.raises(edgekit.ResourceError, match=r"the limit has 100 MB.*a higher --memory-limit"):
        recommended("--memory-limit=100MB")
