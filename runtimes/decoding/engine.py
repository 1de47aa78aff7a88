"""The one decode loop. Plain decoding is a tree of one node, and a prefill chunk is a round without a tree."""

from time import perf_counter
from weakref import WeakKeyDictionary

from edgekit.runtimes.backends.contract import Backend, Scores, Segment, Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import TARGET
from edgekit.runtimes.decoding.planner import Planner
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.tree import build_tree, calibrate
from edgekit.runtimes.drafters.contract import Node, common_length, recent_tokens


class Engine:
    def __init__(self, bundle: Bundle, backend: Backend, planner: Planner) -> None:
        self._backend = backend
        self._planner = planner
        self._weight_bytes = bundle.step_bytes(0)
        self._bytes_per_token = bundle.target.cache_bytes_per_token
        self._main_sequence = backend.new_sequence(TARGET)
        self._sequences: WeakKeyDictionary[Request, Sequence] = WeakKeyDictionary()

    def step(self, requests: list[Request]) -> None:
        """Advances each of these unfinished requests by a prefill chunk or a round, in one pass over the weights."""
        start, busy_before = perf_counter(), self._backend.busy_seconds
        rows = self._backend.max_rows // len(requests)
        plans = [self._plan(request, rows) for request in requests]
        all_scores = self._backend.run(TARGET, [segment for segment, _ in plans])
        verify_seconds = self._backend.busy_seconds - busy_before
        decoding = [request.stats.generated_tokens > 0 for request in requests]
        for request, (segment, nodes), scores in zip(requests, plans, all_scores, strict=True):
            self._commit(request, segment, nodes, scores)

        seconds = perf_counter() - start
        if decoding == [True]:
            self._planner.observe(len(nodes), len(segment.sequence.tokens), verify_seconds, seconds - verify_seconds)
        seconds = perf_counter() - start
        for request, is_decoding in zip(requests, decoding, strict=True):
            if is_decoding:
                request.stats.decode_seconds += seconds
                request.stats.host_seconds += seconds - (self._backend.busy_seconds - busy_before)
            else:
                request.stats.time_to_first_token += seconds

    def free_sequence(self) -> Sequence:
        """The cache made at load, or a temporary one if an unfinished request holds that."""
        for request, sequence in list(self._sequences.items()):
            if request.finish_reason:
                del self._sequences[request]
            elif sequence is self._main_sequence:
                return self._backend.new_sequence(TARGET)
        return self._main_sequence

    def _admit(self, request: Request) -> Sequence:
        sequence = self._sequences[request] = self.free_sequence()
        # The last token is always run again, for its logits.
        sequence.truncate(common_length(sequence.tokens, request.tokens[:-1]) if request.uses_cache else 0)
        request.stats.cached_tokens = len(sequence.tokens)
        for drafter in request.drafters:
            drafter.begin(sequence, request.tokens)
        return sequence

    def _plan(self, request: Request, rows: int) -> tuple[Segment, list[Node]]:
        sequence = self._sequences.get(request) or self._admit(request)
        tokens, cached = request.tokens, len(sequence.tokens)
        if len(tokens) - cached > rows:
            return Segment.chain(sequence, tokens[cached : cached + rows], []), []
        root = Node(recent_tokens(tokens))
        if not request.stats.generated_tokens:
            return Segment.chain(sequence, tokens[cached:], [len(tokens) - cached - 1]), [root]
        costs = self._planner.costs(cached)[: min(rows, sequence.capacity - cached)]
        nodes = build_tree(root, request.drafters, sequence, costs, depth=request.limit - len(tokens) - 1)
        parents = [node.parent.row if node.parent else -1 for node in nodes]
        return Segment(sequence, [node.token for node in nodes], parents, list(range(len(nodes)))), nodes

    def _commit(self, request: Request, segment: Segment, nodes: list[Node], scores: Scores) -> None:
        sequence, stats = segment.sequence, request.stats
        prompt_rows = len(segment.tokens) - len(nodes)
        kept = list(range(prompt_rows))
        if nodes:
            outcome = request.accept(nodes, scores)
            kept += [prompt_rows + node.row for node in outcome.path]
            calibrate(outcome)
            for drafter in request.drafters:
                drafter.observe(sequence, outcome)
            if stats.generated_tokens > 1:
                stats.rounds += 1
                stats.plain_rounds += len(nodes) == 1
                stats.drafted_tokens += len(nodes) - 1
                stats.accepted_tokens += len(outcome.path) - 1
                stats.bytes_read += self._weight_bytes + len(sequence.tokens) * self._bytes_per_token
        sequence.keep(kept)
        if request.finish_reason and not request.uses_cache:
            sequence.truncate(0)
