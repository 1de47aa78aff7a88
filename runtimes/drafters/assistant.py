"""Gemma 4's assistant, which keeps no cache. It attends to the target's, and passes only a state down the tree."""

from edgekit.runtimes.backends.contract import Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.backends.states import States
from edgekit.runtimes.drafters.contract import Node, TopK
from edgekit.runtimes.drafters.network import NetworkDrafter, SequenceState


class AssistantDrafter(NetworkDrafter):
    """Every row is a root on the target's sequence, so that all depths have the position of the tree's root."""

    needs_context = False

    def _first(self, sequence: Sequence, state: SequenceState, root: Node) -> list[TopK]:
        assert state.features
        return self._level(self.spec.levels[0], sequence, [root], (state.features.states, state.features.rows[-1:]))

    def _deeper(self, sequence: Sequence, state: SequenceState, nodes: list[Node]) -> list[TopK]:
        assert state.states
        rows = [state.places[node.parent] for node in nodes if node.parent]
        return self._level(self.spec.levels[-1], sequence, nodes, (state.states, rows))

    def _level(self, graph: str, sequence: Sequence, nodes: list[Node], reads: tuple[States, list[int]]) -> list[TopK]:
        state, count = self.state_of(sequence), len(nodes)
        assert state.states
        if count > sequence.tree_room:
            return []
        first = len(state.places)
        state.places.update(zip(nodes, range(first, first + count), strict=True))
        tokens, writes = [node.token for node in nodes], (state.states, first)
        sequence.keep([])  # CrossAttention must be given the kept tokens alone
        rankings = self._run(graph, Segment(sequence, tokens, [-1] * count, list(range(count)), None, reads, writes))
        sequence.keep([])  # these rows have no keys, so SWIFT's must not follow them
        return rankings

    def _check_graphs(self) -> None:
        super()._check_graphs()
        levels = [self._backend.graphs[name] for name in self.spec.levels]
        if not all(level.input_width and level.outputs for level in levels):
            raise ValueError("its levels must read a state, and put one out")
