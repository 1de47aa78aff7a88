"""DSpark and DFlash2: DFlash's block, and then a head that corrects each depth's logits for the token before."""

from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.drafters.contract import Node, TopK
from edgekit.runtimes.drafters.cost_benefit import CostModel
from edgekit.runtimes.drafters.dflash import DFlashDrafter
from edgekit.runtimes.drafters.network import SequenceState


class DSparkDrafter(DFlashDrafter):
    """The block leaves its hidden states on the device, and the head scores each node from its depth's row."""

    def __init__(self, bundle: Bundle, backend: Backend, spec: DraftSpec, planner: CostModel) -> None:
        if not spec.block:
            raise ValueError("it has no block")
        (self._head,), self._block = spec.levels, spec.block
        self._block_seconds = planner.predict(bundle.step_bytes(self._block) / bundle.step_bytes())
        super().__init__(bundle, backend, spec, planner)
        self._no_cache = backend.new_sequence(self._head, backend.max_selected)

    def _predicted_seconds(self, run: float, row: float) -> tuple[float, float, float]:
        return super()._predicted_seconds(*self._block_seconds)[0] + run, run, 0

    def _first(self, sequence: Sequence, state: SequenceState, root: Node) -> list[TopK]:
        if not (block := self._next_block(state, root)) or not state.states:
            return []
        self._run(self._block, block._replace(selected=[], writes=(state.states, 0)))
        return self._deeper(sequence, state, [root])

    def _deeper(self, sequence: Sequence, state: SequenceState, nodes: list[Node]) -> list[TopK]:
        assert state.states
        self._no_cache.keep([])
        tokens, reads = [node.token for node in nodes], (state.states, [self._selected[node.depth] for node in nodes])
        segment = Segment(self._no_cache, tokens, [-1] * len(nodes), list(range(len(nodes))), reads=reads)
        return self._run(self._head, segment)
