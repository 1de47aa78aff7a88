"""A smaller model as the drafter. It runs once for each level of the tree, and attends to the nodes above."""

from edgekit.runtimes.backends.contract import Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.drafters.contract import Node, TopK
from edgekit.runtimes.drafters.network import NetworkDrafter, SequenceState


class ModelDrafter(NetworkDrafter):
    def _first(self, sequence: Sequence, state: SequenceState, root: Node) -> list[TopK]:
        state.places[root] = -1
        return self._take_in(state, wants_logits=True)

    def _deeper(self, sequence: Sequence, state: SequenceState, nodes: list[Node]) -> list[TopK]:
        cache = state.cache or sequence
        first = len(cache.provisional)
        parents = [state.places[node.parent] if node.parent else -1 for node in nodes]
        if first + len(nodes) > cache.tree_room or max(parents) >= first:  # an assistant drops the target's rows
            return []
        state.places.update(zip(nodes, range(first, first + len(nodes)), strict=True))
        segment = Segment(cache, [node.token for node in nodes], parents, list(range(len(nodes))))
        if state.states:
            base = state.root_row + 1
            reads = state.states, [base + parent for parent in parents]
            segment = segment._replace(reads=reads, writes=(state.states, base + first))
        return self._run(self.spec.levels[0], segment)
