"""Every kernel that the backend can ask for compiles with the real NVRTC, and keeps its values in registers."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgekit.errors import BackendError
from edgekit.runtimes.backends.cuda import kernels
from edgekit.runtimes.backends.cuda.activations import ROW_BUCKETS
from edgekit.runtimes.backends.cuda.attention import MAX_HEAD_SIZE, attention_variant
from edgekit.runtimes.backends.cuda.compiler import SOURCES, Compiler, Variant
from edgekit.runtimes.backends.cuda.packing import Format
from edgekit.runtimes.backends.cuda.tilings import candidates
from edgekit.runtimes.bundle.weights import GROUP_SIZES

FORMATS = [Format(16, 0), *(Format(bits, size) for bits in (4, 8) for size in GROUP_SIZES)]
FORMATS += [Format(4, size, shifted=True) for size in GROUP_SIZES]
VARIANTS = {
    *(kernels.ROWS, kernels.MEMORY, kernels.RANK, kernels.SAMPLE),
    *(attention_variant(size, bits) for size in range(8, MAX_HEAD_SIZE + 1, 8) for bits in (16, 8, 4)),
    *(
        tiling.variant(form)
        for form in FORMATS
        for splits in (1, 2, 4, 8, 16)
        for rows in ROW_BUCKETS
        for tiling in candidates(form, splits, rows)
    ),
}


def assert_no_spills(compiler):
    def spilled_bytes(variant):
        cubin, messages = compiler.compile(variant, "--ptxas-options=-v")
        assert cubin.startswith(b"\x7fELF") and "warning" not in messages, messages
        return max(map(int, re.findall(r"(\d+) bytes spill", messages)))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        spills = dict(zip(VARIANTS, pool.map(spilled_bytes, VARIANTS), strict=True))
    assert {variant: size for variant, size in spills.items() if size} == {}


def test_no_file_is_left_out():
    assert {variant.file for variant in VARIANTS} == {path.name for path in SOURCES.glob("*.cu")}


@pytest.mark.parametrize("target", [80, 86, 87, 89, 90, 110, 120, 121])
def test_every_target(target):
    assert_no_spills(Compiler(f"sm_{target}", "install the test extra"))


@pytest.mark.skipif("EDGEKIT_TEST_CUDA12" not in os.environ, reason="`make test-gpu-code` runs it with CUDA 12")
def test_orin_with_the_nvrtc_of_cuda_12():
    compiler = Compiler("sm_87", "run make test-gpu-code")
    assert compiler.version[0] == 12
    assert_no_spills(compiler)


def test_a_failure_names_the_file_and_gives_the_compiler_s_words():
    with pytest.raises(BackendError, match=r'(?s)cannot compile attention\.cu.*"STRIPS" is undefined'):
        Compiler("sm_87", "").compile(Variant.of("attention.cu", BITS=16))
