"""KL divergence from the fp32 model in transformers, for bundles and for GGUF files, on the same tokens."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from llama_cpp_tools import LlamaCpp
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgekit
from edgekit.cli.tables import print_table
from edgekit.exporters.writers.bundle import folder_bytes
from edgekit.profiles.host import default_threads
from edgekit.prompt_files import read_questions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.validation.reference_logits import kl_divergence

CONTEXT = 512
SCORED = slice(CONTEXT // 2, -1)  # the rows that llama-perplexity saves


class Result(NamedTuple):
    runtime: str
    name: str
    size: int
    kl: float
    error: float
    agreement: float
    step_bytes: int = 0

    def row(self) -> list[str]:
        figures = f"{self.size / 1e6:.0f} MB", f"{self.kl:.4f} ± {self.error:.4f}", f"{self.agreement:.1%}"
        return [f"{self.runtime} {self.name}", *figures, f"{self.step_bytes / 1e6:.1f} MB" if self.step_bytes else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a hub id or folder")
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format; its summarization articles are the text")
    parser.add_argument("tools", type=Path, nargs="?", help="the folder that holds llama-perplexity")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--bundle", type=Path, nargs="+", default=[])
    parser.add_argument("--reference", type=Path, help="a GGUF file for transformers to read in place of the weights")
    parser.add_argument("--save", type=Path, help="a JSON file, for quality_chart.py")
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args()

    text = "\n\n".join(q.text for q in read_questions(arguments.prompts) if q.category == "summarization")
    tokens = AutoTokenizer.from_pretrained(arguments.checkpoint)(text).input_ids
    chunks, peers = np.reshape(tokens[: arguments.chunks * CONTEXT], (-1, CONTEXT)), {}
    for path in arguments.gguf:  # llama.cpp may put a first token in each chunk
        peer = LlamaCpp(arguments.tools, path, default_threads())
        chunks, peers[path] = peer.log_probabilities(text, CONTEXT, arguments.chunks)
    expected = fp32_logits(arguments.checkpoint, arguments.reference, chunks)

    results = [score("llama.cpp", path.stem, path.stat().st_size, expected, found) for path, found in peers.items()]
    for folder in arguments.bundle:
        with edgekit.load(folder, backend="cpu") as model:
            logits = (model.logits(tokens)[SCORED] for tokens in chunks)
            result = score("edgekit", folder.name, folder_bytes(folder), expected, logits)
        results.append(result._replace(step_bytes=Bundle(folder).step_bytes()))
    print_table(["", "size", "KL ± s.e.", "same top token", "read in a step"], [each.row() for each in results])
    if arguments.save:
        arguments.save.write_text(json.dumps([each._asdict() for each in results]))


def fp32_logits(checkpoint: str, gguf: Path | None, chunks: Array) -> list[Array]:
    source, file = (gguf.parent, {"gguf_file": gguf.name}) if gguf else (checkpoint, {})
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **file)
    with torch.no_grad():
        return [model(torch.tensor([tokens.tolist()])).logits[0, SCORED].numpy() for tokens in chunks]


def score(runtime: str, name: str, size: int, expected: list[Array], actual: Iterable[Array]) -> Result:
    divergences, agreements = [], []
    for exact, found in zip(expected, actual, strict=True):
        divergences.append(kl_divergence(exact, found).mean())
        agreements.append((exact.argmax(axis=1) == found.argmax(axis=1)).mean())
    error = np.std(divergences, ddof=1) / np.sqrt(len(divergences))
    return Result(runtime, name, size, float(np.mean(divergences)), float(error), float(np.mean(agreements)))


if __name__ == "__main__":
    main()
