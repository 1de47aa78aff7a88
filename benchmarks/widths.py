"""The bytes a second that each width reaches on the cpu backend, and what a tree costs, with random weights."""

import statistics

from edgekit.cli.tables import print_table
from edgekit.planning.random_bundle import RandomBundle, llama_shape
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.formats import WIDTHS
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.profiler import time_tree

SHAPE = llama_shape(layers=24, hidden=2048, intermediate=8192, heads=32, kv_heads=32, vocabulary=49_152)
"""SmolLM2-1.7B's."""
TREE, RUNS = 8, 40


def main() -> None:
    bundles = {element: RandomBundle(SHAPE, 64, element, layers=element) for element in WIDTHS}
    backends = {element: open_backend("cpu", bundle, BackendOptions(64, 2)) for element, bundle in bundles.items()}
    sequences = {element: backend.new_sequence(TARGET) for element, backend in backends.items()}
    runs = [
        {element: [time_tree(backends[element], sequences[element], rows) for rows in (1, TREE)] for element in WIDTHS}
        for _ in range(RUNS)
    ]
    rows = []
    for element, bundle in bundles.items():
        plain, tree = (statistics.median(run[element][index] for run in runs) for index in (0, 1))
        sizes = bundle.step_bytes() / bundles[INT4].step_bytes()
        low, middle, high = statistics.quantiles(sizes * run[INT4][0] / run[element][0] for run in runs)
        speed, share = f"{bundle.step_bytes() / plain / 1e9:.1f}", f"{middle:.0%} ({low:.0%}-{high:.0%})"
        rows.append([element.value, f"{plain * 1e3:.1f} ms", speed, share, f"{tree * 1e3:.1f} ms"])
    print(backends[INT4].kernels)
    print_table(["", "plain", "GB/s", "of INT4's (quartiles)", f"tree of {TREE}"], rows)


if __name__ == "__main__":
    main()
