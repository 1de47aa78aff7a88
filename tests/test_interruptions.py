"""A killed export or training run leaves a whole result or none, and exports may race."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import pytest

import edgekit
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import HAS_TORCH

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["edgekit.exporters.pipeline", "edgekit.exporters.training.recovery", "torch._dynamo"])


def start(work, *arguments, **options):
    (process := FORKS.Process(target=work, args=arguments, kwargs=options | {"progress": False})).start()
    return process


def kill_at_random(count, work, model, folder, **options):
    """Yields each run's output folder, after killing it somewhere in the time that a whole run takes."""
    for name in ("warm", "timed"):
        began = time.monotonic()
        start(work, model, folder / name, **options).join()
    seconds = time.monotonic() - began
    for number in range(count):
        process = start(work, model, output := folder / str(number), **options)
        process.join(seconds * (number + random.random()) / count)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        yield output


def test_a_killed_export(checkpoints, tmp_path):
    unfinished = 0
    for output in kill_at_random(12, edgekit.export, checkpoints("llama"), tmp_path, warm_seconds=0):
        if not output.exists():
            unfinished += 1
            edgekit.export(checkpoints("llama"), output, warm_seconds=0)
        assert Bundle(output, rehash=True).manifest.files == Bundle(tmp_path / "timed").manifest.files
    assert unfinished and not list(tmp_path.glob(".*/*"))


@pytest.mark.skipif(not HAS_TORCH, reason="trains")
def test_a_killed_training_run(bundles, tmp_path):
    options, unfinished = {"method": "medusa", "minutes": 0.003, "data_minutes": 0.003, "threads": 1}, 0
    for output in kill_at_random(5, edgekit.train, bundles("llama"), tmp_path, **options):
        if not (output / "config.json").exists():
            unfinished += 1
            with pytest.raises(edgekit.CheckpointError):
                edgekit.export(bundles("llama"), tmp_path / "early", draft=output)
            edgekit.train(bundles("llama"), output, **options)
        assert Bundle(edgekit.export(bundles("llama"), f"{output}.with", draft=output, warm_seconds=0)).drafts
    assert unfinished


def test_two_exports_at_once_both_succeed(checkpoints, tmp_path, monkeypatch):
    from edgekit.exporters import pipeline

    def overtaken(*_):
        (other := start(edgekit.export, checkpoints("llama"), tmp_path / "out", warm_seconds=0.01)).join()
        assert other.exitcode == 0

    monkeypatch.setattr(pipeline, "_warm_drafter", overtaken)
    assert Bundle(edgekit.export(checkpoints("llama"), tmp_path / "out"), rehash=True)
    assert os.listdir(tmp_path) == ["out"]  # noqa: PTH208


def test_two_first_runs_share_one_cached_export_which_can_be_listed_and_cleaned(checkpoints, empty_cache):
    def listed(*flags):
        return {
            row["kind"]: row
            for row in json.loads(subprocess.check_output([*command, "cache", "--json", *flags]))["entries"]
        }

    command = [sys.executable, "-m", "edgekit"]
    runs = [subprocess.Popen([*command, "run", checkpoints("llama"), "Hi", "--max-tokens=9"], stdout=-1) for _ in "ab"]
    assert len({run.communicate()[0] for run in runs}) == 1 and [run.returncode for run in runs] == [0, 0]
    (empty_cache / "profiles" / "mine.json").write_text("kept")
    model = listed()["models"]
    assert model["bytes"] == sum(path.stat().st_size for path in empty_cache.glob("bundles/*/*/*"))
    assert subprocess.run([*command, "cache", "--clean", "modles"], check=False).returncode == 1
    assert list(listed("--clean", model["name"])) == ["profiles"]
    assert listed("--clean", "all") == {} and (empty_cache / "profiles" / "mine.json").exists()
