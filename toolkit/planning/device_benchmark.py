"""Measures a device without a model: it times networks with random weights, and fits the cost model's rates."""

import statistics
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

from edgekit.exporters.progress import Progress
from edgekit.planning.random_bundle import RandomBundle, llama_shape
from edgekit.profiles.cost import BACKEND_TRAITS, Rates, Workload, step_cost
from edgekit.profiles.curve_fit import fit
from edgekit.runtimes.backends import BACKENDS
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.ir.elements import FP16, INT4, INT8, Element
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.profiler import time_tree


class Probe(NamedTuple):
    element: Element
    layers: int
    hidden: int
    kv_heads: int


_Case = tuple[Probe, int, int]  # with the numbers of new and of cached tokens
PROBES = (Probe(INT4, 6, 2048, 32), Probe(INT4, 48, 768, 3), Probe(INT8, 12, 1024, 4), Probe(FP16, 6, 1024, 8))
"""The test networks. Each has about 200 MB, more than any hardware cache. They differ so that every rate shows."""
CONTEXT = 1024
_STEPS = [(rows, 0) for rows in (1, 2, 4, 8, 16, 32)] + [(rows, CONTEXT) for rows in (1, 4, 16)]
_VOCABULARY, _HEAD_SIZE, _GROUP = 16_384, 64, 64
_SWEEPS = _REPEATS = 3
"""The probes are timed in turn, several times, so that a busy moment does not skew just one of them."""


class Measurements(NamedTuple):
    rates: Rates
    bandwidth: float
    """Bytes a second, of a plain memory read."""
    steps: dict[str, float]


def probe_device(backend_name: str, threads: int, gpu: int | None, progress: Progress) -> Measurements:
    options = BackendOptions(CONTEXT + 64, threads, gpu=gpu)
    times: dict[_Case, list[float]] = defaultdict(list)
    works: dict[Probe, Workload] = {}
    tunings: dict[Probe, dict[str, str]] = {}
    bandwidth = 0.0
    with progress("Measuring this device", _SWEEPS * len(PROBES)) as advance:
        for probe in PROBES * _SWEEPS:
            bundle = _bundle(probe)
            with closing(BACKENDS[backend_name](bundle, options)) as backend:
                if probe not in works:
                    works[probe], tunings[probe] = bundle.workload(), backend.tune()
                    bandwidth = max(bandwidth, backend.measure_bandwidth())
                backend.use_tuning(tunings[probe])
                for step, seconds in _time_steps(backend):
                    times[(probe, *step)].append(seconds)
            advance(1)
    seconds_by_case = {case: statistics.median(each) for case, each in times.items()}
    steps = {str(rows): seconds_by_case[PROBES[0], rows, 0] for rows, context in _STEPS if not context}
    return Measurements(_fit_rates(backend_name, works, seconds_by_case, bandwidth), bandwidth, steps)


def _bundle(probe: Probe) -> RandomBundle:
    heads = probe.hidden // _HEAD_SIZE
    shape = llama_shape(probe.layers, probe.hidden, 7 * probe.hidden // 2, heads, probe.kv_heads, _VOCABULARY)
    return RandomBundle(shape, _GROUP, INT8 if probe.element.is_integer else FP16, layers=probe.element)


def _time_steps(backend: Backend) -> list[tuple[tuple[int, int], float]]:
    sequences = {context: backend.new_sequence(TARGET) for context in (0, CONTEXT)}
    for context, sequence in sequences.items():
        sequence.fill(context)
        time_tree(backend, sequence, 32)  # the first step touches new pages
    return [((rows, context), time_tree(backend, sequences[context], rows)) for rows, context in _STEPS * _REPEATS]


def _fit_rates(backend_name: str, works: dict[Probe, Workload], seconds: dict[_Case, float], bandwidth: float) -> Rates:
    def rates_of(constants: list[float]) -> Rates:
        return Rates(*constants)._replace(overlap=1 + constants[-1])

    def predict(constants: list[float]) -> list[float]:
        rates, traits = rates_of(constants), BACKEND_TRAITS[backend_name]
        return [step_cost(rates, traits, works[probe], n, n, context).seconds for probe, n, context in seconds]

    wide = sum(matrices.values for matrices in works[PROBES[0]].matrices) * 32 / seconds[PROBES[0], 32, 0]
    guess = Rates(bandwidth, wide, wide, wide / 4, wide / 4, wide / 50, 2e-6, 1.0)
    return rates_of(fit(predict, guess, list(seconds.values())))
