"""Times the cuda backend on random weights of real shapes, and prints each figure beside its target."""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from gpu_few_sms import PROCESSORS, gigabytes_for_each_sm
from shapes import CONFIGS, SHAPES

from edgekit.cli.tables import print_table
from edgekit.planning.random_bundle import RandomBundle
from edgekit.profiles.host import default_threads
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.decoding.engine import Engine
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.drafters import DRAFTERS
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.profiler import time_tree
from edgekit.runtimes.sampling.params import SamplingParams
from edgekit.runtimes.validation.batch_invariance import check_batch_invariance
from gpu_check.jobs import run

CACHED = 512
CONTEXT = 1024
FORMATS = {"groups of 128, INT4 head": (128, INT4), "the default: 4 to 6 bits, head in two stages": (None, None)}
"""The targets are for the first, in a dense model that is whole on the GPU."""
STEP_TARGETS = {("8B", "H100"): 2.16, ("8B", "H200"): 1.75, ("3B", "H100"): 1.25, ("3B", "H200"): 1.08}
TREE_TARGETS = {8: 1.1, 16: 1.25, 32: None}


class Figure(NamedTuple):
    name: str
    value: float | None
    most: float | None = None
    least: float | None = None

    def cells(self, has_targets: bool) -> list[str]:
        if self.value is None:
            return [self.name, "not measured", "", ""]
        if not has_targets or not (self.most or self.least):
            return [self.name, f"{self.value:.3f}", "", ""]
        is_met = (self.least or 0) <= self.value <= (self.most or self.value)
        target = f"at most {self.most}" if self.most else f"at least {self.least}"
        return [self.name, f"{self.value:.3f}", target, "met" if is_met else "MISSED"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "3B", "8B", *CONFIGS])
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--gpu", type=int)
    parser.add_argument("--offload", default="none")
    arguments = parser.parse_args()
    options = BackendOptions(CONTEXT, default_threads(), gpu=arguments.gpu, offload=arguments.offload)
    for shape in arguments.shapes:
        for index, (form, settings) in enumerate(FORMATS.items()):
            bundle = RandomBundle(SHAPES[shape], *settings)
            with closing(CudaBackend(bundle, options)) as backend:
                backend.use_tuning(backend.tune())
                backend.check_kernels()
                check_batch_invariance(backend, list(range(100)))
                bandwidth = backend.measure_bandwidth() / 1e9
                print(f"\n{shape}, {form}\n{backend.device_name}, {backend.kernels}, reads at {bandwidth:.0f} GB/s")
                print(f"Every kernel matches NumPy. Norms are fused for up to {backend.tuning.fused_rows} rows.")
                has_targets = index == 0 and not (backend.placement or bundle.target.expert_matrices)
                rows = [figure.cells(has_targets) for figure in measure(shape, bundle, backend, arguments.runs)]
            print_table(["", "measured", "target", ""], rows)


def measure(shape: str, bundle: Bundle, backend: CudaBackend, runs: int) -> Iterator[Figure]:
    sequence = backend.new_sequence(TARGET)
    prompt = [index * 997 % bundle.target.vocabulary for index in range(CACHED)]
    prefills = []
    for _ in range(min(runs, 5)):
        sequence.rewind(0)
        start = time.perf_counter()
        backend.run(TARGET, [Segment.chain(sequence, prompt, [CACHED - 1])])
        prefills.append(time.perf_counter() - start)
    sequence.keep(list(range(CACHED)))

    sweeps = [{size: time_tree(backend, sequence, size) for size in (1, *TREE_TARGETS)} for _ in range(runs)]
    seconds = {size: statistics.median(sweep[size] for sweep in sweeps) for size in sweeps[0]}
    targets = [target for (name, gpu), target in STEP_TARGETS.items() if name == shape and gpu in backend.device_name]
    yield Figure("plain step, ms", seconds[1] * 1e3, *targets)
    yield Figure("its weights, GB/s", bundle.step_bytes() / seconds[1] / 1e9)
    for size, target in TREE_TARGETS.items():
        yield Figure(f"{size}-token tree, in plain steps", seconds[size] / seconds[1], target)
    if backend.programs[TARGET].asked:
        yield Figure("plain step that scores every token, ms", time_scoring_all(backend, sequence, runs) * 1e3)
    yield Figure("prefill, tokens/s", CACHED / statistics.median(prefills), least=11300 if shape == "8B" else None)
    host_seconds = time_host(bundle, backend, prompt)
    yield Figure("host time in a 16-node round, ms", host_seconds and host_seconds * 1e3, most=0.1)
    if backend.placement or bundle.target.expert_matrices:
        return
    yield Figure(f"16 rows on {PROCESSORS} SMs, GB/s for each", gigabytes_for_each_sm(backend, 16), least=35)


def time_scoring_all(backend: CudaBackend, sequence: Sequence, runs: int) -> float:
    """As under a grammar, where an LM head in two stages reads both in full."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        backend.run(TARGET, [Segment.chain(sequence, [0], [0], scores_all=True)])
        times.append(time.perf_counter() - start)
        sequence.keep([])
    return statistics.median(times)


def time_host(bundle: Bundle, backend: CudaBackend, prompt: list[int]) -> float | None:
    """The median of the full rounds, with the real drafters. They have seen the answer once, which fills the trees."""
    engine = Engine(bundle, backend, FixedPlanner(16))
    drafters, times = [drafter(bundle) for drafter in DRAFTERS.values()], []
    for _ in range(2):
        request = Request(
            prompt,
            context=CONTEXT,
            max_tokens=256,
            sampling=SamplingParams(),
            stop_tokens=(),
            drafters=drafters,
            uses_cache=True,
        )
        while not request.finish_reason:
            drafted, seconds = request.stats.drafted_tokens, request.stats.host_seconds
            engine.step([request])
            if request.stats.drafted_tokens - drafted == 15:
                times.append(request.stats.host_seconds - seconds)
    return statistics.median(times) if times else None


if __name__ == "__main__":
    run(main)
