"""Runs a decoder that Optimum has exported. It takes no mask for a tree, so drafts are chains."""

import numpy as np

from edgekit.errors import BackendError
from edgekit.runtimes.backends.checkpoints import Extent
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.backends.ort_cpu import OrtCpuBackend
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import GRAPH_SUFFIX
from edgekit.runtimes.bundle.onnx_reader import parse_model
from edgekit.runtimes.bundle.wrapped import HAS_PAST, MASK, POSITIONS, TOKENS, Past, read_pasts
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import LOGITS, TARGET, Graph
from edgekit.runtimes.sampling.scores import Scores, rank


class WrappedSequence(Sequence):
    """The model's last `present` outputs, which are cut to length when fed back as its past keys and values."""

    def __init__(self, graph: Graph, capacity: int, pasts: list[Past]) -> None:
        super().__init__(graph, capacity)
        self._pasts = pasts
        self._write(Extent(), None)

    def first_slots(self, length: int) -> list[Array]:
        pairs = zip(self._pasts, self.presents, strict=True)
        return [np.ascontiguousarray(rows[(slice(None),) * past.axis + (slice(length),)]) for past, rows in pairs]

    def _move(self, path: list[int]) -> None:
        raise ValueError("a wrapped model's rows form a chain")

    def _read(self, extent: Extent) -> list[Array]:
        return self.first_slots(extent.slots)  # a snapshot needs no copy, since nothing writes to these arrays

    def _write(self, extent: Extent, saved: list[Array] | None) -> None:
        blanks = (np.zeros(past.shape(extent.slots), past.element.dtype) for past in self._pasts)
        self.presents: list[Array] = saved or list(blanks)


class WrappedBackend(OrtCpuBackend):
    takes_trees = False

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        super().__init__(bundle, options)
        model = parse_model(bundle.folder / (TARGET + GRAPH_SUFFIX))
        self._pasts, self._inputs = read_pasts(model), {value.name for value in model.graph.input}

    def _new_sequence(self, graph: str, capacity: int) -> Sequence:
        return WrappedSequence(self.graphs[graph], capacity, self._pasts)

    def _run_segment(self, graph: str, segment: Segment) -> Scores:
        sequence = segment.sequence
        assert isinstance(sequence, WrappedSequence)
        if sequence.parents != list(range(-1, len(sequence.parents) - 1)):
            raise ValueError("a wrapped model's rows form a chain")
        end = len(sequence.tokens) + len(sequence.provisional)
        start = end - len(segment.tokens)
        known = {
            TOKENS: np.array([segment.tokens], np.int64),
            MASK: np.ones((1, end), np.int64),
            POSITIONS: np.arange(start, end, dtype=np.int64)[None],
            HAS_PAST: np.array([start > 0]),
        }
        inputs = {name: value for name, value in known.items() if name in self._inputs}
        inputs |= zip((past.name for past in self._pasts), sequence.first_slots(start), strict=True)
        logits, *presents = self._call(graph, [LOGITS, *(past.present for past in self._pasts)], inputs)
        shapes = [(1, len(segment.tokens), sequence.graph.vocabulary), *(past.shape(end) for past in self._pasts)]
        if [array.shape for array in (logits, *presents)] != shapes:
            raise BackendError("The wrapped model does not put out logits and a cache for every token.")
        sequence.presents = presents
        return rank(logits[0, segment.selected].astype(np.float32, copy=False))
