"""KL divergence from the fp32 model in transformers, for bundles and for GGUF files, on the same tokens."""

import argparse
from collections.abc import Iterable
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a hub id or folder")
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format; its summarization articles are the text")
    parser.add_argument("tools", type=Path, nargs="?", help="the folder that holds llama-perplexity")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--bundle", type=Path, nargs="+", default=[])
    parser.add_argument("--reference", type=Path, help="a GGUF file for transformers to read in place of the weights")
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args()

    text = "\n\n".join(q.text for q in read_questions(arguments.prompts) if q.category == "summarization")
    tokens = AutoTokenizer.from_pretrained(arguments.checkpoint)(text).input_ids
    chunks, peers = np.reshape(tokens[: arguments.chunks * CONTEXT], (-1, CONTEXT)), {}
    for path in arguments.gguf:  # llama.cpp may put a first token in each chunk
        peer = LlamaCpp(arguments.tools, path, default_threads())
        chunks, peers[path] = peer.log_probabilities(text, CONTEXT, arguments.chunks)
    expected = fp32_logits(arguments.checkpoint, arguments.reference, chunks)

    rows = [[*describe(path, path.stat().st_size, expected, found), ""] for path, found in peers.items()]
    for folder in arguments.bundle:
        with edgekit.load(folder, backend="cpu") as model:
            logits = (model.logits(tokens)[SCORED] for tokens in chunks)
            step = f"{Bundle(folder).step_bytes() / 1e6:.1f} MB"
            rows.append([*describe(folder, folder_bytes(folder), expected, logits), step])
    print_table(["", "size", "KL ± s.e.", "same top token", "read in a step"], rows)


def fp32_logits(checkpoint: str, gguf: Path | None, chunks: Array) -> list[Array]:
    source, file = (gguf.parent, {"gguf_file": gguf.name}) if gguf else (checkpoint, {})
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **file)
    with torch.no_grad():
        return [model(torch.tensor([tokens.tolist()])).logits[0, SCORED].numpy() for tokens in chunks]


def describe(path: Path, size: int, expected: list[Array], actual: Iterable[Array]) -> list[str]:
    divergences, agreements = [], []
    for exact, found in zip(expected, actual, strict=True):
        divergences.append(kl_divergence(exact, found).mean())
        agreements.append((exact.argmax(axis=1) == found.argmax(axis=1)).mean())
    error = np.std(divergences, ddof=1) / np.sqrt(len(divergences))
    return [
        path.name,
        f"{size / 1e6:.0f} MB",
        f"{np.mean(divergences):.4f} ± {error:.4f}",
        f"{np.mean(agreements):.1%}",
    ]


if __name__ == "__main__":
    main()
