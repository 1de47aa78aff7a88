"""Top-k and sampling on the GPU, and logits that are copied to the host only when asked for."""

import numpy as np

from edgekit.runtimes.backends.cuda.arena import Arena
from edgekit.runtimes.backends.cuda.arguments import MAX_SELECTED, RankArguments, SampleArguments
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.kernels import RANK, SAMPLE, Kernels, blocks_for, threads_for
from edgekit.runtimes.backends.cuda.step import Step
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.sampling.scores import CANDIDATES

_PER_THREAD = 16
_SLICE_BYTES = 8 * CANDIDATES + 8


class DeviceLogits:
    def __init__(self, device: Device, address: int, vocabulary: int) -> None:
        self._device, self.address, self._vocabulary = device, address, vocabulary

    def __getitem__(self, rows: slice) -> Array:
        logits = np.empty((rows.stop - rows.start, self._vocabulary), np.float32)
        with self._device as device:
            return device.download(self.address + 4 * rows.start * self._vocabulary, logits)


class DeviceSampler:
    def __init__(self, arena: Arena, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._threads = threads_for(blocks_for(vocabulary, _PER_THREAD))
        self._rank_threads = min(self._threads, 256)
        self._slice_count = blocks_for(vocabulary, _PER_THREAD * self._rank_threads)
        self._slices = arena.share(MAX_SELECTED * self._slice_count * _SLICE_BYTES, "slices")
        self._arrivals = arena.share(MAX_SELECTED * 4, "arrivals")
        self._penalised = arena.share(MAX_SELECTED * vocabulary * 4, "penalised")

    def launches(self, kernels: Kernels, step: Step, logits: int, rows: int) -> list[Launch]:
        inputs, scratch = (step.table.address, logits), (self._slices.address, self._arrivals.address)
        rank = RankArguments(*inputs, *scratch, step.candidates, step.probs, self._vocabulary)
        sample = SampleArguments(*inputs, self._penalised.address, step.chosen, self._vocabulary)
        return [
            Launch(kernels.get(RANK), (rows, self._slice_count, 1), self._rank_threads, rank),
            Launch(kernels.get(SAMPLE), (rows, 1, 1), self._threads, sample),
        ]
