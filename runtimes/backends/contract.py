"""The interface that every backend implements, and the input checks that they share."""

import ctypes
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from edgekit.errors import BackendError, InputError
from edgekit.profiles.host import processor_name
from edgekit.runtimes.backends.eviction import probes_of
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.backends.placement import Placement
from edgekit.runtimes.backends.states import HostStates, States
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.cache_kinds import BLOCK
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, Graph
from edgekit.runtimes.sampling.scores import Draw, Scores


class NoDeviceError(BackendError):
    """The machine lacks a backend's kind of hardware, which `auto` does not remark on."""


class UnpreparedError(BackendError):
    """A backend needs engines that it was told not to build."""


class SetupError(BackendError):
    """A fault in the machine's software, with the shell command that fixes it."""

    def __init__(self, cause: str, command: str) -> None:
        super().__init__(cause, command)
        self.cause, self.command = cause, command

    def __str__(self) -> str:
        return f"{self.cause} Run `{self.command}`."


class NotInstalledError(SetupError):
    """A backend's library is absent."""


@dataclass(frozen=True)
class BackendOptions:
    context: int
    threads: int
    spill_folder: Path | None = None
    """A folder for a memory-mapped file of the repacked weights, to use in place of anonymous memory."""
    memory_limit: int | None = None
    gpu: int | None = None
    builds_engines: bool = True
    offload: str | int = "none"


class Room(NamedTuple):
    """The memory left over once the model and one KV cache are loaded."""

    spare_bytes: int | None = None
    """None where no limit is known."""
    sequence_bytes: int = 0
    is_on_host: bool = True


class Segment(NamedTuple):
    """One sequence's new tokens, a row each. A row follows its parent, and attends to kept tokens and its ancestors."""

    sequence: Sequence
    tokens: list[int]
    parents: list[int]
    """Each row's parent, as an index into all provisional rows, these included; -1 follows the kept tokens."""
    selected: list[int]
    """The rows that need logits, as indices into `tokens`."""
    draw: Draw | None = None
    reads: tuple[States, list[int]] | None = None
    """The hidden states or the pictures that the graph reads, and the row of them for each token."""
    writes: tuple[States, int] | None = None
    """The buffer for the graph's output hidden states, and the first row to write. If None they are dropped."""
    scores_all: bool = False
    """Whether an LM head in two stages, or with a shortlist, must score every token in full."""
    is_picture: bool = False
    """Whether its rows are all of one picture, which PictureAttention lets see each other."""
    is_probe: bool = False
    """Whether its attention weights are noted, for an eviction. It is then alone in its run."""
    skims: bool = False
    """Whether it is a draft that reads only the blocks that its sequence's `block_weights` choose. Alone too."""

    @classmethod
    def chain(
        cls,
        sequence: Sequence,
        tokens: list[int],
        selected: list[int],
        draw: Draw | None = None,
        scores_all: bool = False,
    ) -> "Segment":
        return cls(sequence, tokens, list(range(-1, len(tokens) - 1)), selected, draw, scores_all=scores_all)


class Backend(ABC):
    name: ClassVar[str]
    max_rows = 64
    max_selected: ClassVar[int] = 64
    """The most rows, and the most rows with logits, in one run over all its segments."""
    uses_gpu: ClassVar[bool] = False
    is_exact: ClassVar[bool] = True
    """Whether it is batch invariant: a row's logits depend, bit for bit, on its own history alone."""
    shares_passes: ClassVar[bool] = False
    """Whether it batches: one pass over the weights serves all of a run's segments."""
    survives_fork: ClassVar[bool] = False
    """Whether a forked child can use it, without the parent's threads or GPU context."""
    maps_weights: ClassVar[bool] = False
    """Whether it may read any weight from the bundle's file as it runs, and not only the mapped tables."""
    changes_caches: ClassVar[bool] = False
    """Whether it can quantize a KV cache, and hold one to a budget."""
    offloads: ClassVar[bool] = False
    """Whether it can leave a part of the model on the CPU."""
    rewrites_model: ClassVar[bool] = False
    """Whether its first use of a bundle writes graphs of its own, which can take minutes."""
    warm_up_runs: ClassVar[int] = 0
    """The runs that each input shape needs before it reaches full speed."""
    run_sizes: ClassVar[tuple[int, ...]] = (16,)
    """Row counts, all with logits, that exercise the kernels which a single row and a prefill do not."""
    row_divergence = 1.0
    """The most KL divergence of any one row from the stored logits, in nats. INT8 activations need this much."""
    placement = Placement()
    """What it has left on the CPU, beside a GPU."""
    is_debugging = False
    """Whether a debug mode is on. Timings then mean nothing, and are not saved."""
    skimmed_heads = 0
    """The width of a sequence's `block_weights`, or 0 if it cannot skim."""
    takes_trees = True
    """Whether it has tree attention. If not, the provisional rows of a graph with a KV cache must form a chain."""

    kernels: str
    """A description of the kernels, for people: an instruction set, or a library's version."""
    build: str
    """A fingerprint that changes whenever saved timings stop applying."""

    def __init__(self, bundle: Bundle, options: BackendOptions) -> None:
        if (bundle.kv or bundle.kv_budget) and not self.changes_caches:
            cache = f"an {bundle.kv} cache" if bundle.kv else "a cache within a budget"
            raise InputError(f"The {self.name} backend cannot keep {cache}. Only cpu and cuda can.")
        if refusal := self.refusal(bundle.graphs.values(), bundle.weights):
            raise BackendError(refusal)
        self.graphs = bundle.graphs
        self._mapped_file = bundle.weight_file if self.maps_weights or bundle.mapped_tables else None
        self.options = options
        if not self.survives_fork:
            _lost_at_fork.add(self)
        self.room = Room()
        self.device_name = processor_name()
        self.busy_seconds = 0.0
        """Time spent outside Python so far."""
        self.chores: list[Callable[[], object]] = []
        """Host work that can wait for the next run, where a GPU's own work hides it."""
        self.experts_read = 0
        """The experts that the last run chose, summed over its layers. It stays 0 on a backend that cannot tell."""

    @classmethod
    def unsupported(cls, graph: Graph, weights: Mapping[str, Any]) -> str | None:
        """Why it cannot run the graph, phrased to follow "The x backend". Reads only weights' shapes and formats."""
        return None

    @classmethod
    def refusal(cls, graphs: Iterable[Graph], weights: Mapping[str, Any]) -> str | None:
        """The first `unsupported` reason among these graphs, as a sentence."""
        reasons = filter(None, (cls.unsupported(graph, weights) for graph in graphs))
        return next((f"The {cls.name} backend {reason}." for reason in reasons), None)

    def run(self, graph: str, segments: list[Segment]) -> list[Scores]:
        """Runs all segments in one pass. Their rows stay provisional until `Sequence.keep`."""
        if self._mapped_file:
            self._mapped_file.check_unchanged()
        rows, selected, sequences, network = 0, 0, [], self.graphs[graph]
        if network.has_m_rope:
            segments = [_after_pictures(segment) for segment in segments]
        for segment in segments:
            rows += len(segment.tokens)
            selected += len(segment.selected)
            if rows > self.max_rows or selected > self.max_selected or segment.sequence in sequences:
                raise ValueError(
                    f"a run takes at most {self.max_rows} rows, {self.max_selected} of them selected, "
                    "and one segment for each sequence"
                )
            sequences.append(segment.sequence)
            if segment.reads or segment.writes or network.input_width or segment.sequence.graph is not network:
                _check_against(network, segment)
            if segment.skims and not (segment.sequence.block_weights and len(segments) == 1):
                raise ValueError("a segment that skims needs block weights, and a run of its own")
            for row in segment.selected:
                if not 0 <= row < len(segment.tokens) >= len(segment.selected):
                    raise ValueError(f"rows {segment.selected} cannot be selected among {len(segment.tokens)}")
            segment.sequence.append(segment.tokens, segment.parents, network.token_limit)
        recurrent = sequences if network.recurrent else ()
        for sequence in recurrent:
            sequence.is_sound = False
        scores = self._run(graph, segments)
        for sequence in recurrent:
            sequence.note_replayed()
        self._do_chores()
        return scores

    def _do_chores(self) -> None:
        while self.chores:
            self.chores.pop(0)()

    def extend(self, graph: str, sequence: Sequence, tokens: list[int], scores_all: bool = False) -> Array:
        """Runs and keeps any number of tokens, and returns a copy of the logits after each."""
        logits = np.empty((len(tokens), sequence.graph.vocabulary), np.float32)
        for start, chunk in self._chunks(sequence, tokens, self.max_selected):
            rows = list(range(len(chunk)))
            (scores,) = self.run(graph, [Segment.chain(sequence, chunk, rows, scores_all=scores_all)])
            logits[start : start + len(chunk)] = scores.logits
            sequence.keep(rows)
        return logits

    def prefill(self, sequence: Sequence, tokens: list[int]) -> None:
        """The same for the target, without logits."""
        for _, chunk in self._chunks(sequence, tokens, self.max_rows):
            self.run(TARGET, [Segment.chain(sequence, chunk, [])])
            sequence.keep(list(range(len(chunk))))

    def make_room(self, sequence: Sequence) -> int:
        """Evicts rows if the sequence's budget is used up, and returns how many tokens it can then keep."""
        if not sequence.budget_room and (free := sequence.capacity - len(sequence.tokens)):
            probes = (sequence.probes or probes_of(sequence.tokens))[-free:]
            sequence.keep([])
            self.run(TARGET, [Segment.chain(sequence, list(probes), [])._replace(is_probe=True)])
            sequence.evict(probes)
        return sequence.budget_room

    def _chunks(self, sequence: Sequence, tokens: list[int], most: int) -> Iterator[tuple[int, list[int]]]:
        start = 0
        while start < len(tokens):
            chunk = tokens[start : start + min(self.make_room(sequence) or most, most)]
            yield start, chunk
            start += len(chunk)

    def run_rows(self, graph: str, rows: Array) -> Generator[None, None, Array]:
        """Runs a vision graph on any number of rows. It yields wherever other work may come between."""
        raise BackendError(f"The {self.name} backend takes no pictures.")

    def new_sequence(self, graph: str, capacity: int | None = None) -> Sequence:
        """An empty KV cache, for the whole context unless a smaller capacity is asked for."""
        return self._new_sequence(graph, min(capacity or self.options.context, self.options.context))

    def new_states(self, rows: int, width: int) -> States:
        return HostStates(rows, width)

    def note_block_weights(self, sequence: Sequence) -> None:
        """Has the target's runs note where they attend, until the sequence is rewound."""
        if not sequence.block_weights:
            sequence.block_weights = self.new_states(sequence.capacity // BLOCK + 2, self.skimmed_heads)

    def tune(self) -> dict[str, str]:
        """Autotunes the choices that affect speed but never results, and returns the best for `use_tuning`."""
        return {}

    def use_tuning(self, tuning: dict[str, str]) -> None:  # noqa: B027
        """Applies what `tune` returned, ignoring unknown entries."""

    def check_kernels(self) -> None:  # noqa: B027
        """Raises a BackendError if a kernel that it would use disagrees with its reference implementation."""

    def compile_all(self) -> None:  # noqa: B027
        """Compiles and saves, ahead of time, all that a run would otherwise compile on first use."""

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _run(self, graph: str, segments: list[Segment]) -> list[Scores]:
        """Runs the forward pass. The segments' rows have already been appended to their sequences."""

    @abstractmethod
    def _new_sequence(self, graph: str, capacity: int) -> Sequence: ...

    @abstractmethod
    def measure_bandwidth(self) -> float:
        """Bytes per second that this backend can read from memory."""

    @abstractmethod
    def close(self) -> None: ...


def _keep_for_ever() -> None:
    """In a forked child, ONNX Runtime's destructor waits for threads that are gone, even as Python exits."""
    for backend in list(_lost_at_fork):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


_lost_at_fork: weakref.WeakSet[Backend] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_keep_for_ever)


def _after_pictures(segment: Segment) -> Segment:
    """A probe takes no shift, which a prefill does not yet know. So it is the same in a prompt and in an answer."""
    shifts = None if segment.reads or segment.is_probe else segment.sequence.after_pictures
    return segment._replace(reads=(shifts, [0] * len(segment.tokens))) if shifts else segment


def _check_against(graph: Graph, segment: Segment) -> None:
    count, (source, rows), (sink, first) = len(segment.tokens), segment.reads or (None, []), segment.writes or (None, 0)
    if segment.sequence.graph.layout != graph.layout or (segment.selected and not graph.vocabulary):
        raise ValueError("the segment is for another graph")
    has_rows = source and len(rows) == count > 0 and 0 <= min(rows) <= max(rows) < source.rows
    width = graph.input_width or graph.picture_width
    if (source or graph.input_width) and not (source and has_rows and source.width >= width):
        raise ValueError("the segment lacks states that the graph reads")
    if sink and not (sink.width >= graph.output_width and 0 <= first <= sink.rows - count):
        raise ValueError("the graph's outputs do not fit in the states")
