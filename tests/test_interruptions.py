"""A kill or a full disk leaves a whole result or none, and exports may race."""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.exporters.writers.staged_folder import save_arrays
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import HAS_TORCH
from support.counting import LEAST

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["edgekit.exporters.pipeline", "edgekit.exporters.training.recovery", "torch._dynamo"])


def start(work, *arguments, **options):
    (process := FORKS.Process(target=work, args=arguments, kwargs=options | {"progress": False})).start()
    return process


def die_at_change(number, changes, work, *arguments, **options):
    """Counts the changes to files in the output's parent, and is killed just before this one."""
    parent = str(arguments[1].parent)

    def count(event, details):
        is_change = event in ("os.mkdir", "os.rename", "shutil.rmtree") or (event == "open" and details[2] & os.O_CREAT)
        if is_change and str(details[0]).startswith(parent):
            if changes.value == number:
                os.kill(os.getpid(), signal.SIGKILL)
            changes.value += 1

    sys.addaudithook(count)
    work(*arguments, **options)


def kill_throughout(places, work, model, folder, **options):
    """Yields each run's output folder. `places` picks from the changes that a whole run makes those to die at."""
    whole = FORKS.RawValue("i")
    start(die_at_change, -1, whole, work, model, folder / "whole", **options).join()
    for number in places(range(whole.value)):
        output, changes = folder / str(number), FORKS.RawValue("i")
        (process := start(die_at_change, number, changes, work, model, output, **options)).join()
        assert process.exitcode == -signal.SIGKILL
        yield output


def test_a_killed_export(checkpoints, tmp_path):
    unfinished = 0
    for output in kill_throughout(list, edgekit.export, checkpoints("llama"), tmp_path, warm_seconds=0):
        if not output.exists():
            unfinished += 1
            edgekit.export(checkpoints("llama"), output, warm_seconds=0)
            assert not list(tmp_path.glob(".*"))
        assert Bundle(output, rehash=True).manifest.files == Bundle(tmp_path / "whole").manifest.files
    assert unfinished > 5


@pytest.mark.skipif(not HAS_TORCH, reason="trains")
def test_a_killed_training_run(bundles, tmp_path):
    def places(changes):
        """Early in its text, and from the saved state to the head's last file."""
        return [changes[2], changes[9], *changes[-23:-8:6], *changes[-8:-3]]

    options, half_delivered = {"method": "medusa", "minutes": LEAST, "data_minutes": LEAST, "threads": 1}, 0
    for output in kill_throughout(places, edgekit.train, bundles("llama"), tmp_path, **options):
        if not (output / "config.json").exists():
            half_delivered += any(output.glob("*.safetensors"))
            with pytest.raises(edgekit.CheckpointError):
                edgekit.export(bundles("llama"), tmp_path / "early", draft=output)
            edgekit.train(bundles("llama"), output, **options)
            assert sorted(path.name for path in output.iterdir()) == ["config.json", "medusa_lm_head.safetensors"]
        assert Bundle(edgekit.export(bundles("llama"), f"{output}.with", draft=output, warm_seconds=0)).drafts
    assert half_delivered


def save_prefix(bundle, path, progress):
    edgekit.load(bundle, backend="cpu").save_prefix(path, "Hello there", raw=True)


def test_a_killed_save_leaves_no_file_and_the_next_clears_up(bundles, tmp_path):
    with edgekit.load(bundles("llama"), backend="cpu") as model:
        outputs = list(kill_throughout(list, save_prefix, bundles("llama"), tmp_path))
        model.load_prefix(tmp_path / "whole")
        model.save_prefix(tmp_path / "next", "Hi")
    assert len(outputs) > 2 and sorted(path.name for path in tmp_path.iterdir()) == ["next", "whole"]


@contextmanager
def no_room_beyond(size):
    """Writes fail as on a full disk, in native libraries too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # or an import would leave half a .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_spares_the_earlier_file(model, tmp_path):
    model.save_prefix(tmp_path / "prefix", "Hi")
    saved = (tmp_path / "prefix").read_bytes()
    with pytest.raises(edgekit.ResourceError, match="prefix: File too large"), no_room_beyond(100):
        model.save_prefix(tmp_path / "prefix", "Other")
    with pytest.raises(OSError, match=r"File too large.*arrays"), no_room_beyond(100):
        save_arrays(tmp_path / "arrays", {"zeros": np.zeros(100)})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [saved]


def test_a_full_cache_fails_prepare_and_no_other_use(bundles, empty_cache):
    bundle = bundles("llama")
    with no_room_beyond(16):
        outcome = CliRunner().invoke(app, ["prepare", str(bundle), "--backend=cpu"])
        with edgekit.load(bundle, backend="cpu") as model:
            result = model.generate("Hi", max_tokens=3)
    assert isinstance(outcome.exception, edgekit.ResourceError) and "Prepared" not in outcome.output
    assert len(result.token_ids) == 3 and not list(empty_cache.glob("*/*"))


@pytest.mark.skipif(not HAS_TORCH, reason="trains")
def test_training_on_a_full_disk_says_so_and_resumes(bundles, tmp_path, monkeypatch):
    from edgekit.exporters.training.trainer import Trainer

    options = {"method": "medusa", "minutes": LEAST, "data_minutes": LEAST, "threads": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_save", no_room_beyond(20_000)(Trainer._save))
        with pytest.raises(edgekit.ResourceError, match=r"state\.pt: File too large"):
            edgekit.train(bundles("llama"), tmp_path, **options)
    edgekit.train(bundles("llama"), tmp_path, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "medusa_lm_head.safetensors"]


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
    runs = [
        subprocess.Popen(
            [*command, "run", checkpoints("llama"), "Hi", "--max-tokens=9"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        for _ in "ab"
    ]
    assert len({run.communicate()[0] for run in runs}) == 1 and [run.returncode for run in runs] == [0, 0]
    (empty_cache / "profiles" / "mine.json").write_text("kept")
    model = listed()["models"]
    assert model["bytes"] == sum(path.stat().st_size for path in empty_cache.glob("bundles/*/*/*"))
    assert subprocess.run([*command, "cache", "--clean", "modles"], check=False).returncode == 1
    assert list(listed("--clean", model["name"])) == ["profiles"]
    assert listed("--clean", "all") == {} and (empty_cache / "profiles" / "mine.json").exists()
