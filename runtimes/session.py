"""A bundle opened on a backend: everything that requests share."""

from pathlib import Path

from edgekit.errors import InputError
from edgekit.profiles.host import default_threads
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import TARGET
from edgekit.runtimes.bundle.weights import Array
from edgekit.runtimes.checks import check_choice, check_integer, parse_size
from edgekit.runtimes.decoding.engine import Engine
from edgekit.runtimes.decoding.planner import Planner
from edgekit.runtimes.drafters import drafter_names, make_drafter
from edgekit.runtimes.drafters.contract import Drafter
from edgekit.runtimes.drafters.network import NetworkDrafter
from edgekit.runtimes.profiling import find_profile
from edgekit.runtimes.text.prompts import TextCodec

DEFAULT_CONTEXT = 4096
_LEAST_ROOM = 64  # for the backend's check and the profile, however short the context


class Session:
    def __init__(
        self,
        folder: Path,
        backend: str = "auto",
        context: int | None = None,
        threads: int | None = None,
        memory_limit: int | str | None = None,
        *,
        gpu: int | None = None,
        redo_profile: bool = False,
    ) -> None:
        self.bundle = Bundle(folder)
        longest = self.bundle.manifest.max_context
        self.context = min(DEFAULT_CONTEXT, longest) if context is None else context
        check_integer("context", self.context, 2, longest)
        threads = default_threads() if threads is None else threads
        check_integer("threads", threads, 1, 1024)
        limit = None if memory_limit is None else parse_size("memory_limit", memory_limit)
        options = BackendOptions(max(self.context, _LEAST_ROOM), threads, memory_limit=limit, gpu=gpu)

        self.codec = TextCodec(self.bundle)
        self.stop_tokens = frozenset(self.bundle.manifest.stop_tokens)

        def prepare(opened: Backend) -> None:
            self.profile = find_profile(self.bundle, opened, redo=redo_profile)
            self.planner = Planner(self.profile)
            self.engine = Engine(self.bundle, opened, self.planner)
            names = drafter_names(self.bundle)
            self._drafters = {name: make_drafter(name, self.bundle, opened, self.planner) for name in names}
            for drafter in self._drafters.values():
                if isinstance(drafter, NetworkDrafter):
                    drafter.track(self.engine.free_sequence())  # so that its memory is taken now

        self.backend = open_backend(backend, self.bundle, options, prepare)

    def drafters(self, draft: str, remember: bool) -> list[Drafter]:
        wanted = [name.strip() for name in draft.split(",")] if isinstance(draft, str) else [draft]
        for name in wanted:
            check_choice("draft", name, ["auto", "none", *self._drafters])
        return [
            drafter if remember else make_drafter(name, self.bundle, self.backend, self.planner)
            for name, drafter in self._drafters.items()
            if name in wanted or "auto" in wanted
        ]

    def logits(self, tokens: list[int]) -> Array:
        if not 0 < len(tokens) <= self.context:
            raise InputError(f"Logits need from 1 to {self.context} tokens, the context's size, not {len(tokens)}.")
        return self.backend.extend(TARGET, self.engine.empty_sequence(), tokens)
