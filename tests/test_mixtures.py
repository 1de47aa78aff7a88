"""Mixtures of experts on the CPU. tests/test_architectures.py compares each family with transformers."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import edgekit
from edgekit.exporters.model import Model
from edgekit.planning.workload import workload_of
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.placement import Placement, placements
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, FP16, FP32, UINT5
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.shapes import check_graph
from support.checkpoints import MIXTURES, random_tokens, save_checkpoint
from support.drafting import ScriptedDrafter, use_drafter
from support.formats import bundle_in_format
from support.mixtures import interpreted_logits, typical_error

TOKENS = random_tokens(70)


def assert_matches(folder, limit=0.06):
    with closing(open_backend("cpu", Bundle(folder), BackendOptions(128, 2))) as backend:
        logits = backend.extend(TARGET, backend.new_sequence(TARGET), TOKENS)
    assert typical_error(logits, interpreted_logits(folder, TOKENS)) < limit


@pytest.mark.parametrize("family", MIXTURES)
def test_a_default_export_matches_its_reference_and_keeps_its_routers_in_floats(bundles, family):
    bundle = Bundle(bundles(family, warm_seconds=0))
    assert_matches(bundle.folder, 0.15)
    assert {WeightFormat.of(bundle.weights[name]).element for name in bundle.target.router_matrices} == {FP16}


@pytest.mark.parametrize(
    "format",
    [WeightFormat(FP4, 32, scale_type=E8M0), WeightFormat(UINT5, 32), WeightFormat(FP8, 32, scale_type=FP32)],
    ids=str,
)
def test_imported_formats(bundles, tmp_path, format):
    assert_matches(bundle_in_format(Bundle(bundles("gpt-oss", warm_seconds=0)), tmp_path / "out", format))


def test_experts_of_several_parts_whose_rows_are_gathered_in_turns(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 144, "num_local_experts": 3, "num_experts_per_tok": 2}
    checkpoint = save_checkpoint(tmp_path / "in", "granite-moe", num_hidden_layers=1, **sizes)
    assert_matches(edgekit.export(checkpoint, tmp_path / "out", quant="fp32", warm_seconds=0), 1e-3)


def test_a_run_reads_each_chosen_expert_once_and_the_profile_knows(bundles):
    with edgekit.load(bundles("granite-moe", warm_seconds=0), backend="cpu") as model:
        backend, counts = model._session.backend, []
        for tokens, parents in ([5], [-1]), ([5] * 9, [-1] * 9), (TOKENS[:64], [-1] * 64):
            backend.run(TARGET, [Segment(backend.new_sequence(TARGET), tokens, parents, [0])])
            counts.append(backend.experts_read)
        profiled = model._session.profile.experts_read
    assert counts == [2 * 3, 2 * 3, 2 * 8] and profiled[0] == 6 < profiled[-1]


def test_drafts_keep_the_text_and_the_bytes_follow_the_experts(bundles):
    with edgekit.load(bundles("qwen3.5-moe", warm_seconds=0), backend="cpu") as model:
        plain = model.generate("one two", raw=True, max_tokens=30, draft="none")
        use_drafter(model, ScriptedDrafter(plain.token_ids, depth=4, error_rate=0.2, decoys=2))
        result = model.generate("one two", raw=True, max_tokens=30)
    each = [stats.bytes_read / stats.rounds for stats in (plain.stats, result.stats)]
    assert result.token_ids == plain.token_ids and result.stats.accepted_tokens and each[1] > 1.1 * each[0]


def test_only_a_router_s_output_can_name_experts(bundles):
    bundle = Bundle(bundles("granite-moe", warm_seconds=0))
    calls = [*bundle.target.calls]
    at, product = next((at, call) for at, call in enumerate(calls) if call.function == "ExpertLinear")
    for change in ({"inputs": (*product.inputs[:2], product.inputs[0])}, {"attributes": {"experts": 4, "count": 3}}):
        calls[at] = replace(product, **change)
        with pytest.raises(ValueError, match=f"the ExpertLinear that gives {product.output} is not valid"):
            check_graph(replace(bundle.target, calls=tuple(calls)), bundle.weights)


def test_the_cost_model_reads_the_active_experts_for_a_row_and_all_for_a_prompt(bundles):
    bundle = Bundle(bundles("granite-moe", "fp16", warm_seconds=0))
    matrices = workload_of(bundle.target, Model.of(bundle).weights).matrices
    read = [sum(each.size_bytes * each.times_read(rows) for each in matrices) for rows in (1, 512)]
    assert read == pytest.approx([bundle.step_bytes(), sum(bundle.weights[x].nbytes for x in bundle.target.matrices)])
    assert read[1] - read[0] == pytest.approx(2 * 5 * 3 * 128 * 64 * 2)


def test_plan_counts_active_and_total_weights(tmp_path, capsys):
    from edgekit.cli.plan import plan

    config = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}  # Qwen3-30B-A3B
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan(str(tmp_path), "agx-orin-64gb", as_json=True)
    report = json.loads(capsys.readouterr().out)
    best = report["configurations"][report["recommended"]]
    assert np.round(np.array([report["total_weights"], report["active_weights"]]) / 1e9, 1).tolist() == [30.5, 3.4]
    assert 16e9 < best["predicted_memory_bytes"] < 19e9 and 40 < best["predicted_plain_tokens_per_second"] < 120
    assert "A token is predicted to read 1." in report["experts_in_tensorrt"]
    with pytest.raises(edgekit.ResourceError, match="--offload auto"):
        plan(str(tmp_path), "rtx-4060")


@pytest.mark.parametrize("flag", ["none", "3", "experts", "experts:12", "experts,2", "experts:12,2"])
def test_a_placement_prints_as_its_flag(flag):
    assert str(Placement.parse(flag)) == flag


def test_auto_tries_experts_before_whole_layers(bundles):
    target = Bundle(bundles("qwen3-moe", warm_seconds=0)).target
    expected = ["none", "experts:1", "experts", "experts,1", "experts,2", "experts,3"]
    assert list(map(str, placements(target))) == expected
    with pytest.raises(edgekit.InputError, match="has 3 layers, 2 of them with experts"):
        Placement.parse("experts:3").check(target)
    with pytest.raises(edgekit.InputError, match="has no experts"):
        Placement.parse("experts").check(Bundle(bundles("llama")).target)


@pytest.mark.parametrize("offload", ["", "all", -1, 1.5, True, None, "experts:", ",2", "experts2", "٣"], ids=ascii)
def test_a_wrong_placement_is_refused_before_any_export(offload):
    with pytest.raises(edgekit.InputError, match="offload must be none, auto, experts"):
        edgekit.load("no-such-model", offload=offload)


def test_offloading_needs_the_cuda_backend_unless_it_is_automatic(bundles):
    with pytest.raises(edgekit.InputError, match="The cpu backend cannot take offload=experts"):
        edgekit.load(bundles("llama"), backend="cpu", offload="experts")
    with pytest.raises(edgekit.BackendError, match=r"CUDA|NVIDIA|cuda"):
        edgekit.load(bundles("llama"), offload=1)
    for backend in ("auto", "cpu"):
        with edgekit.load(bundles("llama"), backend=backend, offload="auto") as model:
            assert model.backend == "cpu"
