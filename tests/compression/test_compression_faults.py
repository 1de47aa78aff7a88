"""Bad options, bad text, degenerate models and runs that are cut short."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import edgekit
from edgekit.exporters.calibration import hessians
from edgekit.exporters.calibration.store import store_beside
from edgekit.exporters.compression import sublayer
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import as_floats, edit_tensors
from support.variants import QUICK, TEXT, divergence

KILLED_MIDWAY = """
import os, signal, sys
from edgekit.cli import main
import {module} as module
step, steps = module.{step}, iter(range(3))
def dying(*arguments):
    if next(steps, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(*arguments)
module.{step} = dying
main()
"""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"prune": f"depth:{share}"}, "between 0 and 1") for share in ("0", "1", "-0.2", "nan", "20%", "")),
        ({"prune": "width:1.5"}, "between 0 and 1"),
        ({"prune": "4:8"}, "depth:SHARE, experts:SHARE, width:SHARE or 2:4"),
        ({"prune": 0.2}, "depth:SHARE"),
        ({"prune": ["2:4", "2:4"]}, "twice"),
        ({"prune": "depth:0.05"}, "would drop 0 of the model's 4"),
        ({"prune": "depth:0.95"}, "would drop 4 of the model's 4"),
        ({"prune": "width:0.9"}, r"at most 0\.66"),
        ({"max_size": "big"}, "a size such as"),
        ({"max_size": "1MB", "quant": "int8"}, "cannot be set"),
        ({"quant": "fp16"}, "applies to integers"),
        ({"calibrate": None}, "applies to integers"),
        ({"calibrate": "missing.txt"}, "Cannot read missing.txt"),
        ({"calibration_tokens": 10}, "at least 512"),
        ({"variants": {}}, "names to settings"),
        ({"variants": {"../up": {}}}, "name is a folder's"),
        ({"variants": {"a": {"draft": "swift"}}}, "one of quant, group_size"),
        ({"variants": {"a": {}, "b": {"max_size": 1000}}}, "smallest possible"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_any_work(export, tmp_path, options, message):
    with pytest.raises(edgekit.InputError, match=message):
        export(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [(" \n", "holds no text"), ("Too short.", "has 10 tokens.*at least 512"), ("ab" * 400, "only repeats 2 tokens")],
)
def test_too_little_text_is_refused(export, tmp_path, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(edgekit.InputError, match=message):
        export(calibrate=tmp_path / "text")


def test_a_bundle_is_not_compressed_again(variants, export):
    with pytest.raises(edgekit.InputError, match="original checkpoint"):
        export(model=variants["int4"], prune="2:4", draft="swift")


@pytest.mark.parametrize("options", [{}, {"prune": ["width:0.2", "2:4", "depth:0.25"], "max_size": "600KB"}], ids=str)
def test_dead_channels_and_one_repeated_sentence_give_a_usable_model(original, export, tmp_path, options, caplog):
    folder = shutil.copytree(original, tmp_path / "in")

    def deaden(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:70] = 0
        tensors["model.layers.1.post_attention_layernorm.weight"][:] = 0
        tensors["model.layers.3.mlp.up_proj.weight"][:200] = 0
        tensors["model.layers.3.self_attn.o_proj.weight"][:] = 0

    edit_tensors(folder, deaden)
    (tmp_path / "text").write_text("The quick brown fox jumps up. " * 20)
    bundle = Bundle(export(model=folder, calibrate=tmp_path / "text", **options))
    assert all(np.isfinite(as_floats(weight)).all() for weight in bundle.weights.values())
    assert divergence(folder, bundle.folder) < (2 if options else 0.3) and "only 600 of the 1400" in caplog.text


def test_a_model_that_overflows_is_named(original, export, tmp_path):
    folder = shutil.copytree(original, tmp_path / "in")
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.post_attention_layernorm.weight"].__imul__(1e30))
    with pytest.raises(edgekit.NumericalError, match=r"not finite at model\.layers\.1\.mlp"):
        export(model=folder)


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.mark.parametrize(("module", "step"), [(hessians, "_measure"), (sublayer, "_compress")])
def test_a_killed_calibration_resumes_to_the_same_bundle(
    original, variants, export, tmp_path, monkeypatch, module, step
):
    program = KILLED_MIDWAY.format(module=module.__name__, step=step)
    options = ["-o", tmp_path / "out", "--calibrate", TEXT, "--calibration-tokens", str(QUICK["calibration_tokens"])]
    killed = subprocess.run([sys.executable, "-c", program, "export", original, *options], check=False)
    assert killed.returncode == -signal.SIGKILL
    calls = count_calls(monkeypatch, module, step)
    assert Bundle(export()).identity == Bundle(variants["int4"]).identity
    assert len(calls) == 8 - 3 and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_variants_share_one_calibration(export, monkeypatch):
    measured, finished = count_calls(monkeypatch, hessians, "_measure"), count_calls(monkeypatch, sublayer, "_compress")
    export(variants={"whole": {}, "short": {"prune": "depth:0.5"}, "fine": {"group_size": 32}})
    assert (len(measured), len(finished)) == (8, 16)


def test_two_runs_do_not_share_an_output(export, tmp_path):
    with store_beside(tmp_path / "out"), pytest.raises(edgekit.InputError, match="Another run"):
        export()


def test_the_command_writes_variants_and_inspect_describes_them(original, tmp_path):
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "edgekit", *arguments], capture_output=True, text=True, check=False
        )

    common = ["export", original, "-o", tmp_path / "out", "--calibrate", TEXT, "--warm-seconds", "0"]
    assert "must be an option's only value" in run(*common, "--variant", "a:int8").stderr
    result = run(*common, "--variant", "a", "--variant", "b:group-size=32,prune=2:4,prune=depth:0.25")
    assert result.stderr.count("Wrote ") == 2
    described = run("inspect", tmp_path / "out/b").stdout
    assert "depth:0.25, 2:4" in described and "int4, groups of 32" in described and "tokens of a file" in described
