"""Signal handlers, forks, exits and a bundle that goes away: each ends in a right answer or a clear error."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import edgekit
from edgekit.runtimes import session
from support.checkpoints import HAS_TORCH

PATIENCE = 900
"""Seconds after which a test that would hang fails."""
CALLS = {
    "generate": lambda model, path: model.generate("a" * 300),
    "batch": lambda model, path: model.generate_batch(["a" * 300] * 20),
    "stream": lambda model, path: list(model.stream("a" * 300)),
    "logits": lambda model, path: model.logits([1] * 300),
    "save_prefix": lambda model, path: model.save_prefix(path, "a" * 300),
}


def before_each_pass(model, monkeypatch, action):
    run = model._session.backend._run
    monkeypatch.setattr(model._session.backend, "_run", lambda *given: (action(), run(*given))[1])


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_handler_closes_a_busy_model_after_one_pass(model, monkeypatch, tmp_path, call):
    passes, main, scheduler = [], threading.get_ident(), model._scheduler

    def interrupt():
        passes.append(signal.pthread_kill(main, signal.SIGUSR1))
        while not scheduler._refusal:
            os.sched_yield()

    before_each_pass(model, monkeypatch, interrupt)
    before = signal.signal(signal.SIGUSR1, lambda *_: model.close())
    try:
        with pytest.raises(edgekit.InputError, match="closed"):
            CALLS[call](model, tmp_path / "prefix")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(passes) == 1 and not list(tmp_path.iterdir())


def test_a_finalizer_on_the_engine_s_thread_can_close_the_model(model, monkeypatch):
    before_each_pass(model, monkeypatch, model.close)
    with pytest.raises(edgekit.InputError, match="closed"):
        model.generate("Hi")


def test_logits_keep_their_cache_while_other_requests_run(model, monkeypatch):
    tokens = list(range(200))
    expected, alone = model.logits(tokens), model._scheduler.alone
    monkeypatch.setattr(model._scheduler, "alone", lambda work: (model.generate("b", max_tokens=2), alone(work))[1])
    assert np.array_equal(model.logits(tokens), expected)


def test_a_dropped_model_is_freed_with_its_thread_once_its_streams_are(bundles):
    model, freed = edgekit.load(bundles("llama3"), backend="cpu"), threading.Event()
    weakref.finalize(model._session, freed.set)
    thread, stream = model._scheduler.alone(threading.current_thread), model.stream("Hi", regex="a{99}")
    del model
    gc.collect()
    assert "".join(next(stream) for _ in range(20)).startswith("a" * 20)
    del stream
    thread.join(PATIENCE)
    assert freed.wait(PATIENCE) and not thread.is_alive()


FORKING = """
import atexit, os, sys, threading
import edgekit

atexit.register(lambda: model.close())
model = edgekit.load(sys.argv[1], backend=sys.argv[2], threads=2)
ask = lambda: model.generate("Hi", max_tokens=9, cache_salt="own").token_ids
expected = ask()

def in_child(work):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    try:
        print(work() == expected)
    except edgekit.InputError as error:
        print(error)
    sys.exit()

stream = model.stream("Hi", draft="none")
next(stream)
model.generate("Hi", max_tokens=200, draft="none")  # by when the stream has paused
in_child(ask)
in_child(lambda: list(stream))

entered, released, answers, run = threading.Event(), threading.Event(), [], model._session.backend._run
model._session.backend._run = lambda *given: (entered.set(), released.wait(), run(*given))[2]
(thread := threading.Thread(target=lambda: answers.append(ask()))).start()
entered.wait()
in_child(ask)
released.set()
thread.join()
print(answers == [expected])
"""


def printed(script, *arguments):
    command = [sys.executable, "-u", "-W", "ignore", "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_a_forked_child_answers_or_says_why_not_and_exits(bundles, host_backend):
    idle, begun, busy, parent = printed(FORKING, bundles("llama3"), host_backend)
    assert idle == "True" if host_backend == "cpu" else "on the ort-cpu backend when this process was forked" in idle
    assert "began before the process forked" in begun and "was in use when" in busy and parent == "True"


LEAVING = """
import atexit, sys
atexit.register(lambda: print(len(model.generate("Hi", max_tokens=2).token_ids)))  # it runs after edgekit's own
import edgekit

class Owner:
    def __del__(self):
        self.model.close()

owner = Owner()
model = owner.model = edgekit.load(sys.argv[1], backend=sys.argv[2])
streams = [model.stream("Hi"), model.stream("Hi", grammar='start: s\\ns: s s | s s s | /./')]
for stream in streams:
    next(stream)
"""


def test_python_exits_with_a_model_at_work(bundles, host_backend):
    assert printed(LEAVING, bundles("llama3"), host_backend) == ["2"]


def test_a_loaded_model_needs_nothing_in_its_folder(bundles, backend, finest, tmp_path):
    def answers(model):
        requests = [{"regex": "[a-z]{4}"}, {"cache_salt": "new"}, {"remember": False}]
        model.save_prefix(tmp_path / "prefix", "Hello")
        model.load_prefix(tmp_path / "prefix")
        return [model.generate("Hi", max_tokens=4, **options).token_ids for options in requests]

    folder = shutil.copytree(bundles("llama3", finest), tmp_path / "bundle")
    with edgekit.load(folder, backend=backend) as first, edgekit.load(folder, backend=backend) as second:
        expected = answers(first)
        shutil.rmtree(folder)
        shutil.copytree(bundles("llama"), folder)
        (folder / "tokenizer.json").write_text("another model's")
        assert answers(second) == expected


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "ort-cpu"), pytest.param("gemma4", "cpu", marks=pytest.mark.skipif(not HAS_TORCH, reason="needs it"))],
)
def test_mapped_weights_that_are_written_over_are_an_error(bundles, tmp_path, family, name):
    folder = shutil.copytree(bundles(family), tmp_path / "bundle")
    with edgekit.load(folder, backend=name) as model:
        (folder / "weights.bin").write_bytes(b"the start of a copy")
        with pytest.raises(edgekit.BundleError, match="written to since"):
            model.generate("Hi")


def test_a_bundle_that_is_replaced_as_it_loads_is_refused(bundle, bundles, monkeypatch):
    codec, other = session.TextCodec.of, bundles("llama3")

    def replacing(*given):
        shutil.rmtree(bundle)
        shutil.copytree(other, bundle)
        return codec(*given)

    edgekit.load(bundle, backend="cpu").close()  # which saves its profile
    monkeypatch.setattr(session.TextCodec, "of", replacing)
    with pytest.raises(edgekit.BundleError, match="replaced while"):
        edgekit.load(bundle, backend="cpu")
