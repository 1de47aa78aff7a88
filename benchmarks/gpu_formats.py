"""Times the cuda backend's matmuls in each family of weight formats, on four layers of a real shape."""

import argparse
from array import array
from contextlib import closing
from dataclasses import replace

from gpu_few_sms import PROCESSORS, gigabytes_for_each_sm
from shapes import SHAPES

from edgekit.cli.tables import print_table
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.cuda.autotune import Stopwatch, trials
from edgekit.runtimes.ir.graph import TARGET
from gpu_check.formats import FAMILIES, in_format
from gpu_check.jobs import run

_LAYERS, _VOCABULARY = 4, 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["8B", "3B", "1B", "tiny"], default="8B")
    parser.add_argument("--formats", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--gpu", type=int)
    arguments = parser.parse_args()
    shape, rows = SHAPES[arguments.shape], []
    shape = replace(shape, windows=shape.windows[:_LAYERS], vocabulary=min(shape.vocabulary, _VOCABULARY))
    for name in arguments.formats:
        bundle = in_format(shape, FAMILIES[name])
        with closing(CudaBackend(bundle, BackendOptions(64, 1, gpu=arguments.gpu))) as backend:
            rates = gigabytes_a_second(backend, 8), gigabytes_a_second(backend, 16), gigabytes_for_each_sm(backend, 16)
        rows.append([name, *(f"{rate:.1f}" if rate else "not measured" for rate in rates)])
    print_table(["GB/s", "8 rows", "16 rows", f"16 rows, each of {PROCESSORS} SMs"], rows)


def gigabytes_a_second(backend: CudaBackend, rows: int) -> float:
    """Over a step's matmuls, each with its best tiling."""
    total_bytes = total_seconds = 0.0
    with backend.device as device:
        backend.step.send_words(array("I", [rows, rows]))
        device.wait()
        stopwatch = Stopwatch(device)
        for (shape, _), matmuls in backend.programs[TARGET].matmuls().items():
            runs = list(trials(backend.library, shape, rows, matmuls).values())
            backend.library.prepare(launches[0] for launches in runs)
            total_bytes += len(matmuls) * sum(shape.part_bytes)
            total_seconds += len(matmuls) * min(stopwatch.best_times(runs)) / len(runs[0])
    return total_bytes / total_seconds / 1e9


if __name__ == "__main__":
    run(main)
