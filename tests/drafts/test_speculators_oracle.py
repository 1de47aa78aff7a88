"""Checkpoints that the speculators package wrote give its logits here, and it runs those that edgekit trains."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit.runtimes.validation.reference_logits import log_softmax
from support.checkpoints import VOCABULARY
from support.counting import LEAST
from support.drafting import ScriptedDrafter, ask_always, record_guesses

SCRIPT = Path(__file__).parents[1] / "oracles" / "speculators_logits.py"
PACKAGES = os.environ.get("EDGEKIT_TEST_SPECULATORS")
PROMPT = "the quick brown fox"
KINDS = ["eagle3", "eagle3.1", "dflash", "dspark", "dspark.1", "dflash2", "mtp", "load"]


@pytest.fixture(scope="module")
def written(deep_checkpoint, deep_bundles, tmp_path_factory):
    """The model's answer, and a folder with each kind of head and its logits. The package takes long to import."""
    base, folder = deep_bundles("fp32"), tmp_path_factory.mktemp("heads")
    with edgekit.load(base) as model:
        answer = model.generate(PROMPT, raw=True, max_tokens=24).token_ids
        text = model._session.codec.encode_raw(PROMPT) + answer
    edgekit.train(base, folder / "load", minutes=LEAST, data_minutes=LEAST, draft_vocab=200)
    environment = os.environ | {"PYTHONPATH": PACKAGES, "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run(
        [sys.executable, SCRIPT, deep_checkpoint, folder, json.dumps(text), *KINDS], check=True, env=environment
    )
    return text, answer, folder


@pytest.mark.skipif(not PACKAGES, reason="`make test` installs speculators apart, and names the folder")
@pytest.mark.parametrize("kind", KINDS)
def test_depths_one_to_three(written, deep_bundles, tmp_path, monkeypatch, kind):
    (text, answer, _), base, folder = written, deep_bundles("fp32"), written[2] / kind
    logits = np.load(folder / "logits.npy")

    with edgekit.load(edgekit.export(base, tmp_path / "out", draft=folder, warm_seconds=0)) as model:
        (drafter,) = ask_always(model, 4, ScriptedDrafter(answer, depth=3))
        guesses = record_guesses(monkeypatch)
        model.generate(PROMPT, raw=True, max_tokens=16)
    depths = 1 if kind == "mtp" else 3  # its deeper steps attend to other rows in training than in decoding
    on_the_text = [
        guess for guess in guesses if len(guess[1]) < depths and text[len(guess[0]) :][: len(guess[1])] == guess[1]
    ]
    assert {len(path) for _, path, _, _ in on_the_text} == set(range(depths))
    for known, path, tokens, probs in on_the_text:
        expected = dict(
            zip(drafter._vocabulary or range(VOCABULARY), log_softmax(logits[len(path), len(known) - 1]), strict=True)
        )
        np.testing.assert_allclose(np.log(probs), [expected[token] for token in tokens], atol=5e-3)
