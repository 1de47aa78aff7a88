"""A prepared folder serves another board that has no hub, no compiler and nothing writable."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.setups import use_setup

# An audit hook refuses what permissions would, since tests may run as root.
SEALED = """
import errno, os, sys
from pytest import MonkeyPatch
from support.setups import use_setup
backend = use_setup(sys.argv.pop(1), MonkeyPatch())

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"It tried {event}.")
    # ctypes asks ldconfig, and Python renders the chat template, through a pipe.
    if event in ("subprocess.Popen", "os.system") and arguments[0] not in ("/sbin/ldconfig", sys.executable):
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
    if (writes and not isinstance(arguments[0], int)) or event in ("os.mkdir", "os.rename"):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

if "SEALED" in os.environ:
    sys.dont_write_bytecode, sys.modules["cuda.bindings.nvrtc"] = True, None
    sys.addaudithook(refuse)
from edgekit.cli import main
main()
"""


def edgekit(setup, *arguments, **environment):
    command = [sys.executable, "-c", SEALED, setup, *map(str, arguments)]
    search = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": search} | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize(
    "setup", ["auto", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "tensorrt", "ort-cuda"))]
)
def test_an_identical_board_does_no_first_use_work(bundle, tmp_path, setup, monkeypatch):
    options = ["--backend", use_setup(setup, monkeypatch), "--context", 64]
    done = edgekit(setup, "prepare", bundle, "-o", tmp_path / "prepared", *options)
    assert done.returncode == 0 and "Prepared" in done.stderr, done.stderr
    board = {"SEALED": 1, "EDGEKIT_CACHE": shutil.copytree(tmp_path / "prepared", tmp_path / "copy of it")}
    copied = shutil.copytree(bundle, tmp_path / "copied bundle")
    shutil.rmtree(tmp_path / "prepared")
    shutil.rmtree(bundle)

    run = ["run", copied, "one two one two one", "--max-tokens", 20, "--temperature", 1, "--json", *options]
    done = edgekit(setup, *run, **board)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert len(json.loads(done.stdout)["token_ids"]) == 20
    assert edgekit(setup, "inspect", copied, "--verify", **board).returncode == 0

    unprepared = edgekit(setup, *run, **board | {"EDGEKIT_CACHE": tmp_path / "nothing"})
    assert ("NVRTC" if setup == "cuda" else "Set EDGEKIT_CACHE") in unprepared.stderr


def test_refusals(bundle, tmp_path):
    assert "is not a bundle" in edgekit("auto", "prepare", tmp_path).stderr
    assert "Read-only file system" in edgekit("auto", "prepare", bundle, "-o", tmp_path / "new", SEALED=1).stderr
