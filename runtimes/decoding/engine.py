"""The one decode loop. Plain decoding is a tree of one node, and a prefill chunk is a round without a tree."""

import weakref
from functools import partial
from time import perf_counter
from typing import TypeAlias

from edgekit.errors import EdgekitError
from edgekit.runtimes.backends.checkpoint_marks import checkpoint_marks, chunk_end
from edgekit.runtimes.backends.checkpoints import common_length
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.backends.eviction import probes_of
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.decoding.acceptance import accept_path
from edgekit.runtimes.decoding.draft_tree import build_tree, calibrate, share_of, trim_together
from edgekit.runtimes.decoding.planner import Planner
from edgekit.runtimes.decoding.prefix_cache import Loan, PrefixCache, reusable_length
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.drafters.contract import Node, recent_tokens
from edgekit.runtimes.drafters.hidden_states import HiddenStates
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.shapes import experts_of_a_row
from edgekit.runtimes.sampling.scores import Scores

_Planned: TypeAlias = tuple[Request, Segment, list[Node]]


class Engine:
    def __init__(self, bundle: Bundle, backend: Backend, planner: Planner, caches: PrefixCache | None = None) -> None:
        self._backend = backend
        self._planner = planner
        self._weight_bytes = self._pass_bytes = bundle.step_bytes()
        self._row_experts, self._expert_bytes = experts_of_a_row(bundle.target, bundle.weights)
        self.caches = caches or PrefixCache(backend)
        self._has_paused = False
        """Whether this step has encoded a picture or evicted rows, which is no part of a round's cost."""

    def step(self, requests: list[Request], raises: bool = True, postponed: dict[Request, int] | None = None) -> None:
        """Advances these unfinished requests by a prefill chunk or a round, in one pass over the weights.

        A request that fails keeps its error, and the others go on. Each pass empties the processor's caches, so the
        Python on this path runs cold and is kept plain.

        If a request's grammar is slow, its last token goes into `postponed`, for the caller to commit.
        """
        backend = self._backend
        start, busy_before = perf_counter(), backend.busy_seconds
        batch, network_seconds = self._plan(requests)
        segments, rows, tokens, is_decoding = [], 0, 0, not self._has_paused
        self._has_paused = False
        for request, segment, _ in batch:
            segments.append(segment)
            rows += len(segment.tokens)
            tokens -= len(request.tokens)
            is_decoding = is_decoding and request.stats.generated_tokens > 0 and not request.search
        busy_drafting = backend.busy_seconds
        scores = backend.run(TARGET, segments) if segments else []
        verify_seconds, experts_read = backend.busy_seconds - busy_drafting, backend.experts_read
        self._pass_bytes = self._weight_bytes + max(experts_read - self._row_experts, 0) * self._expert_bytes
        for index, (request, segment, nodes) in enumerate(batch):
            try:
                if request.search and request.stats.generated_tokens:
                    request.search.advance(request, scores[index])
                elif not request.finish_reason:  # a search may have failed in an earlier segment
                    self._commit(request, segment, nodes, scores[index], postponed)
            except EdgekitError as error:
                request.fail(error)
            tokens += len(request.tokens)

        seconds = perf_counter() - start
        if batch and is_decoding and rows <= self._planner.largest:
            other_seconds = seconds - verify_seconds - network_seconds
            context = len(request.tokens) - request.stats.dropped_tokens
            self._planner.observe(rows, context, verify_seconds, other_seconds, experts_read)
            self._planner.observe_rate(tokens, seconds)
        for request in requests:
            stats = request.stats
            if stats.rounds:
                stats.decode_seconds += seconds
                stats.host_seconds += seconds - (backend.busy_seconds - busy_before)
            else:
                stats.time_to_first_token += seconds
            if raises and request.error:
                raise request.error

    def free_sequence(self) -> Sequence:
        """A KV cache that no unfinished request holds."""
        return self.caches.free_slot([]).sequence

    def empty_sequence(self, loan: Loan | None = None) -> Sequence:
        slot = self.caches.free_slot([])
        self.caches.empty(slot, scope="")
        if loan:
            slot.holder = weakref.ref(loan)
        return slot.sequence

    def admit(self, request: Request) -> Sequence:
        slot = self.caches.take(request)
        sequence, features = slot.sequence, slot.features
        if any(drafter.reads_features for drafter in request.drafters):
            features = request.features = features or HiddenStates(self._backend)
        # The last token is always run again, for its logits. So is any whose hidden states a drafter still needs.
        reused = reusable_length(sequence, request.tokens)
        drafted = (drafter.reusable(sequence, request.draft_text, features) for drafter in request.drafters)
        reused = min([reused, *map(request.position_of, drafted)])
        reused = request.pictures.chunk_start(reused) if request.pictures else reused
        fork = common_length(sequence.tokens, request.tokens[:-1]) if sequence.most_checkpoints else 0
        is_forked, reused = fork < len(sequence.tokens), sequence.rewind(reused)
        if request.siblings:
            request.siblings.note_start(request, sequence)
        if request.uses_cache or request.siblings:
            fork -= bool(fork and request.features)  # a head pairs the state before the fork with the token after it
            request.marks = checkpoint_marks(sequence, request.tokens, request.stop_tokens, fork * is_forked)
        if features:
            features.resume_at(request.drafted_length(reused))
        request.stats.cached_tokens, request.sequence = reused, sequence
        sequence.picture_rows, sequence.probes = (
            len(request.tokens) - len(request.draft_text),
            probes_of(request.tokens),
        )
        guess = partial(build_tree, drafters=[drafter for drafter in request.drafters if not drafter.runs_network])
        for drafter in request.drafters:
            drafter.begin(sequence, request.draft_text, request.sampling, request.features)
            drafter.take_guesser(sequence, guess)
        return sequence

    def _plan(self, requests: list[Request]) -> tuple[list[_Planned], float]:
        """The next pass, and the seconds spent in draft networks, which are costed apart from the trees' nodes."""
        decoding: list[Request] = []
        prompts: list[Request] = []
        batch: list[_Planned] = []
        searched = 0
        for request in requests:
            if not (request.search and request.stats.generated_tokens):
                (decoding if request.stats.generated_tokens else prompts).append(request)
            elif searched + request.search.rows <= self._backend.max_selected - len(requests):
                searched += request.search.rows
                batch += [(request, segment, []) for segment in request.search.segments()]
        for request, segment, _ in batch:
            self._make_room(request, segment.sequence)
        if prompts:
            batch += self._prefill(prompts, self._backend.max_rows - len(decoding) - searched)
        if not decoding:
            return batch, 0.0
        # Beside a prompt the pass is bound by arithmetic, and a draft would cost as much as a token.
        most_rows = 1 if batch else self._backend.max_selected
        costs = self._planner.costs(len(decoding[0].tokens) - 1 - decoding[0].stats.dropped_tokens)[:most_rows]
        own_costs = costs if len(decoding) == 1 else share_of(costs, len(decoding))
        trees, network_seconds = [], 0.0
        for request in decoding:
            trees.append(self._draft(request, own_costs))
            for drafter in request.drafters if len(own_costs) > 1 else ():
                network_seconds += drafter.round_seconds
        if len(trees) > 1:
            trim_together(trees, costs)
        start = perf_counter()
        for index, request in enumerate(decoding):
            assert request.sequence
            segment = Segment(request.sequence, [], [], [], request.sampler.draw(), scores_all=request.scores_all)
            for node in trees[index]:
                segment.tokens.append(node.token)
                segment.parents.append(node.parent.row if node.parent else -1)
                segment.selected.append(node.row)
            batch.append(
                (request, self._with_features(request, segment) if request.features else segment, trees[index])
            )
        return batch, network_seconds + perf_counter() - start

    def _prefill(self, requests: list[Request], rows: int) -> list[_Planned]:
        """Prefill chunks, earliest first. A request that has to wait may then find its prefix cached."""
        batch: list[_Planned] = []
        for request in requests:
            if rows <= 0:
                break
            if request.siblings and not request.sequence and request.siblings.are_waiting:
                continue
            try:
                sequence = request.sequence or self.admit(request)
                chunk = self._next_chunk(request, sequence, rows)
            except EdgekitError as error:
                request.fail(error)
                continue
            if not chunk:
                break
            if len(sequence.tokens) + len(chunk) < len(request.tokens):
                segment, nodes = Segment.chain(sequence, chunk, []), []
            else:
                segment = Segment.chain(sequence, chunk, [len(chunk) - 1], request.sampler.draw(), request.scores_all)
                nodes = [Node(recent_tokens(request.draft_text))]
            if pictures := request.pictures:
                segment, request.stats.encoded_tokens = pictures.with_pictures(segment), pictures.encoded_rows
                request.pictures = None if nodes else pictures
            # A chunk that writes no hidden states stops at the last cache, which spares Gemma 4 most of its layers.
            is_read = any(each.reads_features and (nodes or not each.reads_latest_only) for each in request.drafters)
            batch.append((request, self._with_features(request, segment) if is_read else segment, nodes))
            rows = rows - len(chunk) if nodes else 0
        return batch

    def _next_chunk(self, request: Request, sequence: Sequence, rows: int) -> list[int]:
        """Nothing while its pictures are being encoded, or if the next one's rows do not fit in this pass."""
        start, pictures = len(sequence.tokens), request.pictures
        rows = min(rows, self._make_room(request, sequence))
        end = min(chunk_end(sequence, request.marks, start + rows), len(request.tokens))
        if pictures and not pictures.has_features(start, end := pictures.chunk_end(start, end)):
            self._has_paused = True
            pictures.encode_some(start, end)
            return []
        return request.tokens[start:end]

    def _make_room(self, request: Request, sequence: Sequence) -> int:
        """The tokens that may follow before the next eviction. Those fall at fixed places, whatever is drafted."""
        if not (room := sequence.budget_room):
            room, self._has_paused = self._backend.make_room(sequence), True
        request.stats.dropped_tokens = sequence.evictions.dropped
        return room

    def _draft(self, request: Request, costs: list[float]) -> list[Node]:
        sequence, root = request.sequence, Node(recent_tokens(request.draft_text))
        assert sequence
        room = self._make_room(request, sequence)
        if len(costs) == 1 or (request.constraint and request.constraint.is_slow):
            return [root]
        costs, depth = costs[: sequence.tree_room], min(request.limit - len(request.tokens), room) - 1
        nodes = build_tree(
            root, request.drafters, sequence, costs, depth, self._backend.takes_trees, request.constraint
        )
        if sequence.provisional:  # a drafter has borrowed the cache
            sequence.keep([])
        return nodes

    def _with_features(self, request: Request, segment: Segment) -> Segment:
        features = request.features
        assert features
        if features.next_row + len(segment.tokens) > features.states.rows:
            for drafter in request.drafters:
                drafter.catch_up(segment.sequence)
            features.forget()
        return segment._replace(writes=(features.states, features.next_row))

    def _commit(
        self,
        request: Request,
        segment: Segment,
        nodes: list[Node],
        scores: Scores,
        postponed: dict[Request, int] | None,
    ) -> None:
        sequence, stats, features = segment.sequence, request.stats, request.features
        if request.search and nodes:
            sequence.keep(list(range(len(segment.tokens))))
            request.search.begin(request, scores)
            return
        prompt_rows = len(segment.tokens) - len(nodes)
        kept = list(range(prompt_rows)) if prompt_rows else []
        if nodes:
            drafters, is_decoding = request.drafters, stats.generated_tokens > 0
            outcome = accept_path(request, nodes, scores, postponed)
            for node in outcome.path:
                kept.append(prompt_rows + node.row)
            if drafters:
                self._backend.chores.append(partial(calibrate, outcome))
            for drafter in drafters:
                drafter.observe(sequence, outcome)
            if is_decoding:
                stats.rounds += 1
                stats.plain_rounds += len(nodes) == 1
                stats.drafted_tokens += len(nodes) - 1
                stats.accepted_tokens += len(outcome.path) - 1
                stats.bytes_read += self._pass_bytes + sequence.graph.cache_bytes(len(sequence.tokens))
        start = len(sequence.tokens)
        sequence.keep(kept)
        if features and segment.writes:
            if sequence.picture_rows and start < stats.prompt_tokens:
                drafted = range(features.end, request.drafted_length(len(sequence.tokens)))
                kept = [request.position_of(index) - start for index in drafted]
            features.rows += [segment.writes[1] + row for row in kept]
        elif features:
            features.resume_at(request.drafted_length(len(sequence.tokens)))
