"""A bundle opened on a backend: everything that requests share."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from typing_extensions import Unpack

from edgekit.errors import InputError, ResourceError
from edgekit.profiles.host import default_threads
from edgekit.profiles.profile import Profile
from edgekit.runtimes.auto_backend import BackendSelector
from edgekit.runtimes.backends import check_backend_choice
from edgekit.runtimes.backends.contract import Backend, BackendOptions, Room
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import MANIFEST, damaged
from edgekit.runtimes.decoding.engine import Engine
from edgekit.runtimes.decoding.engine_thread import Caller
from edgekit.runtimes.decoding.planner import Planner
from edgekit.runtimes.decoding.prefix_cache import Loan, PrefixCache
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.drafters import drafter_names, make_drafter
from edgekit.runtimes.drafters.contract import Drafter
from edgekit.runtimes.drafters.network import NetworkDrafter
from edgekit.runtimes.drafters.scopes import ScopedDrafters
from edgekit.runtimes.drafters.skimming import SELF
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.lazy import lazy_property
from edgekit.runtimes.option_checks import check_choice, check_integer, format_size, parse_date, parse_size
from edgekit.runtimes.option_specs import checked
from edgekit.runtimes.options import LoadOptions
from edgekit.runtimes.profiler import find_profile
from edgekit.runtimes.sampling.logits_processors import BadWordsProcessor
from edgekit.runtimes.sampling.params import GREEDY, SamplingParams
from edgekit.runtimes.text.prompts import TextCodec
from edgekit.runtimes.vision.encoder import Encoder
from edgekit.runtimes.vision.feed import PictureFeed
from edgekit.runtimes.vision.pictures import PictureReader, Placed

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_LEAST_ROOM = 64  # KV cache positions that the first-load check and the profile need, however short the context

log = logging.getLogger("edgekit")


class Tokenizers(NamedTuple):
    """Building them holds the GIL, which stalls every other model's stream. Sessions may share them."""

    text: Tokenizer
    grammar: "LLTokenizer | None"


def open_bundle(folder: Path, load: LoadOptions) -> Bundle:
    """With the caches, and the other choices, of these checked options."""
    kv, budget, trusts = None if load["kv"] == "fp16" else load["kv"], load["kv_budget"], load["trust_engines"]
    return Bundle(folder, kv=kv, kv_budget=budget, trust_engines=trusts, image_tokens=load["image_tokens"])


class Session:
    def __init__(
        self,
        folder: Path,
        *,
        redo_profile: bool = False,
        saves_profile: bool = True,
        thorough: bool = False,
        tokenizers: Tokenizers | None = None,
        **given: Unpack[LoadOptions],
    ) -> None:
        """With `thorough`, `auto` ranks every backend, even those that must first build an engine."""
        load = checked(LoadOptions, given)
        backend, context = load["backend"], load["context"]
        check_backend_choice(backend, load["gpu"], load["offload"])
        check_choice("trust_engines", load["trust_engines"], [False, True])
        self.bundle = open_bundle(folder, load)
        if tokenizers:
            vars(self.bundle)["tokenizer"] = tokenizers.text
            vars(self).update({"grammar_tokenizer": tokenizers.grammar} if tokenizers.grammar else {})
        if load["image_tokens"]:
            self.bundle.require_vision()
        vision = self.bundle.manifest.vision
        if vision and vision.has_fixed_runs and self.bundle.image_tokens < vision.least_tokens:
            log.warning("This model cannot shrink a picture below %d tokens.", vision.least_tokens)
        longest = self.bundle.manifest.max_context
        self.context = self.bundle.manifest.default_context if context is None else context
        if self.bundle.manifest.has_short_rope and isinstance(context, int) and context > longest:
            raise InputError(
                f"This bundle has LongRoPE's factors for up to {longest} tokens. "
                f"For longer texts, export the model with `--context {context}`."
            )
        check_integer("context", self.context, 2, longest)
        threads = load["threads"] or default_threads()
        limit = None if load["memory_limit"] is None else parse_size("memory_limit", load["memory_limit"])
        room = max(self.context, _LEAST_ROOM)
        options = BackendOptions(room, threads, memory_limit=limit, gpu=load["gpu"], offload=load["offload"])
        self.max_batch, self._prefix_bytes = load["max_batch"], parse_size("prefix_cache", load["prefix_cache"])

        self.codec = TextCodec.of(self.bundle, None if load["date"] is None else parse_date("date", load["date"]))
        self.stop_tokens = frozenset(self.bundle.manifest.stop_tokens)
        generation = self.bundle.manifest.generation
        self.default_sampling = {name: generation.get(name, value) for name, value in GREEDY.items()}
        try:
            SamplingParams(**self.default_sampling)
            self.bans = BadWordsProcessor(generation, self.bundle.target.vocabulary)
        except ValueError as error:
            raise damaged(folder, f"the generation settings in {MANIFEST} are not valid ({error})") from error

        measured: set[str] = set()

        def measure(opened: Backend) -> Profile:
            redo = redo_profile and opened.name not in measured  # the fastest is opened a second time
            measured.add(opened.name)
            return find_profile(self.bundle, opened, redo=redo, saves=saves_profile)

        selector = BackendSelector(self.bundle, options, measure)
        try:
            self.backend = selector.open(backend, thorough=thorough)
        except ResourceError as error:
            if not vision:
                raise
            raise ResourceError(f"{error} An export with `--text-only` has no vision encoder.") from error
        self.profile = selector.profiles[self.backend.name]
        with self.backend.closed_on_failure():
            self._start(self.backend)
            self.bundle.check_not_replaced()

    def _start(self, backend: Backend) -> None:
        caches = self._caches_within(backend.room)
        self.planner = Planner(self.profile)
        self.engine = Engine(self.bundle, backend, self.planner, caches)
        if vision := self.bundle.manifest.vision:
            self.pictures = PictureReader(vision, self.bundle.image_tokens)
            self.encoder = Encoder(self.bundle, backend, self._feature_bytes(backend.room))
        make = partial(make_drafter, bundle=self.bundle, backend=backend, planner=self.planner)
        self._drafters = {name: make(name) for name in drafter_names(self.bundle, backend)}
        self._scoped_drafters = ScopedDrafters(self._drafters, make)
        self.engine.caches.drafters = self._drafters
        for drafter in self._drafters.values():
            if isinstance(drafter, NetworkDrafter):
                drafter.state_of(self.engine.free_sequence())  # so that its memory is taken now

    def _feature_bytes(self, room: Room) -> int:
        """Enough to keep all the encoded pictures of any prompt, or else what the KV caches leave."""
        wanted = self.bundle.picture_bytes(self.context)
        if room.spare_bytes is None or not room.is_on_host:
            return wanted
        return min(wanted, room.spare_bytes - (self.max_batch - 1) * room.sequence_bytes - self._prefix_bytes)

    def _caches_within(self, room: Room) -> PrefixCache:
        """Fits the KV caches to the spare memory: the prefix cache shrinks first, and then `max_batch`."""
        if room.spare_bytes is None:
            return PrefixCache(self.backend, self.max_batch, self._prefix_bytes)
        others = min(self.max_batch - 1, fitting := room.spare_bytes // max(room.sequence_bytes, 1))
        if others < self.max_batch - 1:
            log.info("Memory has room for %d of %d requests at once. Others will wait.", others + 1, self.max_batch)
            self.max_batch = others + 1
        if room.is_on_host and (left := room.spare_bytes - others * room.sequence_bytes) < self._prefix_bytes:
            log.info("Memory has room for a prefix cache of %s.", format_size(left))
            self._prefix_bytes = left
        return PrefixCache(self.backend, self.max_batch, self._prefix_bytes, fitting + 1)

    def use_planner(self, planner: Planner) -> None:
        """For benchmarks. What is cached is dropped."""
        self.planner, self.engine = planner, Engine(self.bundle, self.backend, planner)

    def step(self, requests: list[Request], postponed: dict[Request, int]) -> None:
        self.engine.step(requests, raises=False, postponed=postponed)

    def drafters(self, draft: str, remember: bool, scope: str = "") -> list[Drafter]:
        wanted = [name.strip() for name in draft.split(",")] if isinstance(draft, str) else [draft]
        if SELF in wanted and SELF not in self._drafters:
            raise InputError("The self drafter needs the cpu or cuda backend, full attention, and no kv_budget.")
        for name in wanted:
            check_choice("draft", name, ["auto", "none", *self._drafters])
        drafters = self._scoped_drafters.of(scope) if scope and remember else self._drafters
        return [
            drafter if remember else make_drafter(name, self.bundle, self.backend, self.planner)
            for name, drafter in drafters.items()
            if name in wanted or "auto" in wanted
        ]

    @lazy_property
    def grammar_tokenizer(self) -> "LLTokenizer":
        """Imports llguidance on first use."""
        from edgekit.runtimes.text.grammars import grammar_tokenizer

        return grammar_tokenizer(self.codec.tokenizer, self.bundle.target.vocabulary, self.bundle.manifest.stop_tokens)

    @lazy_property
    def has_grammars(self) -> bool:
        """Whether llguidance takes the tokenizer."""
        try:
            return self.grammar_tokenizer is not None
        except InputError:
            return False

    @property
    def tokenizers(self) -> Tokenizers:
        return Tokenizers(self.codec.tokenizer, self.grammar_tokenizer if self.has_grammars else None)

    def feed(self, placed: list[Placed], length: int, scope: str | None = None) -> PictureFeed | None:
        return PictureFeed(placed, length, self.encoder, self.backend, scope) if placed else None

    def logits(
        self, tokens: list[int], alone: Caller = lambda work: work(), first: int = 0, placed: list[Placed] | None = None
    ) -> Array:
        """`alone` gets one pass at a time, so other requests, Ctrl-C and closing wait for no more than that.

        Any pictures that are `placed` must end before `first`.
        """
        if not 0 < len(tokens) <= self.context:
            raise InputError(f"Logits need from 1 to {self.context} tokens, the context's size, not {len(tokens)}.")
        check_integer("start", first, 0, len(tokens) - 1)
        logits, loan = np.empty((len(tokens) - first, self.bundle.target.vocabulary), np.float32), Loan()
        try:
            sequence = alone(partial(self.engine.empty_sequence, loan))
            if feed := self.feed(placed or [], len(tokens)):
                while len(sequence.tokens) < first:
                    alone(partial(feed.prefill_chunk, sequence, tokens[:first]))
                sequence.after_pictures = alone(feed.text_states)
            for start in range(len(sequence.tokens), len(tokens), self.backend.max_selected):
                end = start + self.backend.max_selected
                found = alone(partial(self.backend.extend, TARGET, sequence, tokens[start:end]))
                logits[max(start - first, 0) : max(end - first, 0)] = found[max(first - start, 0) :]
        finally:
            loan.finish_reason = "stop"
        return logits
