"""The twin's check for races passes the kernels as they are, and finds each kind of missing order."""

import os
import re

import pytest
from twin.run import kernel_compiler

import edgekit
from edgekit.runtimes.backends.contract import Segment
from edgekit.runtimes.backends.cuda.autotune import FUSED_NORMS
from edgekit.runtimes.ir.graph import TARGET, path_to
from support.checkpoints import random_tokens
from support.cuda import all_logits, open_cuda, plant

pytestmark = pytest.mark.twin


@pytest.fixture(autouse=True)
def folder(bundles, empty_cache, monkeypatch):
    exported = bundles("llama3")
    monkeypatch.setenv("TWIN_COMPILER", kernel_compiler("races"))
    monkeypatch.setenv("EDGEKIT_CACHE", os.fspath(empty_cache / "races"))
    return exported


def run(folder):
    with open_cuda(folder) as backend:
        backend.use_tuning({FUSED_NORMS: "2"})
        for count in (2, 64):
            all_logits(backend, random_tokens(count))


def test_the_kernels_have_none(folder, capfd):
    run(folder)
    assert "twin:" not in capfd.readouterr().err


def test_the_recurrent_kernels_have_none(bundles, capfd):
    with open_cuda(bundles("qwen3.5")) as backend:
        sequences = [backend.new_sequence(TARGET) for _ in range(5)]  # one block takes two of them
        for parents in ([-1, 0, 0, 1], [-1, 0, 0, 2], list(range(-1, 39))):
            backend.run(TARGET, [Segment(each, random_tokens(len(parents)), parents, [1]) for each in sequences])
            for sequence in sequences:
                sequence.keep(path_to(len(parents) - 1, parents))
    assert "twin:" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("file", "sound", "faulty", "finding"),
    [
        ("block.cuh", "  __threadfence();\n  __syncthreads();", "  __syncthreads();", "another block, with no fence"),
        ("block.cuh", "= 0;\n    __threadfence();", "= 0;", "another block, with no fence"),
        ("block.cuh", "  __threadfence();\n  __syncthreads();", "  __threadfence();", "another block, with no fence"),
        ("attention_span.cuh", "__syncthreads();  // every tile's peak", "//", "in attention, .* with no barrier"),
        ("matmul_staged.cu", "__syncthreads();  // the stages' memory", "//", "in matmul_staged, .* with no barrier"),
        (
            "attention.cu",
            "  wait_for_previous_kernel();",
            "  if (upper_vector->x == 1) merged[0][threadIdx.x].total = 1;\n  wait_for_previous_kernel();",
            "in attention, .* reads what was written by an earlier kernel, before the wait",
        ),
        (
            "rows.cu",
            "index(n) < args.piece ? args.second[index(n)] : 0;",
            "index(n) < args.piece ? args.second[index(n)] + 0 * args.first[index(n)] : 0;",
            "in norm_rows, .* reads what was written by an earlier kernel, before the wait",
        ),
    ],
    ids=["release", "acquire", "barrier before the atomic", "barrier", "reused memory", "early read", "early norm"],
)
def test_a_planted_race_is_found(folder, tmp_path, monkeypatch, capfd, file, sound, faulty, finding):
    plant(tmp_path, monkeypatch, file, sound, faulty)
    with pytest.raises(edgekit.BackendError, match="CUDA_ERROR_LAUNCH_FAILED"):
        run(folder)
    assert re.search(finding, capfd.readouterr().err)
