"""examples/standalone.py, on the files that an export writes. Wrong drafts would give the right text too."""

import ast
import itertools
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import transformers
from tokenizers import Tokenizer

import edgekit
from support.checkpoints import edit_json, save_checkpoint
from support.draft_checks import PROMPT
from support.draft_fixtures import LAYERS
from support.draft_heads import KEPT, save_head

EXAMPLE = Path(__file__).parents[2] / "examples" / "standalone.py"
DEPTH, SLOTS = 3, 320


@pytest.fixture(scope="module")
def fitted(deep_bundles, heads, tmp_path_factory):
    """A bundle, a prompt's tokens, and the rounds that a correct loop makes of edgekit's own answer.

    A random head's LM head is solved for, so that it guesses each token of that answer that its vocabulary has. The
    solution holds for the reference's hidden states alone, so a row or a token out of place loses the guesses.
    """
    base, (source, reference) = deep_bundles("fp32"), heads("eagle3-specforge")
    prompt = Tokenizer.from_file(str(base / "tokenizer.json")).encode(PROMPT, add_special_tokens=False).ids
    with edgekit.load(base, backend="cpu") as model:
        answer = model.generate(prompt, raw=True, max_tokens=36, draft="none").token_ids
    rounds, logits, wanted, kept = [answer[:1]], [], [], KEPT.numpy()
    while (done := sum(map(len, rounds))) + DEPTH < len(answer):
        right = list(itertools.takewhile(kept.__contains__, answer[done : done + DEPTH]))
        logits += [reference(prompt + answer[:done], right[:depth])[kept] for depth in range(len(right))]
        wanted += [kept == token for token in right]
        rounds.append(answer[done : done + len(right) + 1])
    folder = tmp_path_factory.mktemp("fitted")
    file = shutil.copytree(source, folder / "head") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["lm_head.weight"] = np.float32(np.transpose(wanted)) @ np.linalg.pinv(logits).T @ tensors["lm_head.weight"]
    safetensors.numpy.save_file(tensors, file)
    drafts = [file.parent, heads("dflash")[0]]  # the second adds states that the head must not be given
    bundle = edgekit.export(base, folder / "bundle", draft=drafts, format="tensorrt", context=64, warm_seconds=0)
    return bundle, prompt, rounds


def test_it_imports_only_what_it_names():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in modules} - sys.stdlib_module_names == {"numpy", "onnxruntime", "tokenizers"}


def test_every_right_guess_is_accepted_and_it_ends_when_the_cache_is_full(fitted):
    bundle, prompt, expected = fitted
    speculate = runpy.run_path(str(EXAMPLE))["speculate"]
    speculate.__globals__["MAX_ROWS"] = 8  # so that the prompt takes several runs
    rounds = list(speculate(bundle / "tensorrt", prompt))
    assert rounds[: len(expected)] == expected
    assert {1, DEPTH + 1} <= set(map(len, expected[1:])) and np.mean([*map(len, expected)]) > 1.5
    assert SLOTS - DEPTH < len(prompt) + sum(map(len, rounds)) <= SLOTS + 1


def test_it_runs_a_mixture_of_experts(tmp_path):
    source = save_checkpoint(tmp_path / "source", "qwen3-moe", num_hidden_layers=LAYERS, head_dim=32)
    (head := tmp_path / "head").mkdir()
    save_head(head, "eagle3-specforge", transformers.AutoModelForCausalLM.from_pretrained(source))
    options = {"quant": "fp32", "format": "tensorrt", "context": 64, "warm_seconds": 0}
    bundle, prompt = edgekit.export(source, tmp_path / "bundle", draft=head, **options), [*range(40, 50)]
    with edgekit.load(bundle, backend="cpu") as model:
        expected = model.generate(prompt, raw=True, max_tokens=12, draft="none").token_ids
    rounds = runpy.run_path(str(EXAMPLE))["speculate"](bundle / "tensorrt", prompt)
    assert list(itertools.islice(itertools.chain.from_iterable(rounds), 12)) == expected


def test_the_command_stops_at_a_stop_token_or_its_limit(fitted, tmp_path, monkeypatch, capsys):
    bundle, answer = shutil.copytree(fitted[0], tmp_path / "bundle"), [token for each in fitted[2] for token in each]
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    monkeypatch.setattr(sys, "argv", ["standalone.py", str(bundle), PROMPT, "20"])
    for stop_tokens, count in (([], 20), ([answer[9]], answer.index(answer[9]))):
        edit_json(bundle / "edgekit.json", stop_tokens=stop_tokens)
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        printed = capsys.readouterr()
        assert printed.out == tokenizer.decode(answer[:count]) + "\n" and printed.err.startswith(f"{count} tokens in")


def test_a_bundle_without_the_graphs_or_from_0_1_0_is_told_how_to_get_them(fitted, deep_bundles, tmp_path):
    main, old = runpy.run_path(str(EXAMPLE))["main"], shutil.copytree(fitted[0], tmp_path / "old")
    model = onnx.load(path := old / "tensorrt" / "target.onnx", load_external_data=False)
    model.ClearField("metadata_props")
    path.write_bytes(model.SerializeToString())
    for bundle in (deep_bundles("fp32"), old):
        with pytest.raises(SystemExit, match="--format tensorrt"):
            main(bundle, PROMPT, 1)
