"""LM heads that score only some tokens in full: those in two stages, and those with a shortlist."""

import ctypes
import functools

import numpy as np
import pytest

import edgekit
from edgekit.runtimes.backends.contract import Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.formats import BEST_TILES, HEAD_TILE
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.operations.rowwise import NEVER
from edgekit.runtimes.validation.batch_invariance import check_batch_invariance
from support.checkpoints import reference_logits, relative_error, save_checkpoint
from support.cuda import open_cuda, plant

pytestmark = pytest.mark.cuda
VOCABULARY = 5003
"""Its last tile and its last word of bits are partly empty."""
TOKENS = [5, 4990, 17, 3000, 5002, 40]
ROUNDING = 0.01


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    return save_checkpoint(tmp_path_factory.mktemp("wide"), "llama", tie_word_embeddings=True, **sizes)


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    @functools.cache
    def export(has_shortlist):
        folder = tmp_path_factory.mktemp("head")
        (folder / "domain").write_text("abc")
        options = {"vocab_from": folder / "domain", "vocab_size": 300} if has_shortlist else {}
        bundle = Bundle(edgekit.export(checkpoint, folder / "out", group_size=64, warm_seconds=0, **options))
        assert bundle.weights[bundle.target.matrices[-1]].has_two_stages
        return bundle

    return export


def chain(backend, scores_all=False):
    return Segment.chain(backend.new_sequence(TARGET), TOKENS, list(range(len(TOKENS))), scores_all=scores_all)


def some_and_all(backend):
    """From one step, in which the second text asks for every tile."""
    return [scores.logits for scores in backend.run(TARGET, [chain(backend), chain(backend, scores_all=True)])]


def by_tile(values):
    return np.maximum.reduceat(values, np.arange(0, VOCABULARY, HEAD_TILE), axis=1)


def test_the_second_stage_scores_each_row_s_best_tiles_or_all_that_it_asks_for(checkpoint, exported):
    with open_cuda((bundle := exported(False)).folder) as backend:
        some, whole = some_and_all(backend)
        later = backend.run(TARGET, [chain(backend), chain(backend)])[1].logits
    assert later.tobytes() == some.tobytes()
    assert relative_error(whole, reference_logits(checkpoint, TOKENS, bundle.weights)) < ROUNDING
    is_coarse = by_tile(some != whole)
    assert ((~is_coarse).sum(axis=1) == BEST_TILES).all()
    assert not np.take_along_axis(is_coarse, by_tile(whole).argsort(axis=1)[:, -50:], axis=1).any()


def test_a_shortlist_scores_its_tokens_and_the_tiles_of_a_row_s_history(checkpoint, exported):
    with open_cuda((bundle := exported(True)).folder) as backend:
        some, whole = some_and_all(backend)
    assert relative_error(whole, reference_logits(checkpoint, TOKENS, bundle.weights)) < ROUNDING
    listed = next(bundle.weights[call.inputs[1]] for call in bundle.target.calls if call.function == "Shortlist")
    expected = np.isin(np.arange(VOCABULARY), listed)
    for row, token in enumerate(TOKENS):
        expected |= (np.arange(VOCABULARY) // HEAD_TILE == token // HEAD_TILE) & (token not in listed)
        assert np.array_equal(some[row] > NEVER / 2, expected)
        assert relative_error(some[row, expected][None], whole[row, expected][None]) < 1e-5
    assert len(listed) < expected.sum() < VOCABULARY / 10


@pytest.mark.parametrize("has_shortlist", [False, True])
def test_the_audit_passes_and_trees_stay_exact(exported, monkeypatch, has_shortlist):
    monkeypatch.setenv("EDGEKIT_CUDA_DEBUG", "1")
    with open_cuda(exported(has_shortlist).folder, context=32) as backend:
        assert np.isfinite(some_and_all(backend)).all()
        check_batch_invariance(backend, TOKENS + list(range(3500, 3600)))


@pytest.mark.twin
def test_tiles_that_no_row_asks_for_are_not_multiplied(exported):
    products, counts = ctypes.CDLL("libcuda.so.1").twin_products, []
    with open_cuda(exported(False).folder) as backend:
        for scores_all in (False, True):
            products()
            backend.run(TARGET, [Segment.chain(backend.new_sequence(TARGET), [5], [0], scores_all=scores_all)])
            counts.append(products())
    assert counts[1] - counts[0] == 4 * (-(-VOCABULARY // HEAD_TILE) - BEST_TILES)


@pytest.mark.twin
@pytest.mark.checks
@pytest.mark.parametrize(
    ("kernel", "change"),
    [
        ("best_tiles", ("best_tiles.cu", "rank_left = rank - above;", "rank_left = rank;")),
        ("best_tiles", ("best_tiles.cu", "best | args.asked[row * words + tile / 32];", "best;")),
        ("matmul_split", ("matmul_split.cu", "asks |= lane < tokens", "asks |= lane < min(tokens, 2)")),
    ],
    ids=["rank", "asked", "skip"],
)
def test_the_first_load_names_a_fault(exported, tmp_path, empty_cache, monkeypatch, kernel, change):
    folder = exported(False).folder
    plant(tmp_path, monkeypatch, *change)
    with open_cuda(folder, context=32) as backend, pytest.raises(edgekit.BackendError, match=f"^The kernel {kernel} "):
        backend.check_kernels()
