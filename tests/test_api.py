import json
import shutil
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit.runtimes import auto_backend
from edgekit.runtimes.backends import BACKENDS, memory
from edgekit.runtimes.backends.cpu import library
from support.checkpoints import byte_tokenizer, edit_json, edit_tensors
from support.drafting import use_drafter


def test_the_public_names():
    errors = {f"{kind}Error" for kind in ("Backend", "Bundle", "Checkpoint", "Input", "Numerical", "Resource")}
    assert set(edgekit.__all__) == {
        "EdgekitError",
        "Model",
        "Result",
        "Stats",
        "Stream",
        "AsyncStream",
        "Part",
        "ToolCall",
        "export",
        "load",
        "train",
    } | {"GenerationOptions", *errors}
    assert all(issubclass(getattr(edgekit, name), edgekit.EdgekitError) for name in errors)


def test_running_imports_no_heavy_library_and_exporting_no_extra(checkpoint, bundle, tmp_path):
    script = f"""
import sys, edgekit.cli
edgekit.load({str(bundle)!r}).generate("Hello", max_tokens=2)
print(*{{"onnx", "onnx_ir", "onnxruntime", "huggingface_hub", "torch"}} & set(sys.modules), end="|")
edgekit.export({str(checkpoint)!r}, {str(tmp_path / "out")!r})
print(*{{"onnxruntime", "torch", "transformers"}} & set(sys.modules), end="|")
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "||"


@pytest.mark.parametrize(
    ("prompt", "options", "rendered"),
    [
        ("Hi", {}, "<s>user:Hi\n<s>assistant:"),
        ("Hi", {"raw": True}, "Hi"),
        ([{"role": "user", "content": "Hi"}], {"system": "Be kind"}, "<s>system:Be kind\n<s>user:Hi\n<s>assistant:"),
        ("Hi", {"template_args": {"enable_thinking": False}}, "<s>user:Hi\n<s>assistant:quick:"),
    ],
)
def test_prompts(model, prompt, options, rendered):
    tokens = byte_tokenizer().encode(rendered).ids
    result = model.generate(prompt, max_tokens=1, **options)
    assert model._session.engine.free_sequence().tokens == tokens
    assert result.token_ids == [model.logits(tokens)[-1].argmax()]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 512, {"raw": True}, "512 tokens.*context of 512"),
        ("", {}, "empty"),
        ("", {"raw": True}, "empty"),
        (None, {}, "string or a list"),
        (["Hi"], {}, "Message 1"),
        ("\ud800", {}, "not valid Unicode"),
        ("Hi", {"raw": True, "system": "x"}, "no system message"),
        ("Hi", {"stop": [""]}, "stop must"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"max_new_tokens": 4}, "no option max_new_tokens. Did you mean max_tokens"),
        ("Hi", {"draft": "eagle"}, "auto, none, suffix, recycling"),
    ],
)
def test_bad_requests_are_refused_at_the_call(model, prompt, options, message):
    with pytest.raises(edgekit.InputError, match=message):
        model.stream(prompt, **options)


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "tpu"},
        {"context": 513},
        {"threads": 0},
        {"memory_limit": "lots"},
        {"gpu": -1},
        {"gpu": 0, "backend": "cpu"},
    ],
)
def test_bad_load_options(bundles, option):
    with pytest.raises(edgekit.InputError, match=next(iter(option))):
        edgekit.load(bundles("llama"), **option)


@pytest.mark.parametrize("tokens", [[], [263], [0.5], "abc", [1] * 513])
def test_bad_tokens_for_logits(model, tokens):
    with pytest.raises(edgekit.InputError):
        model.logits(tokens)


def test_a_model_without_a_template_asks_for_raw(checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", remove=["chat_template"])
    with edgekit.load(checkpoint) as model, pytest.raises(edgekit.InputError, match="--raw"):
        model.generate("Hi")


def test_a_tokenizer_s_saved_truncation_is_ignored(checkpoint):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    with edgekit.load(checkpoint) as model:
        assert model.generate("x" * 30, raw=True, max_tokens=1).stats.prompt_tokens == 30


def test_a_random_seed_is_reported_and_repeats_the_text(model):
    first, second = (model.generate("Hi", max_tokens=30, temperature=1) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert model.generate("Hi", max_tokens=30, temperature=1, seed=first.seed).token_ids == first.token_ids


def test_later_requests_reuse_the_cache_and_the_drafters_unless_told_not_to(model):
    use_drafter(model)
    options = {"max_tokens": 60, "temperature": 1, "seed": 1}
    fresh, first, again, forgetful = (
        model.generate("Hi", remember=r, **options).stats for r in (False, True, True, False)
    )
    assert (fresh.cached_tokens, first.cached_tokens, forgetful.cached_tokens) == (0, 0, 0)
    assert again.cached_tokens == again.prompt_tokens - 1
    assert fresh.rounds == first.rounds == forgetful.rounds > 2 * again.rounds


def test_a_cancelled_stream_holds_what_it_wrote(model):
    whole = model.generate("Hi", max_tokens=50, remember=False)
    stream = model.stream("Hi", max_tokens=50)
    text = next(stream)
    assert stream.result is None
    stream.cancel()
    assert stream.result.finish_reason == "cancelled"
    assert text + "".join(stream) == stream.result.text
    assert 0 < len(stream.result.token_ids) < 50
    assert model.generate("Hi", max_tokens=50).token_ids == whole.token_ids


def test_interleaved_streams_and_threads_do_not_mix(model):
    prompts = [letter * 70 for letter in "abcd"]
    alone = [model.generate(prompt, max_tokens=40).text for prompt in prompts]
    paused = model.stream(prompts[0], max_tokens=40)
    start = next(paused)
    model.logits([1, 2, 3])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, max_tokens=40).text, prompts)) == alone
    assert start + "".join(paused) == alone[0]


def test_an_abandoned_stream_gives_its_cache_back(model):
    next(model.stream("Hi"))
    assert model.generate("Hi", max_tokens=1).stats.cached_tokens > 0
    cancelled = model.stream("Hi")
    next(cancelled)
    cancelled.cancel()
    assert model.generate("Hi", max_tokens=1).stats.cached_tokens > 0


def test_a_request_that_does_not_remember_needs_no_files_and_leaves_the_conversation(bundle):
    with edgekit.load(bundle) as model:
        shutil.rmtree(bundle)
        prompt_tokens = model.generate("Hi", max_tokens=1).stats.prompt_tokens
        model.generate("Something else", max_tokens=5, remember=False)
        assert model.generate("Hi", max_tokens=1).stats.cached_tokens == prompt_tokens - 1


def test_closing_frees_the_weights_while_a_stream_is_held(model):
    stream, weights = model.stream("Hi"), weakref.ref(model._session.backend._weights.memory)
    next(stream)
    model.close()
    assert weights() is None


def test_the_model_works_on_after_a_pass_that_was_cut_short(model, monkeypatch):
    expected, run = model.generate("Hi", max_tokens=9, remember=False), model._session.backend._run

    def interrupted(*arguments):
        run(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(model._session.backend, "_run", interrupted)
        with pytest.raises(MemoryError):
            model.generate("Something else")
    assert model.generate("Hi", max_tokens=9).token_ids == expected.token_ids


@pytest.mark.parametrize("is_quantized", [True, False])
def test_nan_is_an_error_and_never_a_token(checkpoints, tmp_path, backend, finest, is_quantized):
    quant = "int4" if is_quantized else finest
    checkpoint = shutil.copytree(checkpoints("llama3"), tmp_path / "in")
    poisoned = byte_tokenizer().encode("~").ids[0]

    def poison(tensors):  # only this token has the feature that one layer multiplies beyond fp32's range
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][poisoned, 0] = 50
        tensors["model.layers.0.input_layernorm.weight"][0] = 3e38

    edit_tensors(checkpoint, poison)
    with edgekit.load(edgekit.export(checkpoint, tmp_path / "out", quant=quant), backend=backend) as model:
        expected = model.logits([1, 2, 3])
        for options in ({}, {"temperature": 1}, {"repetition_penalty": 2}):
            with pytest.raises(edgekit.NumericalError, match="position 3 are not finite"):
                model.generate("a~b", raw=True, **options)
        assert np.array_equal(model.logits([1, 2, 3]), expected)


def test_closing_ends_the_threads_and_an_idle_model_uses_no_cpu(bundles):
    threads = set(Path("/proc/self/task").iterdir())
    with edgekit.load(bundles("llama"), backend="cpu", threads=4) as model:
        model.generate("Hi", max_tokens=5)
        started = set(Path("/proc/self/task").iterdir()) - threads
        assert len(started) == 4  # the engine's, and three more for the kernels
        deadline = time.monotonic() + 300
        while not all("(sleeping)" in (task / "status").read_text() for task in started):
            assert time.monotonic() < deadline
    while started & set(Path("/proc/self/task").iterdir()):
        assert time.monotonic() < deadline
    with pytest.raises(edgekit.InputError, match="closed"):
        model.generate("Hi")


def test_one_backend_speaks_for_the_host_s_memory(bundles):
    with pytest.raises(edgekit.ResourceError) as refusal:
        edgekit.load(bundles("llama", "int4"), memory_limit="100MB")
    assert str(refusal.value).count("The model needs") == 1


def test_a_model_that_does_not_fit_gets_a_breakdown_and_a_context_that_does(bundles, monkeypatch):
    bundle = bundles("llama")
    limit = json.loads((bundle / "edgekit.json").read_text())["files"]["weights.bin"]["size"] + 250_100_000
    with pytest.raises(edgekit.ResourceError, match=r"weights .*cache for 512.*A context of \d+ fits") as refusal:
        edgekit.load(bundle, memory_limit=limit)
    edgekit.load(bundle, memory_limit=limit, context=int(str(refusal.value).split()[-2])).close()
    monkeypatch.setattr(memory, "available_memory", lambda: 10**6)
    with pytest.raises(edgekit.ResourceError, match=r"this machine has 1 MB\. Use a smaller model"):
        edgekit.load(bundle)


@pytest.mark.parametrize("choice", [{"backend": "cuda"}, {"gpu": 0}])
def test_without_a_gpu_auto_is_quiet_and_a_named_one_never_falls_back(bundles, caplog, choice):
    with edgekit.load(bundles("llama")) as model:
        assert model.backend == "cpu"
    assert "Using the" not in caplog.text
    with pytest.raises(edgekit.BackendError, match="driver"):
        edgekit.load(bundles("llama"), **choice)


def test_without_the_kernels_auto_says_what_it_uses_or_what_to_install(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(library, "__package__", "edgekit.profiles")  # where there are none
    monkeypatch.setattr(auto_backend, "BACKENDS", {name: BACKENDS[name] for name in ("cpu", "ort-cpu")})
    with edgekit.load(edgekit.export(checkpoint, tmp_path / "first")) as model:
        assert model.backend == "ort-cpu"
    assert "Using the ort-cpu backend" in caplog.text
    with pytest.raises(edgekit.BackendError, match="without a working C compiler"):
        edgekit.load(tmp_path / "first", backend="cpu")

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        with pytest.raises(edgekit.BackendError, match=r"apt install build-essential.*pip install onnxruntime"):
            edgekit.load(edgekit.export(checkpoint, tmp_path / "second"))
    with edgekit.load(tmp_path / "second") as model:  # it has no warm table
        assert len(model.generate("Hi", max_tokens=3).token_ids) == 3


def test_a_checkpoint_is_exported_once_and_again_when_it_changes(checkpoint, empty_cache):
    edgekit.load(checkpoint).close()
    (first,) = empty_cache.glob("bundles/*/*")
    (checkpoint / "notes.txt").write_text("not part of the model")
    edgekit.load(checkpoint).close()
    assert list(empty_cache.glob("bundles/*/*")) == [first]
    edit_json(checkpoint / "config.json", max_position_embeddings=100)
    with edgekit.load(checkpoint) as model:
        assert model.context == 100
    assert not first.exists()
