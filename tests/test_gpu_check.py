"""gpu-check's own machinery, with stand-ins for the jobs and tests. `make gpu-check-rehearsal` runs the real ones."""

import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from edgekit.errors import ResourceError
from gpu_check import NOT_RUN_STATUS, ROOT, kit
from gpu_check.jobs import run
from gpu_check.parts import Parts
from gpu_check.processes import Runner
from gpu_check.report import Outcome, Report
from gpu_check.suite import Suite

PATIENT = 3600
TESTS = """
import os, pytest
context = []
def test_first(): assert not context
def test_poisons(): context.append("poisoned"); raise RuntimeError("an illegal address")
def test_after_poison(): assert not context
def test_crashes(): os.abort()
def test_too_large(): pytest.skip("it needs 9 GB")
def test_last(): assert not context
"""


@pytest.fixture
def runner():
    paths = [ROOT / "benchmarks", ROOT / "tests", os.environ.get("PYTHONPATH", "")]
    return Runner({**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


@pytest.fixture
def report(tmp_path):
    return Report(tmp_path / "report.txt")


def results(tmp_path):
    lines = (tmp_path / "report.txt").read_text().splitlines()
    pairs = [(line[:8].strip(), line[9:].rpartition("::")[2]) for line in lines]
    return [pair for pair in pairs if pair[0] in ("passed", "FAILED", "not run")]


def test_a_fault_costs_one_test(tmp_path, report, runner):
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import an_absent_library")
    Suite("tests", report, runner).run([str(tmp_path), f"--rootdir={tmp_path}"], PATIENT)
    assert results(tmp_path) == [
        ("not run", "test_b.py"),
        ("passed", "test_first"),
        ("FAILED", "test_poisons"),
        ("passed", "test_after_poison"),
        ("FAILED", "test_crashes"),
        ("not run", "test_too_large"),
        ("passed", "test_last"),
    ]
    text = (tmp_path / "report.txt").read_text()
    assert "an illegal address" in text and "Aborted" in text and "it needs 9 GB" in text
    assert report.conclude() == 1


def test_shards_share_out_all_tests(tmp_path, report, runner):
    (tmp_path / "test_a.py").write_text("".join(f"def test_{index}(): pass\n" for index in range(5)))
    for index in range(2):
        Suite("tests", report, runner).run([str(tmp_path), f"--rootdir={tmp_path}", f"--shard={index}/2"], PATIENT)
    assert results(tmp_path) == [("passed", f"test_{index}") for index in range(5)]
    assert report.conclude() == 0


def test_no_tests_is_no_pass(tmp_path, report, runner):
    Suite("tests", report, runner).run([str(tmp_path), f"--rootdir={tmp_path}"], PATIENT)
    assert results(tmp_path) == [("FAILED", "tests")]


def test_running_out_of_time_is_no_pass(tmp_path, report, runner):
    (tmp_path / "test_a.py").write_text("import signal; signal.pause()")
    Suite("tests", report, runner).run([str(tmp_path)], 0)
    Parts(report, runner)._command("speed", 0, [sys.executable, str(tmp_path / "test_a.py")])
    assert results(tmp_path) == [("not run", "tests: all left"), ("not run", "speed")]
    assert report.conclude() == 2


def test_an_interrupt_ends_the_processes_of_other_threads(runner):
    started = threading.Event()
    command = [sys.executable, "-uc", "import signal; print(); signal.pause()"]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(replace(runner).run, command, PATIENT, lambda line: started.set())
        started.wait()
        runner.interrupt()
        assert isinstance(running.exception(), KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        runner.run(command, PATIENT, print)


def test_tests_without_their_oracle_are_no_pass(tmp_path, report, runner, monkeypatch):
    (tmp_path / "torch.py").write_text("import an_absent_library")
    monkeypatch.setattr(Parts, "_tests", lambda *_: None)
    Parts(report, Runner({"PYTHONPATH": str(tmp_path)}, PATIENT)).tests()
    assert results(tmp_path) == [("not run", "the oracle's libraries")]


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("", Outcome.PASSED),
        ("exit(1)", Outcome.FAILED),
        ("import os; os.abort()", Outcome.FAILED),
        (f"exit({NOT_RUN_STATUS})", Outcome.NOT_RUN),
        ("import an_absent_library", Outcome.NOT_RUN),
        ("print('========= Error: Device not supported.'); exit(1)", Outcome.FAILED),
    ],
)
def test_how_a_job_ends(report, runner, program, outcome):
    Parts(report, runner)._command("job", PATIENT, [sys.executable, "-c", program])
    assert report.last is outcome


def test_a_sanitiser_that_refuses_the_gpu_has_not_run(tmp_path, report, runner, monkeypatch):
    (program := tmp_path / "compute-sanitizer").write_text("#!/bin/sh\necho 'Error: Device not supported.'; exit 1")
    program.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: str(program))
    Parts(report, runner).sanitiser("memcheck")
    assert report.last is Outcome.NOT_RUN


def test_a_missing_sanitiser_and_a_missing_gpu_are_no_pass(tmp_path, report, runner, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    Parts(report, runner).sanitiser("memcheck")
    command = runner.python(
        "-m", "gpu_check", "tests", "kernel", f"--report={tmp_path / 'report.txt'}", "--patience=99"
    )
    assert runner.run(command, PATIENT, print) == 2
    assert results(tmp_path) == [("not run", "memcheck"), ("not run", "one tiny kernel"), ("not run", "tests")]


def test_a_shape_that_does_not_fit_is_not_run_and_says_why(capsys):
    def too_large():
        raise ResourceError("The model needs 5 GB")

    with pytest.raises(SystemExit, match=str(NOT_RUN_STATUS)):
        run(too_large)
    assert "needs 5 GB" in capsys.readouterr().out


def test_a_model_travels_in_parts(tmp_path):
    source, folder, arrived = ROOT / "tests" / "fixtures" / "format-1", tmp_path / "kit", tmp_path / "arrived"
    arrived.mkdir()
    with pytest.raises(kit.MissingError, match="No model has been packed"):
        kit.join(arrived, folder)
    kit.split(source, 1000, folder)
    kit.split(source, 50_000, folder)
    parts = sorted(folder.glob("model.0*"))
    assert len(parts) > 2 and all(part.stat().st_size == 50_000 for part in parts[:-1])
    kit.join(arrived, folder)
    assert {path.name: path.read_bytes() for path in arrived.iterdir()} == {
        path.name: path.read_bytes() for path in source.iterdir()
    }
    parts[2].write_bytes(b"other")
    with pytest.raises(kit.MissingError, match=r"model\.002 is damaged"):
        kit.join(arrived, folder)
    parts[1].unlink()
    with pytest.raises(kit.MissingError, match=r"model\.001 has not arrived"):
        kit.join(arrived, folder)


def test_the_kit_s_cpu_kernels_serve_only_their_own_sources_and_replace_no_build(tmp_path):
    sources, package = shutil.copytree(ROOT / "kernels", tmp_path / "kernels"), tmp_path / "package"
    package.mkdir()
    (library := tmp_path / "_kernels.abi3.so").write_text("packed")
    kit.pack_cpu_kernels(library, packed := kit.cpu_kernel_folder(tmp_path, sources))
    (sources / "cpu" / "program.h").write_text("changed")
    assert not kit.unpack_cpu_kernels(kit.cpu_kernel_folder(tmp_path, sources), package)
    assert kit.unpack_cpu_kernels(packed, package) and (package / library.name).read_text() == "packed"
    (package / library.name).write_text("its own")
    assert kit.unpack_cpu_kernels(packed, package) and (package / library.name).read_text() == "its own"
