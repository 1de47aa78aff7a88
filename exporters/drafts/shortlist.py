"""Trims the target's LM head to a shortlist: the tokens of the user's text, and then the model's commonest."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from edgekit.exporters.drafts.vocab_trim import TokenCounts
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.tokenizer import plain_tokens
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Call, Graph

_DEFAULT_SHARE = 8  # one token in so many
_HELD_OUT = 5  # the last fifth of each piece of text, to measure coverage on
_TOKENS, _ALL_LOGITS = "shortlist", "all_logits"

log = logging.getLogger("edgekit")


def list_size(size: int | None, vocabulary: int) -> int:
    return size or max(1, vocabulary // _DEFAULT_SHARE)


def choose_shortlist(
    tokenizer: Tokenizer, pieces: Iterable[str], size: int | None, special: list[int], counts: TokenCounts
) -> Array:
    """The listed ids. Characters and bytes are among them, so that any word can be spelt."""
    whole = counts.vocabulary
    spelling = [token for text, token in tokenizer.get_vocab().items() if len(text) == 1 or text.startswith("<0x")]
    known, held_out = np.zeros((2, whole), np.int64)
    known[[token for token in (*spelling, *special) if token < whole]] = 1
    for piece in pieces:
        tokens = plain_tokens(tokenizer, piece, whole)
        end = len(tokens) - len(tokens) // _HELD_OUT
        np.add.at(known, tokens[:end], 1)
        np.add.at(held_out, tokens[end:], 1)

    def filled(own: Array) -> Array:
        room = list_size(size, whole) - int(np.count_nonzero(own))
        return np.union1d(np.flatnonzero(own), counts.commonest(max(room, 0), np.flatnonzero(own == 0)))

    ids = filled(known + held_out)
    if size and len(ids) > size:
        log.warning("The text and the tokens that spell words are %d, more than vocab_size. All are kept.", len(ids))
    covered = f"{held_out[filled(known)].sum() / held_out.sum():.1%}" if held_out.any() else "an unmeasured share"
    log.warning(
        "The LM head keeps %d of its %d tokens, which cover %s of held-out text. A request can also write its prompt's "
        "tokens, and any that its grammar allows. This changes the model's text.",
        *(len(ids), whole, covered),
    )
    return ids


def with_shortlist(graph: Graph, ids: Array) -> tuple[Graph, dict[str, LazyWeight]]:
    product, *after = graph.head_calls
    listing = replace(product, output=_ALL_LOGITS), Call("Shortlist", (_ALL_LOGITS, _TOKENS), product.output)
    calls = *graph.calls[: -len(graph.head_calls)], *listing, *after
    return replace(graph, calls=calls), {_TOKENS: LazyWeight.of(ids.astype(np.float32))}
