"""One version of a served model: what it is, and loading it."""

import logging
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from edgekit.errors import BundleError, InputError
from edgekit.model import Model
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.files import FileRecord
from edgekit.runtimes.backends.memory import most_host_bytes
from edgekit.runtimes.bundle.manifest import CHAT_TEMPLATE, TOKENIZER, Manifest
from edgekit.runtimes.decoding.request import PromptTooLongError
from edgekit.runtimes.option_checks import check_integer, parse_size
from edgekit.runtimes.option_specs import checked
from edgekit.runtimes.options import GenerationOptions, LoadOptions
from edgekit.runtimes.session import Session, Tokenizers, open_bundle
from edgekit.runtimes.text.token_bytes import TokenBytes
from edgekit.server.config import ModelSettings
from edgekit.server.defaults import FOR_CHATS, with_defaults

log = logging.getLogger("edgekit")


class TokenizerKey(NamedTuple):
    file: FileRecord
    vocabulary: int
    stop_tokens: tuple[int, ...]

    @property
    def size(self) -> int:
        """The memory of both forms, as measured for SmolLM2."""
        return 1100 * self.vocabulary


@dataclass(frozen=True)
class Version:
    """Two that are equal give the same answers."""

    settings: ModelSettings
    folder: Path = field(compare=False)
    """With no link in it, so that it stays this version when a link is pointed at the next."""
    content: str
    prefix_times: tuple[int, ...]
    size: int
    """Its memory with every cache full."""
    context: int
    takes_pictures: bool
    template: FileRecord | None
    tokenizer: TokenizerKey

    @classmethod
    def of(cls, settings: ModelSettings, folder: Path) -> "Version":
        """Checks the files against their hashes."""
        folder, load = Path(os.path.realpath(folder)), checked(LoadOptions, settings.loading)
        bundle = open_bundle(folder, load)
        manifest = bundle.manifest
        context = manifest.default_context if load["context"] is None else load["context"]
        check_integer("context", context, 2, math.inf if manifest.has_short_rope else manifest.max_context)
        size = most_host_bytes(bundle, context, load["max_batch"]) + parse_size("prefix_cache", load["prefix_cache"])
        prefixes = [path.stat() for path in settings.prefixes if path.exists()]
        size, times = size + sum(each.st_size for each in prefixes), tuple(each.st_mtime_ns for each in prefixes)
        tokenizer = TokenizerKey(manifest.files[TOKENIZER], bundle.target.vocabulary, tuple(manifest.stop_tokens))
        text = manifest.files.get(CHAT_TEMPLATE), tokenizer
        return cls(settings, folder, fingerprint(manifest), times, size, context, bool(manifest.vision), *text)

    @property
    def is_on_disk(self) -> bool:
        """Whether it could be loaded again."""
        try:
            return fingerprint(Manifest.read(self.folder)) == self.content
        except BundleError:
            return False


class Loaded:
    def __init__(
        self,
        version: Version,
        memory_limit: int | None,
        is_alone: bool,
        old_template: FileRecord | None,
        tokenizers: Tokenizers | None,
    ) -> None:
        """Unless it `is_alone`, other models may be running, and would spoil a profile for good.

        `old_template` is that of any version which it replaces.
        """
        self.version, settings = version, version.settings
        loading: LoadOptions = {**settings.loading, "memory_limit": memory_limit}
        session = Session(version.folder, saves_profile=is_alone, tokenizers=tokenizers, **loading)
        with ExitStack() as on_failure:
            self.model = on_failure.enter_context(Model(session))
            if fingerprint(session.bundle.manifest) != version.content:
                raise BundleError(f"The bundle {version.folder} has been replaced since it was checked.")
            for path in settings.prefixes:
                self.model.load_prefix(path)
            self.tokenizers = session.tokenizers
            if not session.has_grammars:
                log.warning("This model's tokenizer cannot be used for structured output.")
            _try_prompts(self.model, settings.defaults, must_chat=old_template not in (None, version.template))
            self.token_bytes = TokenBytes(session.codec.tokenizer, session.stop_tokens)
            self.is_cramped = session.max_batch < checked(LoadOptions, loading)["max_batch"]
            """Whether it found room for fewer requests than it should take."""
            on_failure.pop_all()


def _try_prompts(model: Model, defaults: GenerationOptions, must_chat: bool) -> None:
    """Reports bad defaults now. A model that cannot chat may serve completions, unless an update has broken that."""
    model.stream("A", **with_defaults({"raw": True}, "A", defaults))
    try:
        model.stream("A", **defaults)
    except PromptTooLongError:
        return
    except InputError:
        if must_chat or any(defaults.get(name) is not None for name in FOR_CHATS):
            raise
