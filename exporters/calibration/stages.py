"""A model as a series of stages, each of which torch runs with only its own weights in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.torch_graph import run_graph
from edgekit.runtimes.ir import graph as names
from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.cache_kinds import Cache
from edgekit.runtimes.ir.graph import TARGET, Call, Graph, mapped_weights
from edgekit.runtimes.ir.operations.definition import Tensor

_LEAST_ROWS = 384


@dataclass(frozen=True)
class Stage:
    """One block of the target, with the graph of its calls and the names of its weights."""

    block: Block
    graph: Graph
    weights: tuple[str, ...]
    lends: tuple[str, ...]
    """Its other values that later stages read: shared keys and values, or per-layer inputs."""
    carries: tuple[str, ...]
    """What it and the stages before have lent, and later ones still read."""

    @cached_property
    def matmuls(self) -> list[Call]:
        """The matmul of each of the block's matrices, in their order."""
        return [call for name in self.block.matrices for call in self.graph.calls if name in call.inputs]

    @property
    def name(self) -> str:
        return self.block.writer.removesuffix(".weight")

    @cached_property
    def keys(self) -> Cache | None:
        """The key cache, or None if the block writes none."""
        return next(iter(self.graph.written_caches), None)


class Stream(NamedTuple):
    """The residual stream with the lent values that travel beside it. Where there are none, it is a bare tensor."""

    residual: Tensor
    lent: dict[str, Tensor]

    @classmethod
    def of(cls, stream: "Stream | Tensor") -> "Stream":
        return stream if isinstance(stream, cls) else cls(stream, {})


def bias_of(matrix: str) -> str:
    return matrix.removesuffix(".weight") + ".bias"


@dataclass(frozen=True)
class Batch:
    """Packed passages, each of which attends only to itself."""

    tokens: Tensor
    positions: Tensor

    def inputs(self) -> dict[str, Tensor]:
        rows = torch.arange(len(self.tokens), device=self.tokens.device)
        visible = (rows <= rows[:, None]) & (rows >= (rows - self.positions)[:, None])
        inputs = {names.TOKENS: self.tokens, names.VISIBLE: visible, names.SELECTED: slice(None)}
        return inputs | {names.POSITIONS: self.positions, names.KEY_POSITIONS: self.positions}


def batches_of(passages: list[list[int]], device: object) -> Iterator[Batch]:
    tokens: list[int] = []
    positions: list[int] = []
    for count, passage in enumerate(passages, 1):
        tokens += passage
        positions += range(len(passage))
        if len(tokens) >= _LEAST_ROWS or count == len(passages):
            yield Batch(torch.tensor(tokens, device=device), torch.tensor(positions, device=device))
            tokens, positions = [], []


def first_batches(batches: list[Batch], tokens: int) -> list[Batch]:
    """The leading batches whose total comes nearest to that many tokens."""
    totals = torch.tensor([len(batch.tokens) for batch in batches]).cumsum(0)
    return batches[: int((totals - tokens).abs().argmin()) + 1]


class Network:
    def __init__(self, model: Model, device: object) -> None:
        self.model, self.device = model, device
        self.stages = list(self._stages(model.graphs[TARGET]))
        self.embedding, *self.sublayers, self.head = self.stages

    def _stages(self, graph: Graph) -> Iterator[Stage]:
        blocks, carried = self.model.blocks, list[str]()
        last_reader = {name: block for block in blocks for call in graph.calls_of(block) for name in call.inputs}
        for block in blocks:
            calls, lent = graph.calls_of(block), graph.lent_by(block)
            read = dict.fromkeys(name for call in calls for name in call.inputs)
            states = tuple(cache for cache in graph.recurrent if cache.name in read)
            carried = [name for name in (*carried, *lent) if last_reader[name] is not block]
            own = replace(graph, calls=calls, blocks=(), recurrent=states)
            yield Stage(block, own, tuple(filter(self.model.weights.__contains__, read)), tuple(lent), tuple(carried))

    def load(self, stage: Stage) -> dict[str, Tensor]:
        return {name: self.loaded(name, self.model.weights[name]) for name in stage.weights}

    def loaded(self, name: str, weight: LazyWeight) -> Tensor | LazyWeight:
        """A weight as `run_stage` takes it. A mapped table stays lazy."""
        return weight if name in mapped_weights(self.model.graphs) else self.tensor(weight.whole())

    def tensor(self, array: object) -> Tensor:
        return torch.tensor(array, device=self.device)

    def values(self, batches: list[Batch], stages: list[Stage]) -> list[Tensor]:
        """Runs these stages in turn, from the embedding, and returns the last one's output for each batch."""
        streams = [None] * len(batches)
        for stage in stages:
            streams = advance_streams(stage, self.load(stage), batches, streams)
        return streams


def run_stage(stage: Stage, weights: Mapping[str, Tensor], batch: Batch, stream: Tensor) -> dict[str, Tensor]:
    """Runs a stage, and returns every value by name. The embedding's `stream` is None.

    The block's output is the next stage's `stream`, and so is a Stream if the stage carries lent values.
    """
    residual, lent = Stream.of(stream)
    entering = {} if residual is None else {stage.block.input: residual}
    values = run_graph(stage.graph, weights, batch.inputs() | lent | entering)
    if stage.carries:
        values[stage.block.output] = Stream(values[stage.block.output], {name: values[name] for name in stage.carries})
    return values


def advance_streams(
    stage: Stage, weights: Mapping[str, Tensor], batches: list[Batch], streams: list[Tensor]
) -> list[Tensor]:
    return [run_stage(stage, weights, *pair)[stage.block.output] for pair in zip(batches, streams, strict=True)]
