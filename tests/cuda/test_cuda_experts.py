"""Mixtures of experts on the cuda backend."""

import pytest
from twin.run import kernel_compiler

import edgekit
from edgekit.runtimes.backends import CudaBackend
from edgekit.runtimes.backends.cuda.autotune import Tuning
from edgekit.runtimes.backends.cuda.tilings import tilings_for
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import E8M0, FP4, UINT5
from edgekit.runtimes.ir.formats import WeightFormat
from support.checkpoints import MIXTURES, random_tokens, save_checkpoint
from support.cuda import all_logits, logits_in_one_run, open_cuda, plant
from support.formats import bundle_in_format
from support.mixtures import interpreted_logits, typical_error

pytestmark = pytest.mark.cuda
TOKENS = random_tokens(70)


def assert_matches(folder):
    with open_cuda(folder) as backend:
        logits = all_logits(backend, TOKENS)
        assert logits_in_one_run(backend, TOKENS, [69]).tobytes() == logits[-1].tobytes()
    assert typical_error(logits, interpreted_logits(folder, TOKENS)) < 0.01


@pytest.mark.parametrize("family", MIXTURES)
def test_each_kernel_and_the_logits_match(bundles, family, monkeypatch):
    monkeypatch.setenv("EDGEKIT_CUDA_DEBUG", "1")
    assert_matches(bundles(family, group_size=32))


@pytest.mark.parametrize("format", [WeightFormat(FP4, 32, scale_type=E8M0), WeightFormat(UINT5, 32)], ids=str)
def test_formats_with_factors_or_offsets_for_each_row(bundles, tmp_path, format):
    assert_matches(bundle_in_format(Bundle(bundles("gpt-oss", group_size=32)), tmp_path / "out", format))


def test_experts_whose_gate_cannot_be_fused_and_that_fill_no_whole_warp(tmp_path, monkeypatch):
    sizes = {"num_local_experts": 37, "num_experts_per_tok": 5, "num_hidden_layers": 1}
    folder = edgekit.export(save_checkpoint(tmp_path / "in", "gpt-oss", **sizes), tmp_path / "out", warm_seconds=0)
    monkeypatch.setattr(
        "edgekit.runtimes.backends.cuda.fusion.Counter", lambda uses: dict.fromkeys(uses, 2)
    )  # none is sole
    assert_matches(folder)


def test_every_tiling_gives_the_same_bits(bundles, monkeypatch):
    """With 70 rows an expert has more than one task."""
    used, usual = set(), Tuning.tiling
    with open_cuda(bundles("gpt-oss", group_size=32)) as backend:
        expected = logits_in_one_run(backend, TOKENS, list(range(64)))
        for index in range(7):

            def nth_tiling(tuning, shape, rows, index=index):
                if not shape.experts:
                    return usual(tuning, shape, rows)
                found = tilings_for(shape, backend.device.gpu.processors, rows)
                used.add(tiling := found[index % len(found)])
                return tiling

            monkeypatch.setattr(Tuning, "tiling", nth_tiling)
            backend.use_tuning({})
            for count in (3, 13, 70):
                logits = logits_in_one_run(backend, TOKENS[:count], list(range(min(count, 64))))
                assert logits.tobytes() == expected[:count].tobytes()
    assert {tiling.form for tiling in used} == {"split", "staged"}


@pytest.mark.tunes
def test_the_experts_tilings_are_tuned_too(bundles):
    with open_cuda(bundles("granite-moe", group_size=32)) as backend:
        expected, tuning = all_logits(backend, TOKENS[:20]), backend.tune()
        backend.use_tuning(tuning)
        assert all_logits(backend, TOKENS[:20]).tobytes() == expected.tobytes()
    assert "3 of 8 experts of 128 x 128, int4, groups of 32, 512 rows" in tuning


def test_a_run_counts_the_experts_that_it_reads(bundles):
    with open_cuda(bundles("granite-moe", group_size=32)) as backend:
        counts = [logits_in_one_run(backend, TOKENS[:rows], [0]).size and backend.experts_read for rows in (1, 64)]
    assert counts == [2 * 3, 2 * 8]


@pytest.mark.twin
@pytest.mark.checks
@pytest.mark.parametrize(
    ("kernel", "file", "sound", "faulty"),
    [
        (
            "router",
            "router.cu",
            "if (lane == slot) own = token_of(best);",
            "if (lane == slot) own = token_of(best) / 2;",
        ),
        ("matmul_split", "router.cu", "row * MOST_CHOSEN + lane;", "(row == 5 ? 4 : row) * MOST_CHOSEN + lane;"),
    ],
)
def test_a_first_load_finds_a_fault(bundles, empty_cache, tmp_path, monkeypatch, kernel, file, sound, faulty):
    folder = bundles("granite-moe", group_size=32)
    plant(tmp_path, monkeypatch, file, sound, faulty)
    with pytest.raises(edgekit.BackendError, match=f"^The kernel {kernel} .*departs from the reference"):
        edgekit.load(folder, backend="cuda")


@pytest.mark.twin
def test_the_kernels_have_no_races(bundles, empty_cache, monkeypatch, capfd):
    folder = bundles("granite-moe", group_size=32)
    monkeypatch.setenv("TWIN_COMPILER", kernel_compiler("races"))
    with open_cuda(folder) as backend:
        for count in (2, 64):
            all_logits(backend, TOKENS[:count])
    assert "twin:" not in capfd.readouterr().err


def test_it_says_which_experts_it_cannot_take(tmp_path):
    checkpoint = save_checkpoint(tmp_path / "in", "granite-moe", intermediate_size=48, num_hidden_layers=1)
    bundle = Bundle(edgekit.export(checkpoint, tmp_path / "out", warm_seconds=0))
    assert "multiples of 32, and this model has 48" in CudaBackend.unsupported(bundle.target, bundle.weights)
