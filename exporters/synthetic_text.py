"""Text that the target generates, for calibration, for counting tokens, and for measuring and training drafters."""

import itertools
import logging
import math
from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import ml_dtypes
import numpy as np

from edgekit.errors import InputError
from edgekit.runtimes.backends.contract import Backend
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.decoding.engine import Engine
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.drafters.contract import Drafter, Node, Proposal, Round
from edgekit.runtimes.drafters.hidden_states import HiddenStates
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.sampling.params import SamplingParams
from edgekit.runtimes.text.conversations import Conversation
from edgekit.runtimes.text.picture_parts import PictureSource
from edgekit.runtimes.text.prompts import TextCodec
from edgekit.runtimes.vision.encoder import Encoder
from edgekit.runtimes.vision.feed import PictureFeed
from edgekit.runtimes.vision.pictures import PictureReader

LONGEST_CONTEXT = 4096
_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
_KEPT_FEATURE_BYTES = 32 << 20
_MOST_CACHE_BYTES = 1 << 30
_TYPICAL = (0.6, 0.8, 1.0), 0.02
"""Temperatures and min_p. Low ones give text like a user's answers, and high ones give varied questions."""
_VARIED = (1.0, 1.1, 1.2), 0.001
"""The same for calibration and recovery, whose model must also read text that it would never generate."""
_FIRST_TOKENS, _FIRST_TEMPERATURE = 256, 3.0
"""Of a question that the model asks itself. Left alone, SmolLM2 begins 86% of them with "Can" or "I"."""

Start: TypeAlias = Conversation | str
"""A chat to answer, or a text to continue."""
Opening: TypeAlias = tuple[list[int], int]
"""A text's first tokens, and the turns that the model is to write."""

log = logging.getLogger("edgekit")


@dataclass(frozen=True)
class Sample:
    tokens: Array
    candidates: Array
    """The target's top candidates for each generated token, which are the last `len(candidates)`."""
    probs: Array
    features: Array
    """Hidden states in bf16, for all tokens but the last. It has no columns if the target outputs none."""

    @property
    def generated(self) -> Array:
        return self.tokens[len(self.tokens) - len(self.candidates) :]


class _Recorder(Drafter):
    def __init__(self, reads_features: bool) -> None:
        self.reads_features = reads_features
        self._candidates: list[list[int]] = []
        self._probs: list[list[float]] = []
        self._parts: list[Array] = []

    def begin(
        self, sequence: Sequence, text: list[int], sampling: SamplingParams, features: HiddenStates | None
    ) -> None:
        self._text, self._features = text, features

    def catch_up(self, sequence: Sequence | None) -> None:
        if self._features and self._features.rows:
            self._parts.append(self._features.states.read(self._features.rows).astype(ml_dtypes.bfloat16))

    def expand(self, sequence: Sequence, frontier: list[Node]) -> list[list[Proposal]]:
        return [[] for _ in frontier]

    def observe(self, sequence: Sequence, outcome: Round) -> None:
        self._candidates += outcome.scores.candidates
        self._probs += outcome.scores.probs

    def sample(self) -> Sample:
        self.catch_up(None)
        features = np.concatenate(self._parts or [np.empty((len(self._text) - 1, 0), ml_dtypes.bfloat16)])
        rankings = np.array(self._candidates, np.int32), np.array(self._probs, np.float16)
        return Sample(np.array(self._text, np.int32), *rankings, features)


class _EndOfTurns:
    """Stop tokens that end the text only when this many have come."""

    def __init__(self, stop_tokens: list[int], turns: int) -> None:
        self._stop_tokens, self._left = stop_tokens, turns

    def __contains__(self, token: object) -> bool:
        self._left -= token in self._stop_tokens
        return not self._left


def encode_start(start: Start, codec: TextCodec, bundle: Bundle) -> list[int]:
    """Without the tokens that only the tokenizer knows."""
    return _known(codec.encode_raw(start) if isinstance(start, str) else start.encode_prompt(codec), bundle)


def _known(tokens: list[int], bundle: Bundle) -> list[int]:
    limit = bundle.target.token_limit
    return [token for token in tokens if token < limit]


def fit_prompts(bundle: Bundle, prompts: abc.Sequence[Start], least: int, answer: int) -> tuple[list[Start], int]:
    """The prompts that leave room for an answer, and a context for them. Cutting one would lose its system message."""
    codec, limit = TextCodec.of(bundle), min(LONGEST_CONTEXT, bundle.manifest.max_context)
    lengths, longest = [len(encode_start(prompt, codec, bundle)) for prompt in prompts], limit - min(answer, limit // 4)
    fitting = [prompt for prompt, length in zip(prompts, lengths, strict=True) if length <= longest]
    if not fitting:
        raise InputError(f"A prompt may have {longest} tokens, and the shortest has {min(lengths)}.")
    if left_out := len(prompts) - len(fitting):
        log.warning("%d of %d prompts have over %d tokens, and are left out.", left_out, len(prompts), longest)
    return fitting, min(limit, max(least, max(length for length in lengths if length <= longest) + answer))


def openings(bundle: Bundle, prompts: abc.Sequence[Start], seed: int, is_varied: bool = False) -> Iterator[Opening]:
    """Endless starts for a text.

    Without prompts, a chat model is stopped where the user would speak, and so writes the question too.
    If `is_varied`, half of its texts are no chat, and start from any token.
    """
    codec, random = TextCodec.of(bundle), np.random.default_rng(seed)
    try:
        before, found, _ = codec.render_chat(_PLACEHOLDER, None, {}).text.partition(_PLACEHOLDER)
    except InputError:
        before = found = ""
    chat = _known(codec.encode_plain(before), bundle) if found else []
    while True:
        if prompts:
            for index in random.permutation(len(prompts)):
                yield encode_start(prompts[index], codec, bundle), 1
        elif chat and not (is_varied and random.integers(2)):
            yield list(chat), 2
        else:
            yield [*encode_start("", codec, bundle), int(random.integers(bundle.target.vocabulary))], 1


def _with_first_tokens(starts: Iterator[Opening], bundle: Bundle, backend: Backend, seed: int) -> Iterator[Opening]:
    """Adds a first token to each of the model's own questions, so that they are about many kinds of task."""
    random, choices = np.random.default_rng(seed), None
    for prompt, turns in starts:
        if turns == 1 or len(prompt) + 1 >= backend.options.context:
            yield prompt, turns
            continue
        if not choices:
            logits = np.nan_to_num(backend.extend(TARGET, backend.new_sequence(TARGET), prompt)[-1], nan=0.0)
            tokens = np.setdiff1d(np.argsort(logits)[-_FIRST_TOKENS:], bundle.manifest.stop_tokens)
            weights = np.exp((logits[tokens].astype(float) - logits[tokens].max()) / _FIRST_TEMPERATURE)
            choices = tokens, weights / weights.sum()
        yield [*prompt, int(random.choice(choices[0], p=choices[1]))], turns


def new_request(
    bundle: Bundle,
    opening: Opening,
    context: int,
    sampling: SamplingParams,
    drafters: list[Drafter],
    pictures: PictureFeed | None = None,
) -> Request:
    """A request that continues an opening. Only a tiny model's context is too short for its own template."""
    prompt, turns = opening
    return Request(
        prompt if len(prompt) < context or pictures else prompt[-context * 3 // 4 :],
        context=context,
        max_tokens=None,
        sampling=sampling,
        stop_tokens=_EndOfTurns(bundle.manifest.stop_tokens, turns),
        drafters=drafters,
        uses_cache=False,
        pictures=pictures,
    )


def _about_pictures(
    bundle: Bundle, backend: Backend, prompts: abc.Sequence[Start], images: abc.Sequence[Path], seed: int
) -> Iterator[tuple[Opening, PictureFeed | None]]:
    """Endless questions, each about one of the pictures."""
    assert bundle.manifest.vision
    codec, random = TextCodec.of(bundle), np.random.default_rng(seed)
    encoder = Encoder(bundle, backend, _KEPT_FEATURE_BYTES)
    reader, usable = PictureReader(bundle.manifest.vision, bundle.image_tokens), set(range(len(images)))
    while True:
        for index in random.permutation(sorted(usable)):
            try:
                reader.read_all([PictureSource(images[index])], math.inf, "")
            except InputError as error:  # one bad file should not end an hour's work
                usable.remove(index)
                if not usable:
                    raise
                log.warning("%s It is left out.", error)
                continue
            start = prompts[int(random.integers(len(prompts)))]
            tokens, placed = reader.encode_chat(
                codec, Conversation(start) if isinstance(start, str) else start, images[index]
            )
            yield (tokens, 1), PictureFeed(placed, len(tokens), encoder, backend, "")


class TextGenerator:
    """Generates a batch of texts, which share each pass over the weights."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        prompts: abc.Sequence[Start],
        seed: int,
        batch_size: int,
        is_varied: bool = False,
        images: abc.Sequence[Path] = (),
        cache_bytes: int = _MOST_CACHE_BYTES,
    ) -> None:
        """The batch is smaller than `batch_size` if its caches would take more than `cache_bytes`."""
        self._bundle, self._context = bundle, backend.options.context
        self._temperatures, self._min_p = _VARIED if is_varied else _TYPICAL
        self._engine = Engine(bundle, backend, FixedPlanner(1))
        self._seeds = itertools.count(seed << 24)
        starts = openings(bundle, prompts, seed, is_varied)
        self._openings = (
            _about_pictures(bundle, backend, prompts, images, seed)
            if images
            else zip(starts if is_varied else _with_first_tokens(starts, bundle, backend, seed), itertools.repeat(None))
        )
        unused = math.prod(bundle.target.checkpoints(self._context))  # these requests take no checkpoints
        fitting = cache_bytes // (bundle.target.sequence_bytes(self._context) - unused)
        self._batch_size = max(1, min(batch_size, fitting))
        self._writing: dict[Request, _Recorder] = {}

    def step(self) -> list[Sample]:
        """Decodes one step, and returns the samples that have just ended."""
        starting = [request for request in self._writing if not request.stats.generated_tokens]
        if not starting and len(self._writing) < self._batch_size:
            seed, recorder = next(self._seeds), _Recorder(bool(self._bundle.target.outputs))
            sampling = SamplingParams(self._temperatures[seed % len(self._temperatures)], min_p=self._min_p, seed=seed)
            opening, pictures = next(self._openings)
            starting = [new_request(self._bundle, opening, self._context, sampling, [recorder], pictures)]
            self._writing[starting[0]] = recorder
        # One prompt at a time is prefilled by itself. If they shared the rows, all would start generating late.
        for requests in (starting, [request for request in self._writing if request not in starting]):
            if requests:
                self._engine.step(requests)
        return [self._writing.pop(request).sample() for request in list(self._writing) if request.finish_reason]

    @property
    def unfinished_tokens(self) -> int:
        return sum(request.stats.generated_tokens for request in self._writing)

    def unfinished(self) -> list[Sample]:
        """Ends all texts where they stand, and returns them."""
        writing, self._writing = self._writing, {}
        return [recorder.sample() for request, recorder in writing.items() if request.stats.generated_tokens]
