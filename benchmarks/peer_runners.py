"""Each runtime, as something that continues the same tokens greedily and times its decoding alone."""

import json
import shlex
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgekit.model import Model
from edgekit.runtimes.sampling.params import GREEDY

CONTEXT = 2048


class Prompt(NamedTuple):
    category: str
    text: str
    tokens: list[int]
    """With the chat template."""


class Runner(NamedTuple):
    name: str
    weight_bytes: int
    answer: Callable[[Prompt, int], tuple[int, float]]
    """The tokens after the first, and their seconds."""


def edgekit_runner(name: str, model: Model, weight_bytes: int, draft: str) -> Runner:
    def answer(prompt: Prompt, most: int) -> tuple[int, float]:
        stats = model.generate(prompt.text, max_tokens=most, draft=draft, remember=False, **GREEDY).stats
        return stats.generated_tokens - 1, stats.decode_seconds

    return Runner(name, weight_bytes, answer)


@contextmanager
def llama_server(tools: Path, gguf: Path, threads: int, flags: str) -> Iterator[Callable[[str, dict[str, Any]], Any]]:
    """Gives a function that posts to one of its routes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [tools / "llama-server", "-m", gguf, "-t", threads, "-c", CONTEXT, "-np", 1, "--port", port, "-cram", 0]
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route: str, body: dict[str, Any] | None = None) -> Any:
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with client.open(urllib.request.Request(f"http://127.0.0.1:{port}/{route}", data, headers)) as response:
            return json.load(response)

    with subprocess.Popen([*map(str, words), "-lv", "1", *shlex.split(flags)]) as server:
        try:
            while server.poll() is None:
                try:
                    ask("health")
                    break
                except OSError:
                    time.sleep(0.2)
            else:
                raise SystemExit(f"llama-server does not start with {flags!r}.")
            yield ask
        finally:
            server.kill()


@contextmanager
def llama_cpp_runner(tools: Path, gguf: Path, threads: int, setting: str) -> Iterator[Runner]:
    """It keeps a prompt's cache between runs, which only shortens the wait."""
    name, _, flags = setting.partition(":")

    def answer(prompt: Prompt, most: int) -> tuple[int, float]:
        timings = ask("completion", {"prompt": prompt.tokens, "n_predict": most, "temperature": 0})["timings"]
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1e3

    with llama_server(tools, gguf, threads, flags) as ask:
        yield Runner(f"llama.cpp, {name}", gguf.stat().st_size, answer)


def genai_runner(folder: Path, threads: int) -> Runner:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    settings = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}  # or it slows the next runner
    config.overlay(json.dumps({"model": {"decoder": {"session_options": settings}}}))
    model = genai.Model(config)

    def answer(prompt: Prompt, most: int) -> tuple[int, float]:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, max_length=len(prompt.tokens) + most)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(prompt.tokens, np.int32))
        generator.generate_next_token()
        count, start = 0, time.perf_counter()
        while not generator.is_done():
            generator.generate_next_token()
            count += 1
        return count, time.perf_counter() - start

    return Runner("onnxruntime-genai", sum(path.stat().st_size for path in folder.glob("*.onnx*")), answer)


def transformers_runner(threads: int, name: str, assistant: str) -> Runner:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model, helper = (
        transformers.AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (name, assistant)
    )

    class Clock(list[tuple[int, float]]):
        """A streamer. It gets the prompt, and then each round's tokens."""

        def put(self, tokens: Any) -> None:
            self.append((tokens.numel(), time.perf_counter()))

        def end(self) -> None:
            pass

    def answer(prompt: Prompt, most: int) -> tuple[int, float]:
        tokens, clock = torch.tensor([prompt.tokens]), Clock()
        settings = {"assistant_model": helper, "max_new_tokens": most, "do_sample": False}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=clock, **settings)
        return sum(count for count, _ in clock[2:]), clock[-1][1] - clock[1][1]

    return Runner("transformers, assisted", model.get_memory_footprint(), answer)
