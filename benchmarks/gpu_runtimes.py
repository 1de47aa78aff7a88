"""Times ort-cuda or tensorrt on random INT4 weights of real shapes, with 512 tokens cached."""

import argparse
import statistics
from contextlib import closing

from gpu import CACHED, CONTEXT, Figure
from shapes import SHAPES

from edgekit.cli.tables import print_table
from edgekit.exporters.writers.reference_logits import make_reference
from edgekit.planning.random_bundle import RandomBundle
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.profiler import time_tree
from edgekit.runtimes.validation.reference_logits import compare_with
from gpu_check.jobs import run

ORT_ON_H200 = {"8B": {1: 2.71, 16: 5.42}, "3B": {1: 1.83, 16: 3.84}}
"""Milliseconds for a bare graph of these shapes with a tree mask. ort-cuda should come within 10% of them."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["ort-cuda", "tensorrt"])
    parser.add_argument("--shape", choices=SHAPES, default="3B")
    parser.add_argument("--runs", type=int, default=30)
    arguments = parser.parse_args()
    bundle = RandomBundle(SHAPES[arguments.shape], 128, INT4, signed=False)
    with closing(open_backend(arguments.backend, bundle, BackendOptions(CONTEXT, 1))) as backend:
        compare_with(make_reference(bundle, list(range(100)), lambda values: None), backend)
        sequence = backend.new_sequence(TARGET)
        sequence.fill(CACHED)
        sweeps = [{size: time_tree(backend, sequence, size) for size in (1, 8, 16, 32)} for _ in range(arguments.runs)]
    print(f"{arguments.shape}: {backend.kernels} on {backend.device_name}")
    has_targets = arguments.backend == "ort-cuda" and "H200" in backend.device_name
    targets = {size: round(1.1 * time, 2) for size, time in ORT_ON_H200.get(arguments.shape, {}).items()}
    figures = [
        Figure(f"{size}-token step, ms", 1e3 * statistics.median(sweep[size] for sweep in sweeps), targets.get(size))
        for size in sweeps[0]
    ]
    print_table(["", "measured", "target", ""], [figure.cells(has_targets) for figure in figures])


if __name__ == "__main__":
    run(main)
