"""One generation in progress: its tokens, its text, and when it ends."""

from collections.abc import Container

from edgekit.errors import InputError
from edgekit.runtimes.backends.contract import Scores, Sequence
from edgekit.runtimes.checks import check_integer
from edgekit.runtimes.decoding.result import Result, Stats
from edgekit.runtimes.decoding.sampling import Sampler, Sampling
from edgekit.runtimes.drafters.contract import Drafter, Node, Round
from edgekit.runtimes.drafters.features import Features
from edgekit.runtimes.text.detokenizer import Detokenizer


class Request:
    def __init__(
        self,
        prompt: list[int],
        *,
        context: int,
        max_tokens: int | None,
        sampling: Sampling,
        stop_tokens: Container[int],
        detokenizer: Detokenizer,
        drafters: list[Drafter],
        uses_cache: bool,
    ) -> None:
        if not prompt:
            raise InputError("The prompt is empty.")
        if len(prompt) >= context:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, which leaves no room in the context of {context}. "
                "Shorten it, or ask for a larger context."
            )
        if max_tokens is not None:
            check_integer("max_tokens", max_tokens, 0)
        self.tokens = list(prompt)
        self.limit = context if max_tokens is None else min(context, len(prompt) + max_tokens)
        """Of prompt and output together."""
        self.drafters = drafters
        self.uses_cache = uses_cache
        self.sequence: Sequence | None = None
        """Its cache, from its first step until it finishes."""
        self.stats = Stats(prompt_tokens=len(prompt))
        self.finish_reason: str | None = "length" if max_tokens == 0 else None
        self.cancelled = False
        """Once set, the request takes no further step."""
        self.pieces: list[str] = []
        self.features: Features | None = None
        """Set if one of its drafters reads them."""
        self.sampling = sampling
        self.sampler = Sampler(sampling, prompt)
        self._stop_tokens = stop_tokens
        self._detokenizer = detokenizer

    def accept(self, nodes: list[Node], scores: Scores) -> Round:
        """Walks from the root, choosing each token as plain decoding would, for as long as a child holds it."""
        outcome = Round(nodes, scores, [], [])
        node = nodes[0]
        while True:
            token = self.sampler.choose(scores, node.row)
            outcome.path.append(node)
            outcome.committed.append(token)
            self._commit(token)
            for child in nodes:
                if child.token == token and child.parent is node and not self.finish_reason:
                    node = child
                    break
            else:
                return outcome

    def finish(self, reason: str) -> None:
        if self.finish_reason is None:
            self._add_text(self._detokenizer.flush())
            self.finish_reason = "stop" if self._detokenizer.stopped else reason
            # A finished stream that is kept holds no tables.
            self.sequence, self.features, self.drafters = None, None, []

    def result(self) -> Result:
        assert self.finish_reason
        generated = self.tokens[self.stats.prompt_tokens :]
        return Result("".join(self.pieces), generated, self.finish_reason, int(self.sampling.seed), self.stats)

    def _commit(self, token: int) -> None:
        self.tokens.append(token)
        self.stats.generated_tokens += 1
        if token in self._stop_tokens:
            self.finish("stop")
            return
        self._add_text(self._detokenizer.push(token))
        if self._detokenizer.stopped or len(self.tokens) == self.limit:
            self.finish("length")

    def _add_text(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)
