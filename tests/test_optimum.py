"""Optimum needs transformers 4, so it runs from a folder of its own, which `make test` fills."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

import edgekit
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import load_oracle, relative_error
from support.drafting import use_drafter

MODEL = "distilbert/distilgpt2"
pytestmark = pytest.mark.skipif("EDGEKIT_TEST_OPTIMUM" not in os.environ, reason="`make test` installs Optimum")


def optimum_cli(*arguments):
    paths = [str(Path(os.environ["EDGEKIT_TEST_OPTIMUM"]).resolve()), *sys.path]
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, check=True)


def test_the_export_command(checkpoints, tmp_path):
    optimum_cli(
        "export", "edgekit", "--quant", "int8", "-m", checkpoints("llama"), tmp_path / "out", "--warm-seconds=0"
    )
    assert Bundle(tmp_path / "out").manifest.options["quant"] == "int8"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    optimum_cli("export", "onnx", "-m", MODEL, "--task", "text-generation-with-past", folder)
    return folder


def test_distilgpt2_is_wrapped_and_speculates_in_chains(exported, tmp_path):
    oracle, prompt = load_oracle(MODEL), "The cat sat on the mat. The dog sat on the"
    tokens = Tokenizer.from_file(str(exported / "tokenizer.json")).encode(prompt).ids
    expected = oracle.generate(torch.tensor([tokens]), max_new_tokens=70, do_sample=False)
    with edgekit.load(edgekit.export(exported, tmp_path / "out", warm_seconds=1)) as model:
        use_drafter(model)
        plain, drafted = (model.generate(prompt, raw=True, max_tokens=70, draft=kind) for kind in ("none", "auto"))
        sampled = [
            model.generate(prompt, raw=True, max_tokens=30, temperature=0.8, seed=1, draft=kind)
            for kind in ("none", "auto")
        ]
        logits = model.logits(expected[0].tolist())
    assert plain.token_ids == drafted.token_ids == expected[0, len(tokens) :].tolist()
    assert sampled[0].token_ids == sampled[1].token_ids
    assert drafted.stats.accepted_tokens > 0 and drafted.stats.cached_tokens == len(tokens) - 1
    assert relative_error(logits, oracle(expected).logits[0].detach().numpy()) < 1e-4
    for attempt in (
        lambda: edgekit.load(tmp_path / "out", backend="cpu"),
        lambda: edgekit.export(tmp_path / "out", tmp_path / "more", draft="swift"),
        lambda: edgekit.export(exported, tmp_path / "more", quant="int4"),
    ):
        with pytest.raises(edgekit.InputError, match="ONNX model"):
            attempt()
