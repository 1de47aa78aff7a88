"""Tuning changes speed and never bits."""

import threading

import pytest

import edgekit
from edgekit.runtimes.backends import CudaBackend
from edgekit.runtimes.backends.cuda import kernels
from edgekit.runtimes.backends.cuda.activations import ROW_BUCKETS
from edgekit.runtimes.backends.cuda.autotune import Stopwatch, Tuning, case_name
from edgekit.runtimes.backends.cuda.compiler import Compiler
from edgekit.runtimes.backends.cuda.matrix_layout import Shape
from edgekit.runtimes.backends.cuda.tilings import candidates, default_tiling, splits_for
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET
from support.checkpoints import random_tokens, save_checkpoint
from support.cuda import logits_in_one_run, open_cuda


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    """Its last matrix has 11 chunks: more than a warp holds in flight, and unequal among the splits."""
    return save_checkpoint(tmp_path_factory.mktemp("long"), "llama3", intermediate_size=704, num_hidden_layers=1)


@pytest.mark.cuda
@pytest.mark.parametrize(("quant", "group_size"), [("int4", 64), ("int8", 32), ("fp16", None)])
def test_every_tiling_gives_the_same_bits(long_rows, tmp_path, monkeypatch, quant, group_size):
    folder = edgekit.export(
        long_rows, tmp_path / "out", quant=quant, head_quant=quant, group_size=group_size, warm_seconds=0
    )
    tokens, used = random_tokens(70), set()
    with open_cuda(folder) as backend:
        expected = logits_in_one_run(backend, tokens, list(range(64)))
        for index in range(7):

            def nth_tiling(tuning, shape, rows, index=index):
                found = candidates(shape.format, splits_for(shape, backend.device.gpu.processors), rows)
                assert len(found) <= 7
                used.add(tiling := found[index % len(found)])
                return tiling

            monkeypatch.setattr(Tuning, "tiling", nth_tiling)
            backend.use_tuning({})
            for count in (3, 13, 27, 70):
                logits = logits_in_one_run(backend, tokens[:count], list(range(min(count, 64))))
                assert logits.tobytes() == expected[:count].tobytes()
    assert {tiling.form for tiling in used} == {"split", "staged"}


@pytest.mark.cuda
@pytest.mark.tunes
def test_tilings_are_timed_once_and_saved_in_the_profile(tmp_path, empty_cache, monkeypatch):
    checkpoint = save_checkpoint(tmp_path / "in", "llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    folder = edgekit.export(checkpoint, tmp_path / "out", head_quant="int4", warm_seconds=0)
    with edgekit.load(folder, backend="cuda") as model:
        saved = model._session.profile.tuning
    monkeypatch.delattr(CudaBackend, "tune")
    with edgekit.load(folder, backend="cuda") as model:
        backend = model._session.backend
        for shape, selected in backend.programs[TARGET].matmuls():
            for rows in ROW_BUCKETS[: -1 if selected else None]:
                assert str(backend.tuning.tiling(shape, rows)) == saved[case_name(shape, rows)]


@pytest.mark.cuda
@pytest.mark.parametrize(("winning", "chosen"), [(0, "0"), (2, "2"), (4, "8")])
def test_norms_are_fused_for_as_many_rows_as_that_is_faster(bundles, monkeypatch, winning, chosen):
    times = iter([[2, 1]] * winning + [[1, 2]])
    monkeypatch.setattr(Stopwatch, "best_times", lambda *_: next(times))
    with open_cuda(bundles("llama")) as backend, backend.device as device:
        assert str(backend._fused_rows(backend.tuning, Stopwatch(device))) == chosen


@pytest.mark.cuda
def test_kernels_are_compiled_side_by_side(bundles, monkeypatch):
    two_at_once, cubin = threading.Barrier(2, timeout=600), Compiler.cubin
    waiting = iter([two_at_once.wait] * 2)
    monkeypatch.setattr(kernels, "default_threads", lambda: 2)
    with open_cuda(bundles("llama")) as backend:
        monkeypatch.setattr(Compiler, "cubin", lambda *arguments: (next(waiting, int)(), cubin(*arguments))[1])
        backend.use_tuning({})
    assert next(waiting, None) is None and not two_at_once.broken


@pytest.mark.twin
@pytest.mark.parametrize(("processors", "capability"), [(1, 87), (132, 90)])
def test_few_and_many_sms_are_each_exact(long_rows, tmp_path, monkeypatch, processors, capability):
    monkeypatch.setenv("TWIN_PROCESSORS", str(processors))
    monkeypatch.setenv("TWIN_CAPABILITY", str(capability))
    tokens = random_tokens(200)
    with open_cuda(edgekit.export(long_rows, tmp_path / "out", warm_seconds=0)) as backend:
        sequence = backend.new_sequence(TARGET)
        backend.extend(TARGET, sequence, tokens[:-1])
        last = backend.extend(TARGET, sequence, tokens[-1:])
        assert last.tobytes() == logits_in_one_run(backend, tokens, [199]).tobytes()


def test_a_saved_tiling_that_no_longer_exists_gives_the_default():
    shape = Shape(WeightFormat(INT4, 64), 256, 64)
    tuning = Tuning(8, {case_name(shape, 16): "diagonal"})
    assert tuning.tiling(shape, 16) == default_tiling(shape, 8, 16)


def test_splits_give_a_large_gpu_more_warps_than_a_small_one():
    shapes = [Shape(WeightFormat(INT4, 128), outputs // 16, 64) for outputs in (4096, 6144, 28672, 128256)]
    assert [splits_for(shape, 132) for shape in shapes] == [16, 8, 2, 1]
    assert [splits_for(shape, 8) for shape in shapes] == [1, 1, 1, 1]
