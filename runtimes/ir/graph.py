"""A network as a list of calls to operations, which docs/bundles.md describes."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, filterfalse
from typing import NamedTuple, TypeVar

import numpy as np

from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.cache_kinds import (
    BLOCK,
    KEYS,
    LOG_ROWS,
    RESIDUALS,
    RING_ROWS,
    VALUES,
    BudgetCache,
    Cache,
    RecurrentCache,
    WindowCache,
)
from edgekit.runtimes.ir.elements import Array, Element
from edgekit.runtimes.ir.lineage import ANCESTORS, LINEAGE
from edgekit.runtimes.ir.operations import OPERATIONS, SELF_ATTENTIONS
from edgekit.runtimes.ir.operations.definition import Operation
from edgekit.runtimes.ir.operations.experts import ROUTERS, expert_linear
from edgekit.runtimes.ir.operations.vision import FEATURES, PICTURES, VISIBLE_IN_PICTURES

TARGET = "target"
"""The name of the model's own graph, which verifies what the drafters' graphs propose."""
VISION = "vision."
ENCODER, PROJECTOR = f"{VISION}encoder", f"{VISION}projector"
"""The graphs that turn a picture's patches into features. They take only states, and keep no cache."""

TOKENS, POSITIONS, KEY_POSITIONS, VISIBLE, SELECTED = "tokens", "positions", "key_positions", "visible", "selected"
STATES = "states"
"""An input: for each row, hidden states that another run put out."""
INPUTS = (
    TOKENS,
    POSITIONS,
    KEY_POSITIONS,
    VISIBLE,
    SELECTED,
    STATES,
    ANCESTORS,
    LINEAGE,
    PICTURES,
    VISIBLE_IN_PICTURES,
)
LOGITS, NEW_STATES = "logits", "states.new"
ANY_TOKEN = 2**31 - 1

_CHECKPOINT_BYTES, _FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 128 << 20, 2, 6
_Weight = TypeVar("_Weight")


@dataclass(frozen=True)
class Call:
    """Inputs name graph inputs, caches, weights or earlier outputs. A quantized matrix is one input."""

    function: str
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, int | float] = field(default_factory=dict)

    @property
    def operation(self) -> Operation:
        return OPERATIONS[self.function]

    @property
    def is_self_attention(self) -> bool:
        return self.function in SELF_ATTENTIONS


class Experts(NamedTuple):
    """How many experts a matrix holds, and how many of them a row takes."""

    total: int
    chosen: int

    @property
    def active_share(self) -> float:
        return self.chosen / self.total


class StateOutput(NamedTuple):
    name: str
    width: int


@dataclass(frozen=True)
class Graph:
    calls: tuple[Call, ...]
    caches: tuple[Cache, ...]
    """Each layer's keys and then its values. Graphs with equal caches can share a sequence, and may leave some out."""
    vocabulary: int
    """Logits in a row, or 0 for a graph without any."""
    token_limit: int
    """Input tokens lie below this. A drafter takes more tokens than it scores."""
    outputs: tuple[StateOutput, ...] = ()
    """Hidden states that are put out for every row, side by side."""
    blocks: tuple[Block, ...] = ()
    """A target's embedding, sublayers and head, which between them hold all its calls. A drafter records none."""
    recurrent: tuple[RecurrentCache, ...] = ()
    """Graphs that share a sequence must each use all of these, since any run replays the log."""
    picture_features: int = field(default=0, repr=False)
    """The features that it takes for each row of a picture."""

    @property
    def version(self) -> int:
        """The oldest `edgekit` opset that has all its operations."""
        return max(call.operation.version for call in self.calls)

    @cached_property
    def input_width(self) -> int:
        columns = (call.attributes for call in self.calls if call.function == "Columns")
        return int(max((span["start"] + span["width"] for span in columns), default=0))

    @cached_property
    def picture_width(self) -> int:
        """The columns of its input PICTURES, or 0 if it takes none."""
        return self.picture_features + FEATURES if any(PICTURES in call.inputs for call in self.calls) else 0

    @cached_property
    def has_m_rope(self) -> bool:
        return any(call.function == "MRope" for call in self.calls)

    @cached_property
    def has_picture_attention(self) -> bool:
        return any(call.function == "PictureAttention" for call in self.calls)

    @cached_property
    def output_width(self) -> int:
        return sum(output.width for output in self.outputs)

    @cached_property
    def matmuls(self) -> list[Call]:
        return [call for call in self.calls if call.operation.cost.multiplies_matrix]

    @property
    def matrices(self) -> list[str]:
        """The weights that it multiplies by. Every run reads them whole, but for `expert_matrices`."""
        return list(dict.fromkeys(call.inputs[1] for call in self.matmuls))

    @cached_property
    def expert_matrices(self) -> dict[str, Experts]:
        routed = ((call.inputs[1], call.attributes) for call in self.calls if call.function == expert_linear.name)
        return {name: Experts(int(sizes["experts"]), int(sizes["count"])) for name, sizes in routed}

    @cached_property
    def router_matrices(self) -> set[str]:
        """Those whose products choose experts, with or without a bias."""
        logits = {call.inputs[0] for call in self.calls if call.function in ROUTERS}
        logits |= {call.inputs[0] for call in self.calls if call.function == "Add" and call.output in logits}
        return {call.inputs[1] for call in self.matmuls if call.output in logits}

    @property
    def head_calls(self) -> tuple[Call, ...]:
        """The LM head and all that follows it. It is the last matmul, or the first of two that add to the logits."""
        if not self.vocabulary or not self.matmuls:
            return ()
        is_sum = self.calls[-1].inputs[1:] == (self.matmuls[-1].output,) and len(self.matmuls) > 1
        return self.calls[self.calls.index(self.matmuls[-1 - is_sum]) :]

    @property
    def shortlists(self) -> dict[str, str]:
        """The tokens of each Shortlist, by the value that it takes."""
        return {call.inputs[0]: call.inputs[1] for call in self.calls if call.function == "Shortlist"}

    def calls_of(self, block: Block) -> tuple[Call, ...]:
        return self.calls[self._ends[block.input] : self._ends[block.output]]

    def without(self, dropped: Collection[Block]) -> "Graph":
        """A copy with these sublayers skipped. It keeps the whole KV cache's layout, and so can share it."""
        calls: list[Call] = []
        blocks: list[Block] = []
        for block in filterfalse(set(dropped).__contains__, self.blocks):
            stream = blocks[-1].output if blocks else block.input
            for call in self.calls_of(block):
                calls.append(replace(call, inputs=tuple(stream if x == block.input else x for x in call.inputs)))
            blocks.append(replace(block, input=stream))
        used = {name for call in calls for name in call.inputs}
        recurrent = tuple(cache for cache in self.recurrent if cache.name in used)
        return replace(self, calls=tuple(calls), blocks=tuple(blocks), outputs=(), recurrent=recurrent)

    def renamed(self, names: Mapping[str, str]) -> "Graph":
        """A copy in which these values have other names."""

        def new(name: str) -> str:
            return names.get(name, name)

        calls = (replace(call, inputs=tuple(map(new, call.inputs)), output=new(call.output)) for call in self.calls)
        blocks = (replace(block, input=new(block.input), output=new(block.output)) for block in self.blocks)
        outputs = (StateOutput(new(name), width) for name, width in self.outputs)
        return replace(self, calls=tuple(calls), blocks=tuple(blocks), outputs=tuple(outputs))

    def text_only(self) -> "Graph":
        """A copy that takes no pictures, and gives the same for text."""
        calls = []
        for call in self.calls:
            if call.function == "MRope":
                call = Call("Rotary", call.inputs[:3], call.output)
            if call.function == "PictureAttention":
                call = replace(call, function="Attention", inputs=(*call.inputs[:-1], VISIBLE))
            calls += [call] * (call.function != "AddPicture")
        names: dict[str, str] = {}
        for call in (call for call in reversed(self.calls) if call.function == "AddPicture"):
            names[call.inputs[0]] = names.get(call.output, call.output)
        return replace(self, calls=tuple(calls), picture_features=0).renamed(names)

    def lent_by(self, block: Block) -> list[str]:
        """The block's other values that later blocks read: shared keys and values, or per-layer inputs."""
        later = {name for call in self.calls[self._ends[block.output] :] for name in call.inputs}
        return [call.output for call in self.calls_of(block)[:-1] if call.output in later]

    @cached_property
    def written_caches(self) -> list[Cache]:
        written = {call.inputs[1] for call in self.calls if call.function == "CacheWrite"}
        return [cache for cache in self.caches if cache.name in written]

    @cached_property
    def mapped_tables(self) -> dict[str, str]:
        """The table of each MappedEmbed, by its output. The host looks up their rows."""
        return {call.output: call.inputs[1] for call in self.calls if call.function == "MappedEmbed"}

    @cached_property
    def layout(self) -> tuple[Cache | RecurrentCache, ...]:
        """Graphs can share a sequence if this is equal."""
        return *self.caches, *self.recurrent

    @cached_property
    def ring(self) -> WindowCache | None:
        """Any of its rings, which all have the same window."""
        return next((cache for cache in self.caches if isinstance(cache, WindowCache)), None)

    @cached_property
    def budgeted(self) -> BudgetCache | None:
        """Any of its caches with a budget, which is the same for all."""
        return next((cache for cache in self.caches if isinstance(cache, BudgetCache)), None)

    @cached_property
    def budgeted_heads(self) -> dict[str, range]:
        """Numbers the heads that evict rows, by the name of a layer's keys and by that of its values."""
        layers = [c for c in self.caches if isinstance(c, BudgetCache) and c.name.endswith(KEYS)]
        ends = accumulate(keys.heads for keys in layers)
        heads = {keys.name: range(end - keys.heads, end) for keys, end in zip(layers, ends, strict=True)}
        return heads | {name.removesuffix(KEYS) + VALUES: own for name, own in heads.items()}

    @cached_property
    def importance_shape(self) -> tuple[int, int]:
        """Those heads, and the rows of each."""
        return (max(h.stop for h in self.budgeted_heads.values()), self.budgeted.budget) if self.budgeted else (0, 0)

    @cached_property
    def tree_rows(self) -> int:
        """The most provisional rows that its caches can take back."""
        return LOG_ROWS if self.recurrent else RING_ROWS if self.ring else ANY_TOKEN

    @cached_property
    def state_bytes(self) -> int:
        return sum(cache.state_bytes for cache in self.recurrent)

    @cached_property
    def record_bytes(self) -> int:
        return sum(cache.record_bytes for cache in self.recurrent)

    def cache_bytes(self, length: int) -> int:
        """The size of the caches of a text of this length, which is about what a step reads of them."""
        return self.state_bytes + sum([count * cache.bytes_at(length) for cache, count in self._like_caches])

    def checkpoints(self, context: int) -> tuple[int, int]:
        """How many checkpoints a sequence keeps, and the most bytes in each. Caches that can truncate need none."""
        if not self.recurrent and not (self.ring and context > self.ring.ring_slots):
            return 0, 0
        size = self.state_bytes + LOG_ROWS * self.record_bytes
        size += sum(cache.bytes_at(context) for cache in self.caches if cache.ring_slots)
        return min(max(_CHECKPOINT_BYTES // size, _FEWEST_CHECKPOINTS), _MOST_CHECKPOINTS), size

    def sequence_bytes(self, context: int) -> int:
        """All the memory of a sequence: its caches, its log and its checkpoints."""
        return self.cache_bytes(context) + LOG_ROWS * self.record_bytes + math.prod(self.checkpoints(context))

    def with_rings(self) -> "Graph":
        """A copy in which the caches that only sliding windows read are rings, of the widest such window."""
        written = {call.output: call.inputs[1] for call in self.calls if call.function == "CacheWrite"}
        layers = [call for call in self.calls if call.is_self_attention]
        reads = [(written[name], int(call.attributes["window"])) for call in layers for name in call.inputs[1:3]]
        sliding = {name for name, _ in reads} - {name for name, window in reads if not window}
        window = max((window for name, window in reads if name in sliding), default=0)
        rings = {
            name: WindowCache(name, c.heads, c.head_size, c.element, window)
            for c in self.caches
            if (name := c.name) in sliding
        }
        return replace(self, caches=tuple(rings.get(cache.name, cache) for cache in self.caches))

    def with_caches(self, element: Element) -> "Graph":
        return replace(self, caches=tuple(replace(cache, element=element) for cache in self.caches))

    def with_budget(self, budget: int) -> "Graph":
        """A copy in which the caches of every position keep at most so many."""
        caches = (
            c if c.ring_slots else BudgetCache(c.name, c.heads, c.head_size, c.element, budget) for c in self.caches
        )
        return replace(self, caches=tuple(caches))

    def with_residuals(self) -> "Graph":
        """A copy with RESIDUALS, unless its own rings are too short for those to join them."""
        if (window := self.ring.window if self.ring else BLOCK) < BLOCK:
            return self
        keys = (cache for cache in self.caches if cache.name.endswith(KEYS))
        rings = (WindowCache(c.name + RESIDUALS, c.heads, c.head_size, c.element, window) for c in keys)
        return replace(self, caches=(*self.caches, *rings))

    @cached_property
    def _like_caches(self) -> list[tuple[Cache, int]]:
        """Each shape of cache with its count, so that a round's statistics need not visit every layer."""
        return list(Counter(replace(cache, name="") for cache in self.caches).items())

    @cached_property
    def _ends(self) -> dict[str, int]:
        return {TOKENS: 0} | {call.output: index for index, call in enumerate(self.calls, 1)}


def only_used(weights: dict[str, _Weight], graphs: dict[str, Graph]) -> dict[str, _Weight]:
    used = {name for graph in graphs.values() for call in graph.calls for name in call.inputs}
    return {name: weight for name, weight in weights.items() if name in used}


def mapped_weights(graphs: dict[str, Graph]) -> set[str]:
    """The weights that are only ever read a few rows at a time, and so stay in their file."""
    return {name for graph in graphs.values() for name in graph.mapped_tables.values()}


def path_to(row: int, parents: list[int]) -> list[int]:
    """A tree's rows from its root down to this one."""
    path = [row]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]


def graph_inputs(kept: int, tokens: list[int], parents: list[int], selected: list[int]) -> dict[str, Array]:
    """All inputs but the caches. `parents` is the tree that follows `kept` tokens, and `tokens` are its last rows."""
    ancestors = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent >= 0:
            ancestors[row] |= ancestors[parent]
    positions = np.concatenate([np.arange(kept), kept + ancestors.sum(axis=1) - 1])
    return {
        TOKENS: np.array(tokens, np.int64),
        POSITIONS: positions[-len(tokens) :],
        KEY_POSITIONS: positions,
        VISIBLE: np.hstack([np.ones((len(tokens), kept), bool), ancestors[-len(tokens) :]]),
        SELECTED: np.array(selected, np.int64),
    }
