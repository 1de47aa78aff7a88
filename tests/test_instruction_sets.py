"""Every instruction set gives the same bits. Other tests hold this machine's best set to transformers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit.runtimes.backends.cpu import library
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.checkpoints import random_tokens
from support.cpu_kernels import KERNELS, with_one_set

HERE = Path(__file__).parent / "kernels"
USABLE = library.instruction_sets(library.open_library(library.library_path()))
HAS_AVX2 = "avx2" in USABLE


def need(is_there, package):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs the Debian package {package}")


def build_digest(folder, compiler, *flags, kernels=None):
    """With the kernels' sources, unless it is given others or a library."""
    sources = [HERE / "digest.c", *(kernels or sorted(KERNELS.rglob("*.c")))]
    common = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", f"-I{KERNELS}"]
    subprocess.run([compiler, *common, *flags, *sources, "-lm", "-pthread", "-o", folder / "digest"], check=True)
    return folder / "digest"


def digests(*command):
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(line.split() for line in output.splitlines())


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return build_digest(tmp_path_factory.mktemp("native"), "gcc", "-O2", kernels=[library.library_path()])


@pytest.fixture(scope="module")
def expected(installed):
    if USABLE == ["plain"]:
        pytest.skip("this processor has no vector set to compare with")
    found = digests(installed)
    assert list(found) == USABLE
    assert len({found[name] for name in USABLE[:-1]}) == 1
    return found[USABLE[0]]


@pytest.mark.builds
def test_plain_c_agrees_once_it_has_fused_multiply_add(tmp_path, expected):
    program = build_digest(tmp_path, "gcc", "-O1", *["-mfma"] * HAS_AVX2, kernels=with_one_set("plain"))
    assert digests(program, "plain") == {"plain": expected}


@pytest.mark.skipif(platform.machine() == "aarch64", reason="runs natively")
@pytest.mark.builds
def test_arm_under_qemu(tmp_path, expected):
    need(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    need(shutil.which("qemu-aarch64"), "qemu-user")
    program = build_digest(tmp_path, "aarch64-linux-gnu-gcc", "-O3", "-fno-schedule-insns", "-static")
    assert digests("qemu-aarch64", "-cpu", "max", program, "i8mm") == {"i8mm": expected}
    assert digests("qemu-aarch64", "-cpu", "cortex-a76", program, "i8mm", "neon") == {"neon": expected}
    assert digests("qemu-aarch64", "-cpu", "cortex-a57", program) == {"plain": expected}


@pytest.mark.skipif(not HAS_AVX2, reason="emulation needs AVX2")
@pytest.mark.parametrize(("name", "header"), [("avx512", "emulated_avx512.h"), ("avxvnni", "emulated_avx_vnni.h")])
@pytest.mark.builds
def test_a_newer_x86_in_emulation(tmp_path, expected, name, header):
    if name in USABLE and not os.environ.get("EDGEKIT_TEST_EMULATION"):
        pytest.skip("runs natively")
    need(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    flags = ["-O1", "-mavx2", "-mfma", "-mf16c", "-D_GNU_SOURCE=", "-include", HERE / header]
    assert digests(build_digest(tmp_path, "gcc", *flags, kernels=with_one_set(name)), name) == {name: expected}


@pytest.mark.skipif(not HAS_AVX2, reason="emulates an older x86")
@pytest.mark.builds
def test_a_processor_without_avx_runs_plain_c(installed):
    need(shutil.which("qemu-x86_64"), "qemu-user")
    assert list(digests("qemu-x86_64", "-cpu", "Nehalem", installed)) == ["plain"]


@pytest.mark.builds
def test_kernels_are_clean_under_sanitisers(tmp_path, expected):
    program = build_digest(tmp_path, "gcc", "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert digests(program)[USABLE[0]] == expected


@pytest.mark.parametrize("quant", ["int4", "int8", "fp16"])
def test_each_usable_set_runs_a_bundle(bundles, monkeypatch, quant):
    logits = {}
    for name in USABLE:
        monkeypatch.setenv("EDGEKIT_ISA", name)
        with edgekit.load(bundles("llama", quant)) as model:
            assert model._session.backend.kernels == name
            logits[name] = model.logits(random_tokens(70))
    best, plain = logits[USABLE[0]], logits.pop("plain")
    assert all(np.array_equal(found, best) for found in logits.values())
    assert kl_divergence(best, plain).mean() < 1e-3


def test_a_set_that_the_processor_lacks_is_refused(bundles, monkeypatch):
    monkeypatch.setenv("EDGEKIT_ISA", "altivec")
    with pytest.raises(edgekit.BackendError, match=r"altivec.*plain"):
        edgekit.load(bundles("llama"), backend="cpu")
