"""The bytes a second that plain decoding reads on the cpu backend, for bundles that take turns."""

import argparse
import statistics
from pathlib import Path

import edgekit
from edgekit.cli.tables import print_table
from edgekit.runtimes.sampling.params import GREEDY

_PROMPT = "Write a long story about a lighthouse keeper."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+", help="each is compared with the first")
    parser.add_argument("--runs", type=int, default=9)
    arguments = parser.parse_args()
    models = [edgekit.load(folder, backend="cpu") for folder in arguments.bundles]
    runs = [
        [model.generate(_PROMPT, draft="none", max_tokens=128, remember=False, **GREEDY).stats for model in models]
        for _ in range(arguments.runs)
    ]
    rates = [[stats.bytes_read / stats.decode_seconds / 1e9 for stats in run] for run in runs]
    rows = []
    for index, folder in enumerate(arguments.bundles):
        shares = sorted(run[index] / run[0] for run in rates)
        speed = statistics.median(run[index].tokens_per_second for run in runs)
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%}-{shares[-1]:.0%})"
        rows.append([folder.name, f"{speed:.1f}", f"{statistics.median(run[index] for run in rates):.1f}", share])
    print_table(["", "tokens/s", "GB/s", "of the first's"], rows)


if __name__ == "__main__":
    main()
