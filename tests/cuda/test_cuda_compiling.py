"""Every kernel that the backend can ask for compiles with the real NVRTC, and keeps its values in registers."""

import itertools
import operator
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from edgekit.errors import BackendError
from edgekit.runtimes.backends.cuda import kernels
from edgekit.runtimes.backends.cuda.activations import ROW_BUCKETS
from edgekit.runtimes.backends.cuda.attention import MAX_HEAD_SIZE, WIDE_HEAD_SIZE, attention_variant
from edgekit.runtimes.backends.cuda.compiler import SOURCES, Compiler, Variant
from edgekit.runtimes.backends.cuda.matrix_layout import embed_variant
from edgekit.runtimes.backends.cuda.tilings import Tiling, candidates, expert_candidates
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, FP16, INT4, INT5, INT6, INT8, UINT4, UINT6
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS, WeightFormat
from support.cuda import plant
from support.machine_code import Cost, cost_of

pytestmark = pytest.mark.builds

RARE_TARGETS = [80, 90, 121]
"""Data-centre cards, and Spark. Each has the instructions of another target, so they share the common variants."""
TARGETS = [87, 86, 89, 110, 120, *RARE_TARGETS]
USUAL_FORMATS = [WeightFormat(FP16), *(WeightFormat(element, 64) for element in (INT4, INT5, INT6, INT8))]
IS_EXHAUSTIVE = "EDGEKIT_TEST_EVERY_VARIANT" in os.environ
"""Every format then gets every tiling on every target, which takes a core 20 minutes."""


def variants_for(formats):
    return matmul_variants(formats, candidates) | set(map(embed_variant, formats))


def matmul_variants(formats, tilings):
    cases = itertools.product(formats, (1, 2, 4, 8, 16), ROW_BUCKETS)
    return {tiling.variant(form) for form, splits, rows in cases for tiling in tilings(form, splits, rows)}


COMMON_VARIANTS = {
    *(kernels.ROWS, kernels.MEMORY, kernels.RANK, kernels.SAMPLE, kernels.RECURRENT, kernels.BEST_TILES),
    kernels.ROUTER,
    kernels.EVICTION,
    *(
        attention_variant(size, bits)
        for size in (*range(8, MAX_HEAD_SIZE + 1, 8), WIDE_HEAD_SIZE)
        for bits in (16, 8, 4)
    ),
    *variants_for(USUAL_FORMATS),
}
OTHER_VARIANTS = sorted(variants_for([form.plane for form in QUANTIZED_FORMATS]) - COMMON_VARIANTS)
EXPERT_FORMATS = [
    *USUAL_FORMATS[1:2],
    WeightFormat(FP4, 32, scale_type=E8M0),
    WeightFormat(UINT4, 32, scale_type=UINT6),
]
EXPERT_FORMATS += [WeightFormat(INT6, 16, scale_type=INT8), WeightFormat(FP4, 16, scale_type=FP8), *USUAL_FORMATS[::4]]
"""Those in which mixtures are mostly published or exported."""
OTHER_VARIANTS += sorted(matmul_variants(QUANTIZED_FORMATS if IS_EXHAUSTIVE else EXPERT_FORMATS, expert_candidates))


def assert_no_spills(compiler, turn):
    """The other formats' variants are dealt out in turns, so that each is compiled for one target."""
    common = sorted(COMMON_VARIANTS)
    own = common[turn % len(RARE_TARGETS) :: len(RARE_TARGETS)] if TARGETS[turn] in RARE_TARGETS else common
    variants = common + OTHER_VARIANTS if IS_EXHAUSTIVE else own + OTHER_VARIANTS[turn :: len(TARGETS)]

    def spilled_bytes(variant):
        cubin, messages = compiler.compile(variant, "--ptxas-options=-v")
        assert cubin.startswith(b"\x7fELF") and "warning" not in messages, messages
        if variant.file == "attention.cu" and dict(variant.defines)["STRIPS"] <= 4:
            assert int(re.search(r"Used (\d+) registers", messages)[1]) <= 128
        return max(map(int, re.findall(r"(\d+) bytes spill", messages)))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        spills = dict(zip(variants, pool.map(spilled_bytes, variants), strict=True))
    assert {variant: size for variant, size in spills.items() if size} == {}


def test_no_file_is_left_out():
    assert {variant.file for variant in COMMON_VARIANTS} == {path.name for path in SOURCES.glob("*.cu")}


@pytest.mark.parametrize("target", TARGETS)
def test_every_target(target):
    assert_no_spills(Compiler(f"sm_{target}", "install the test extra"), TARGETS.index(target))


@pytest.mark.skipif("EDGEKIT_TEST_CUDA12" not in os.environ, reason="`make test-builds` runs it with CUDA 12")
def test_orin_with_the_nvrtc_of_cuda_12():
    compiler = Compiler("sm_87", "run make test-builds")
    assert compiler.version[0] == 12
    assert_no_spills(compiler, 0)


def matmul_variant(*tiling, element=INT4):
    return Tiling(*tiling).variant(WeightFormat(element, 64))


BUDGETS = {
    attention_variant(64, 16): Cost(registers=128, loop=790, usual_pass=325),
    attention_variant(128, 16): Cost(128, 820, 375),
    attention_variant(128, 8): Cost(128, 1060, 670),
    attention_variant(128, 4): Cost(128, 1340, 895),  # the pass with residuals, which only the latest two spans take
    attention_variant(256, 16): Cost(255, 990, 470),
    matmul_variant("split", 1, 1, 8): Cost(80, 260, 260),
    matmul_variant("split", 1, 2, 16): Cost(128, 520, 520),  # 65 for each 512 bytes
    matmul_variant("split", 1, 2, 16, element=INT5): Cost(128, 330, 330),
    matmul_variant("split", 1, 2, 16, element=INT6): Cost(128, 345, 345),
    matmul_variant("staged", 4, 2, 16): Cost(128, 185, 145),
    matmul_variant("staged", 4, 2, 64): Cost(255, 315, 265),
}
"""Instructions are at most 8% above what NVRTC 13.5 gives. Registers are the most that keep as many blocks on an SM."""


@pytest.mark.parametrize("target", [87, 90])
def test_registers_and_inner_loops_stay_within_their_budgets(target):
    compiler = Compiler(f"sm_{target}", "install the test extra")
    costs = {variant: cost_of(compiler.compile(variant)[0]) for variant in BUDGETS}
    assert {variant: cost for variant, cost in costs.items() if any(map(operator.gt, cost, BUDGETS[variant]))} == {}
    assert all(cost.usual_pass > BUDGETS[variant].usual_pass / 2 for variant, cost in costs.items()), "a wrong loop?"


def test_a_cached_cubin_is_keyed_by_its_sources_settings_and_target(tmp_path, empty_cache, monkeypatch):
    small, other = attention_variant(32, 16), attention_variant(32, 8)
    monkeypatch.setattr(Compiler, "compile", lambda *_: (os.urandom(8), ""))
    first, older = Compiler("sm_87", ""), Compiler("sm_87", "")
    cubins = [first.cubin(small), first.cubin(other), Compiler("sm_90", "").cubin(small)]
    assert older.cubin(small) == cubins[0]
    with monkeypatch.context() as patch:
        patch.setattr(first._api, "nvrtcVersion", lambda: (0, 99, 1))
        cubins.append(Compiler("sm_87", "").cubin(small))
    plant(tmp_path, monkeypatch, "kv_cache.cuh", "STRIP = 32;", "STRIP = 33;")
    assert len({*cubins, Compiler("sm_87", "").cubin(small)}) == 5


def test_a_failure_names_the_file_and_gives_the_compiler_s_words():
    with pytest.raises(BackendError, match=r'(?s)cannot compile attention\.cu.*"STRIPS" is undefined'):
        Compiler("sm_87", "").compile(Variant.of("attention.cu", BITS=16))
