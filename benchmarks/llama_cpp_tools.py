"""Drives the tools of a llama.cpp build. docs/benchmarks.md says how to make a fair one."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.runtimes.ir.elements import Array


@dataclass(frozen=True)
class LlamaCpp:
    tools: Path
    model: Path
    threads: int

    def best_seconds(self, *, prompt: int = 0, generate: int = 0, cached: int = 0, repeats: int = 3) -> float:
        """The median time of one test, with flash attention or without: whichever is faster."""
        test = ["-p", prompt, "-n", generate, "-d", cached, "-r", repeats, "-fa", "on,off", "-o", "json"]
        results = json.loads(self._run("llama-bench", *test))
        return min(float(np.median(row["samples_ns"])) for row in results) / 1e9

    def log_probabilities(self, text: str, context: int, chunks: int) -> tuple[Array, Array]:
        """The tokens of each chunk of the text, and what is predicted after those in its second half but the last."""
        with tempfile.TemporaryDirectory() as folder:
            source, saved = Path(folder, "text"), Path(folder, "logits")
            source.write_text(text, encoding="utf-8")
            self._run("llama-perplexity", "-f", source, "-c", context, "--chunks", chunks, "--save-all-logits", saved)
            data = saved.read_bytes()
        _, vocabulary, chunks = np.frombuffer(data, np.int32, 3, len("_logits_")).tolist()
        tokens = np.frombuffer(data, np.int32, chunks * context, 20).reshape(chunks, context)
        row = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
        rows = np.frombuffer(data, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
        return tokens, rows["codes"][..., :vocabulary] * rows["scale"][..., None] + rows["least"][..., None]

    def _run(self, tool: str, *arguments: object) -> str:
        command = [self.tools / tool, "-m", self.model, "-t", self.threads, *arguments]
        finished = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
        if finished.returncode:
            raise SystemExit(f"{tool} failed:\n{finished.stderr[-2000:]}")
        return finished.stdout
