"""The kernels on every family and on awkward sizes, against transformers."""

import ctypes
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import edgekit
from edgekit.planning.random_bundle import RandomBundle, llama_shape
from edgekit.runtimes.backends import CudaBackend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.cuda import fusion, packed_weights
from edgekit.runtimes.backends.cuda.autotune import FUSED_NORMS
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import INT8
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.profiler import time_tree
from support.checkpoints import FAMILIES, UNRELEASED, random_tokens, reference_logits, relative_error, save_checkpoint
from support.cuda import all_logits, logits_in_one_run, open_cuda

pytestmark = pytest.mark.cuda
TOKENS = random_tokens(150)
ROUNDING = 0.01  # of fp16 activations, at worst; a misplaced value costs over 0.1


def assert_matches(checkpoint, folder, tokens=TOKENS):
    with open_cuda(folder) as backend:
        logits = all_logits(backend, tokens)
        assert logits_in_one_run(backend, tokens, [len(tokens) - 1]).tobytes() == logits[-1].tobytes()
    assert relative_error(logits, reference_logits(checkpoint, tokens, Bundle(folder).weights)) < ROUNDING


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name not in UNRELEASED and not name.startswith(("phi", "granite"))]
)
def test_families(checkpoints, bundles, family):
    assert_matches(checkpoints(family), bundles(family))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        *((family, {}) for family in UNRELEASED),
        ("gemma4", {"global_head_dim": 512}),
        ("qwen3.5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}),
    ],
    ids=str,
)
def test_later_families(tmp_path, family, sizes):
    checkpoint = save_checkpoint(tmp_path / "in", family, **sizes)
    with open_cuda(edgekit.export(checkpoint, tmp_path / "out", quant="fp16", warm_seconds=0)) as backend:
        logits = all_logits(backend, TOKENS[:90])
        assert logits_in_one_run(backend, TOKENS[:90], [89]).tobytes() == logits[-1].tobytes()
    assert relative_error(logits, reference_logits(checkpoint, TOKENS[:90])) < 2 * ROUNDING


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 1001}),
        ("llama", {"hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5}),
        ("llama", {"hidden_size": 160, "num_attention_heads": 20, "num_key_value_heads": 1, "intermediate_size": 77}),
        *(("mistral", {"head_dim": size, "sliding_window": 37}) for size in (80, 128, 160)),
        ("qwen3", {"head_dim": 256}),
        ("qwen3", {"hidden_size": 4160, "num_attention_heads": 1, "intermediate_size": 64}),  # a norm's long loop
    ],
    ids=str,
)
def test_sizes(tmp_path, family, sizes):
    checkpoint = save_checkpoint(tmp_path / "in", family, num_hidden_layers=1, **sizes)
    assert_matches(checkpoint, edgekit.export(checkpoint, tmp_path / "out", warm_seconds=0), TOKENS[:70])


def test_a_full_chunk_of_prefill_has_the_bits_of_decoding(bundles):
    tokens = random_tokens(512)
    with open_cuda(bundles("qwen2")) as backend:
        selected = [*range(0, 512, 9), 511]
        assert logits_in_one_run(backend, tokens, selected).tobytes() == all_logits(backend, tokens)[selected].tobytes()


@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_instructions_that_fit_no_pattern_run_by_themselves(checkpoints, bundles, monkeypatch, family):
    monkeypatch.setattr(fusion._Fusion, "_sole_producer", lambda *_: None)
    assert_matches(checkpoints(family), bundles(family), TOKENS[:40])


def test_matrices_of_different_formats_are_not_stacked(checkpoints, bundles):
    bundle, finer = Bundle(bundles("llama3")), Bundle(bundles("llama3", "int8"))
    bundle.weights |= {name: weight for name, weight in finer.weights.items() if "k_proj" in name or "up_proj" in name}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.cuda.Bundle", lambda _: bundle)
        with open_cuda(bundle.folder) as backend:
            logits = all_logits(backend, TOKENS[:40])
    assert relative_error(logits, reference_logits(checkpoints("llama3"), TOKENS[:40], bundle.weights)) < ROUNDING


@pytest.mark.parametrize(
    ("family", "mixer"),
    [
        ("qwen3.5", ["norm_rows", "matmul_split", "convolution", "scan", "norm_rows", "matmul_split"]),
        ("nemotron", ["norm_rows", "matmul_split", "convolution", "scan", "norm_rows", "matmul_split"]),
        ("lfm2", ["norm_rows", "matmul_split", "elementwise", "convolution", "matmul_split"]),
    ],
)
def test_a_recurrent_layer_s_gates_and_splits_cost_no_kernel(bundles, family, mixer):
    with open_cuda(bundles(family, "int8")) as backend:
        names = [launch.kernel.name for launch in backend.programs[TARGET].launches(8, 8, backend.tuning)]
    assert names[1 : len(mixer) + 2] == [*mixer, "norm_rows"]


def test_a_prompt_s_early_chunks_skip_the_layers_that_share_a_cache(bundles):
    with open_cuda(bundles("gemma4")) as backend:
        whole, cut = (
            backend.programs[TARGET].launches(64, 0, backend.tuning, only_caches=cut) for cut in (False, True)
        )
    assert [[each.kernel.name for each in launches].count("attention") for launches in (whole, cut)] == [4, 1]


@pytest.mark.parametrize(("family", "in_layer"), [("llama3", 7), ("qwen3", 8)])
def test_kernels_in_a_step(bundles, family, in_layer):
    with open_cuda(bundles(family)) as backend:
        apart, fused = (len(backend.programs[TARGET].launches(8, 8, backend.tuning, fuses)) for fuses in (False, True))
    assert (apart, fused) == (2 * in_layer + 7, 2 * (in_layer - 2) + 8)  # the first and the last norm follow no matmul


@pytest.mark.parametrize("sizes", [{}, {"hidden_size": 4160, "num_attention_heads": 1, "intermediate_size": 64}])
def test_norms_inside_matmuls_change_no_bit(tmp_path, sizes):
    checkpoint = save_checkpoint(tmp_path / "in", "qwen3", **sizes)
    with open_cuda(edgekit.export(checkpoint, tmp_path / "out", warm_seconds=0)) as backend:
        expected = all_logits(backend, TOKENS[:8])
        backend.use_tuning({FUSED_NORMS: "8"})
        for count in (1, 3, 8):
            assert all_logits(backend, TOKENS[:count]).tobytes() == expected[:count].tobytes()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"num_key_value_heads": 4}),
        ("llama", {"hidden_size": 192, "num_attention_heads": 6}),
        ("mistral", {"sliding_window": 150}),
    ],
    ids=str,
)
def test_deep_trees_in_a_long_text_have_the_bits_of_a_prompt(tmp_path, family, sizes):
    """Parts hold several spans, the tree crosses the end of one, and its long branch reaches back into an old one."""
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 2048}
    checkpoint = save_checkpoint(tmp_path / "in", family, **sizes)
    with open_cuda(edgekit.export(checkpoint, tmp_path / "out", warm_seconds=0), 2048) as backend:
        tokens = random_tokens(backend.programs[TARGET].attention.full_length + 30)
        sequence = backend.new_sequence(TARGET)
        expected = backend.extend(TARGET, sequence, tokens)[-40:]
        sequence.rewind(len(tokens) - 40)
        tree = Segment(sequence, [7, *tokens[-40:]], [-1, -1, *range(1, 40)], list(range(1, 41)))
        assert backend.run(TARGET, [tree])[0].logits.tobytes() == expected.tobytes()
        sequence.rewind(len(tokens) - 70)
        prompt = Segment.chain(sequence, tokens[-70:], list(range(30, 70)))
        assert backend.run(TARGET, [prompt])[0].logits.tobytes() == expected.tobytes()
    reference = reference_logits(checkpoint, tokens, Bundle(tmp_path / "out").weights)
    assert relative_error(expected, reference[-40:]) < ROUNDING


@pytest.mark.twin
@pytest.mark.parametrize("cached", [500, 512, 560])
def test_no_warp_of_attention_has_more_to_do_for_a_tree_than_for_one_token(monkeypatch, cached):
    monkeypatch.setenv("TWIN_PROCESSORS", "132")
    longest_chain, chains = ctypes.CDLL("libcuda.so.1").twin_longest_chain, []
    bundle = RandomBundle(replace(llama_shape(1, 192, 64, 3, 1, 64), head_size=128), 64, INT8)
    with closing(CudaBackend(bundle, BackendOptions(1024, 1))) as backend:
        sequence = backend.new_sequence(TARGET)
        sequence.fill(cached)
        for size in (1, 16, 32):
            longest_chain(b"attention")
            time_tree(backend, sequence, size)
            chains.append(longest_chain(b"attention"))
    assert chains == [36] * 3  # one span: 16 products for a tile's scores, and 20 for a strip's values and the totals


def test_weights_go_up_in_parts_and_their_pages_are_released(bundles, monkeypatch):
    with open_cuda(bundles("llama")) as backend:
        expected = all_logits(backend, TOKENS[:8])
    releases = []
    monkeypatch.setattr(packed_weights, "STAGING_BYTES", 1000)
    monkeypatch.setattr("edgekit.runtimes.bundle.weight_file.WeightFile.release_pages", lambda _: releases.append(1))
    with open_cuda(bundles("llama")) as backend:
        assert np.array_equal(all_logits(backend, TOKENS[:8]), expected)
    assert len(releases) >= Bundle(bundles("llama")).step_bytes() / 1000
