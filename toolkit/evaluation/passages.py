"""The tokens on which bundles are compared with their source."""

import itertools
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any, NamedTuple

from edgekit.errors import InputError
from edgekit.evaluation.source_model import SourceModel
from edgekit.exporters.sources.tokenizer import opening_tokens, plain_tokens
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.text.conversations import Conversation
from edgekit.runtimes.text.prompts import TextCodec

_PASSAGE = 512
_UNSCORED = 16  # a passage's first tokens have too little context
_LEAST_SCORED = 32


class Passage(NamedTuple):
    tokens: list[int]
    scored: list[int]
    """The places of the tokens that are predicted. The last is the last token's."""
    is_chat: bool = False


def built_in_text() -> list[str]:
    return [(resources.files(__package__) / "held_out.txt").read_text(encoding="utf-8")]


def cut_passages(
    pieces: Iterable[Conversation | str],
    source: SourceModel,
    bundle: Bundle,
    template_args: dict[str, Any],
    context: int,
    wanted: int,
) -> list[Passage]:
    """Passages from the start of the text, with up to `wanted` tokens to score."""
    passages, left, codec = [], wanted, TextCodec.of(bundle)

    def of_chats(chats: Iterable[Any]) -> Iterator[Passage]:
        for chat in chats:
            tokens = chat.encode_whole(codec, template_args)[:context]
            if scored := chat.assistant_positions(codec, tokens, template_args, bundle.manifest.stop_tokens):
                yield Passage(tokens, scored, is_chat=True)

    groups = itertools.groupby(pieces, lambda piece: isinstance(piece, str))
    found = (_of_text(group, source, context) if is_text else of_chats(group) for is_text, group in groups)
    for tokens, scored, is_chat in itertools.chain.from_iterable(found):
        passages.append(Passage(tokens[: scored[:left][-1] + 1], scored[:left], is_chat))
        if (left := left - len(scored)) <= 0:
            break
    if wanted - left < (1 if any(passage.is_chat for passage in passages) else _LEAST_SCORED):
        needed = _UNSCORED + _LEAST_SCORED
        raise InputError(
            f"Too little would be scored: the text and the context need {needed} tokens, "
            "or chats with an assistant's turn that starts within the context."
        )
    if (beyond := max(max(passage.tokens) for passage in passages)) >= source.vocabulary:
        raise InputError(f"The chats hold the token {beyond}, which the model lacks.")
    return passages


def _of_text(pieces: Iterable[Any], source: SourceModel, context: int) -> Iterator[Passage]:
    """Each opens with any BOS tokens."""
    opening = opening_tokens(source.tokenizer)
    tokens = (token for piece in pieces for token in plain_tokens(source.tokenizer, piece, source.vocabulary))
    length = max(0, min(_PASSAGE, context) - len(opening))
    while len(passage := [*opening, *itertools.islice(tokens, length)]) > max(_UNSCORED, len(opening)):
        yield Passage(passage, list(range(_UNSCORED, len(passage))))
