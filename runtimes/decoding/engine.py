"""The one decode loop. Plain decoding is a tree of one node, and a prefill chunk is a round without a tree."""

import weakref
from collections.abc import Callable
from time import perf_counter

from edgekit.runtimes.backends.contract import Backend, Scores, Segment, Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import TARGET
from edgekit.runtimes.decoding.planner import Planner
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.tree import build_tree, calibrate
from edgekit.runtimes.drafters.contract import Node, common_length, recent_tokens
from edgekit.runtimes.drafters.features import Features


class Engine:
    def __init__(self, bundle: Bundle, backend: Backend, planner: Planner) -> None:
        self._backend = backend
        self._planner = planner
        self._weight_bytes = bundle.step_bytes()
        self._bytes_per_token = bundle.target.cache_bytes_per_token
        self._main_sequence = backend.new_sequence(TARGET)
        self._main_features = Features(backend) if bundle.target.outputs else None
        self._main_holder: Callable[[], Request | None] = lambda: None

    def step(self, requests: list[Request]) -> None:
        """Advances each of these unfinished requests by a prefill chunk or a round, in one pass over the weights.

        Each pass empties the processor's caches, so the Python on this path runs cold and is kept plain.
        """
        backend = self._backend
        start, busy_before = perf_counter(), backend.busy_seconds
        segments, trees = [], []
        for request in requests:
            segment, nodes = self._plan(request, len(requests))
            planned = perf_counter()
            segments.append(self._with_features(request, segment) if request.features else segment)
            trees.append(nodes)
        # Network drafters keep their own accounts, so the planner must not charge their time to the tree's nodes.
        network_seconds = perf_counter() - planned
        for drafter in request.drafters:
            network_seconds += drafter.round_seconds
        busy_drafting, length = backend.busy_seconds, len(request.tokens)
        scores = backend.run(TARGET, segments)
        verify_seconds = backend.busy_seconds - busy_drafting
        for index, request in enumerate(requests):
            self._commit(request, segments[index], trees[index], scores[index])

        seconds = perf_counter() - start
        if len(requests) == 1 and request.stats.rounds:
            other_seconds = seconds - verify_seconds - network_seconds
            self._planner.observe(len(nodes), len(request.tokens), verify_seconds, other_seconds)
            self._planner.observe_rate(len(request.tokens) - length, seconds)
        for request in requests:
            stats = request.stats
            if stats.rounds:
                stats.decode_seconds += seconds
                stats.host_seconds += seconds - (backend.busy_seconds - busy_before)
            else:
                stats.time_to_first_token += seconds

    def free_sequence(self) -> Sequence:
        """The cache made at load, or a temporary one if an unfinished request holds that."""
        holder = self._main_holder()
        is_held = holder and not holder.finish_reason and not holder.cancelled
        return self._backend.new_sequence(TARGET) if is_held else self._main_sequence

    def empty_sequence(self) -> Sequence:
        sequence = self.free_sequence()
        sequence.truncate(0)
        if sequence is self._main_sequence and self._main_features:
            self._main_features.resume_at(0)
        return sequence

    def _admit(self, request: Request) -> Sequence:
        sequence = request.sequence = self.free_sequence() if request.uses_cache else self._backend.new_sequence(TARGET)
        features = None
        if sequence is self._main_sequence:
            self._main_holder = weakref.ref(request)  # a stream that is dropped lets go of it
            features = self._main_features
        if any(drafter.reads_features for drafter in request.drafters):
            features = request.features = features or Features(self._backend)
        # The last token is always run again, for its logits. So is what a drafter has never had the features of.
        reused = common_length(sequence.tokens, request.tokens[:-1])
        reused = min([reused, *(drafter.reusable(sequence, request.tokens, features) for drafter in request.drafters)])
        sequence.truncate(reused)
        if features:
            features.resume_at(reused)
        request.stats.cached_tokens = reused
        for drafter in request.drafters:
            drafter.begin(sequence, request.tokens, request.sampling, request.features)
        return sequence

    def _plan(self, request: Request, sharers: int) -> tuple[Segment, list[Node]]:
        rows, tree_rows = self._backend.max_rows // sharers, self._backend.max_selected // sharers
        sequence = request.sequence or self._admit(request)
        tokens, cached = request.tokens, len(sequence.tokens)
        if len(tokens) - cached > rows:
            return Segment.chain(sequence, tokens[cached : cached + rows], []), []
        root, draw = Node(recent_tokens(tokens)), request.sampler.draw()
        if not request.stats.generated_tokens:
            return Segment.chain(sequence, tokens[cached:], [len(tokens) - cached - 1], draw), [root]
        costs = self._planner.costs(cached)[:tree_rows][: sequence.capacity - cached]
        depth = request.limit - len(tokens) - 1
        nodes = build_tree(
            root, request.drafters, sequence, costs, depth, self._backend.takes_trees, request.constraint
        )
        if sequence.provisional:  # a drafter has borrowed the cache
            sequence.keep([])
        segment = Segment(sequence, [], [], [], draw)
        for node in nodes:
            segment.tokens.append(node.token)
            segment.parents.append(node.parent.row if node.parent else -1)
            segment.selected.append(node.row)
        return segment, nodes

    def _with_features(self, request: Request, segment: Segment) -> Segment:
        features = request.features
        assert features
        if features.next_row + len(segment.tokens) > features.states.rows:
            for drafter in request.drafters:
                drafter.catch_up(segment.sequence)
            features.forget()
        return segment._replace(writes=(features.states, features.next_row))

    def _commit(self, request: Request, segment: Segment, nodes: list[Node], scores: Scores) -> None:
        sequence, stats, features = segment.sequence, request.stats, request.features
        prompt_rows = len(segment.tokens) - len(nodes)
        kept = list(range(prompt_rows)) if prompt_rows else []
        if nodes:
            drafters, outcome = request.drafters, request.accept(nodes, scores)
            for node in outcome.path:
                kept.append(prompt_rows + node.row)
            calibrate(outcome)
            for drafter in drafters:
                drafter.observe(sequence, outcome)
            if stats.generated_tokens > 1:
                stats.rounds += 1
                stats.plain_rounds += len(nodes) == 1
                stats.drafted_tokens += len(nodes) - 1
                stats.accepted_tokens += len(outcome.path) - 1
                stats.bytes_read += self._weight_bytes + len(sequence.tokens) * self._bytes_per_token
        sequence.keep(kept)
        if features and segment.writes:
            features.rows += [segment.writes[1] + row for row in kept]
