"""Exports random weights in a real model's shapes, at several depths, and reports the time and the peak memory."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from shapes import QWEN_MIXTURE

from edgekit.exporters.architectures import describe
from edgekit.exporters.sources.config import Config
from edgekit.planning.workload import ShapesOnly
from edgekit.runtimes.ir.graph import TARGET

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336}
CONFIGS = {"8B": _LLAMA | {"num_attention_heads": 32, "num_key_value_heads": 8}, "Qwen3-30B-A3B": QWEN_MIXTURE}


def write_checkpoint(folder: Path, shape: str, layers: int, tokenizer: Path) -> int:
    """One shard for each of the graph's weights, with a tensor for each expert. Returns the number of parameters."""
    config = CONFIGS[shape] | {"num_hidden_layers": layers, "eos_token_id": 2}
    model = describe(Config(config)).build(ShapesOnly())
    weights, experts = model.weights, model.graphs[TARGET].expert_matrices
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    shards = {name: f"{name}.safetensors" for name in weights if name.endswith(".weight")}
    for name, shard in shards.items():
        sizes = weights[name].shape
        values = np.resize(noise, sizes) if len(sizes) == 2 else np.ones(sizes, noise.dtype)
        parts = enumerate(np.split(values, experts[name].total if name in experts else 1))
        safetensors.numpy.save_file(
            {name.replace(".experts.", f".experts.{at}."): x for at, x in parts}, folder / shard
        )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    shutil.copy(tokenizer, folder / "tokenizer.json")
    return sum(int(np.prod(weights[name].shape)) for name in shards)


def peak_memory(command: list[str]) -> int:
    """Anonymous bytes, and so without mapped files."""
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            _, _, figure = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")
            peak = max(peak, 1024 * int(figure.split()[0]) if figure else 0)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit("The export has failed.")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="any tokenizer.json")
    parser.add_argument("--shape", choices=CONFIGS, default="8B")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 32], help="32 of 8B need 27 GB of disk")
    arguments = parser.parse_args()
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            parameters = write_checkpoint(Path(folder), arguments.shape, layers, arguments.tokenizer)
            start = time.perf_counter()
            peak = peak_memory([sys.executable, "-m", "edgekit", "export", folder, "-o", f"{folder}/bundle"])
            print(f"{parameters / 1e9:.2f}B: {time.perf_counter() - start:.0f} s, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
