"""What an export adds to a finished model: drafters, a corpus, and trimmed heads."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from edgekit.errors import InputError
from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.draft_model import BundledDraftModel
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.drafts.swift import skipped_share
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.drafts.trial_text import TrialFile
from edgekit.runtimes.bundle import is_bundle
from edgekit.runtimes.option_checks import check_choice, check_integer, user_path

NO_DRAFT = "none"
"""As a drafter's source, it leaves out those that the model comes with."""


@dataclass(frozen=True)
class Additions:
    drafts: list[str] = field(default_factory=list)
    draft_vocab: int | str | None = None
    corpus: Callable[[], Iterator[tuple[int, str]]] | None = None
    """Gives the user's text in pieces, each with the number of its record."""
    domain: Callable[[], Iterator[str]] | None = None
    """Gives the text whose tokens the target's LM head is to keep."""
    keeps_whole_corpus: bool = False
    keeps_own_drafts: bool = True
    """Whether a checkpoint's MTP layer is taken, and a bundle's drafters stay."""
    trial_file: TrialFile | None = None
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        check_choice("draft_corpus_all", self.keeps_whole_corpus, [False, True])
        if self.keeps_whole_corpus and not self.corpus:
            raise InputError("draft_corpus_all applies to a corpus. Name one with --draft-corpus.")
        if self.vocab_size and not self.domain:
            raise InputError("vocab_size fills up a trimmed LM head. Name its text with --vocab-from.")
        if self.draft_vocab not in (None, "auto"):
            check_integer("draft_vocab, unless it is 'auto',", self.draft_vocab, 16)

    def __bool__(self) -> bool:
        return bool(self.drafts or self.draft_vocab or self.corpus or self.domain or self.requires_trial)

    @property
    def requires_trial(self) -> bool:
        return bool(self.trial_file and self.trial_file.is_required)

    def check_trial(self, has_drafters: bool, seconds: float) -> None:
        if self.requires_trial and not (has_drafters and seconds):
            lack = "--warm-seconds is 0" if has_drafters else "there is none. Add one with --draft"
            raise InputError(f"--prompts, or --system with only a corpus, is for trying a drafter, and {lack}.")


class WantedDrafts:
    """The drafters to add. They are opened before any long work starts, so that a wrong one is refused at once."""

    def __init__(self, sources: list[str], taken_names: list[str], built_in: DraftSource | None = None) -> None:
        self.built_in = built_in
        self.published: dict[str, DraftSource | BundledDraftModel] = {built_in.method: built_in} if built_in else {}
        self.skipping: dict[str, float] = {}
        for source in sources:
            taken = {*taken_names, *self.published, *self.skipping}
            if (share := skipped_share(source)) is not None:
                self.skipping[_free_name("swift", taken)] = share
            else:
                opened = BundledDraftModel(user_path(source)) if is_bundle(user_path(source)) else DraftSource(source)
                self.published[_free_name(opened.method, taken)] = opened

    def __bool__(self) -> bool:
        return bool(self.published or self.skipping)

    def without_built_in(self) -> "WantedDrafts":
        rest = copy.copy(self)
        rest.built_in = None
        rest.published = {name: source for name, source in self.published.items() if source is not self.built_in}
        return rest

    def read(self, target: Target, tokenizer: Tokenizer) -> list[Draft]:
        return [source.read(name, target, tokenizer) for name, source in self.published.items()]


def _free_name(method: str, taken: set[str]) -> str:
    names = itertools.chain([method], (f"{method}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
