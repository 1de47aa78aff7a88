"""What a draft tree costs in plain steps, on a hybrid and on a dense model of its size, with random INT4 weights."""

import statistics

from shapes import SHAPES

from edgekit.cli.tables import print_table
from edgekit.planning.random_bundle import RandomBundle
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import Backend, BackendOptions, Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.ir.elements import INT8
from edgekit.runtimes.ir.graph import TARGET

MODELS = "Qwen3.5-2B", "dense-2B"
CACHED, TREE, RUNS = 512, 8, 60


def time_round(backend: Backend, sequence: Sequence, size: int, path: list[int]) -> float:
    """The second of two equal rounds, since a recurrent layer pays for a round's accepted rows in the next."""
    segment = Segment(sequence, list(range(size)), [(row - 1) // 2 for row in range(size)], list(range(size)))
    for _ in range(2):
        before = backend.busy_seconds
        backend.run(TARGET, [segment])
        sequence.keep(path)
    return backend.busy_seconds - before


def main() -> None:
    opened = {}
    for name in MODELS:
        bundle = RandomBundle(SHAPES[name], 64, INT8)
        backend = open_backend("cpu", bundle, BackendOptions(2048, 2))
        opened[name] = backend, backend.new_sequence(TARGET)
        backend.extend(TARGET, opened[name][1], list(range(CACHED)))
        print(f"{name}: {bundle.weight_bytes / 1e9:.2f} GB")
    runs = [
        {name: (time_round(*each, 1, [0]), time_round(*each, TREE, [0, 1, 3])) for name, each in opened.items()}
        for _ in range(RUNS)
    ]
    rows = []
    for name in MODELS:
        times = (f"{statistics.median(side) * 1e3:.1f} ms" for side in zip(*(run[name] for run in runs), strict=True))
        rows.append([name, *times, f"{statistics.median(run[name][1] / run[name][0] for run in runs):.2f}"])
    print_table(["", "plain", f"tree of {TREE}", "in plain steps"], rows)
    ratios = [(hybrid[1] / hybrid[0]) / (dense[1] / dense[0]) for hybrid, dense in map(dict.values, runs)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"The hybrid's cost over the dense model's: {middle:.2f} (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    main()
