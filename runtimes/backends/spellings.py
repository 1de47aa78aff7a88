"""The other tokens that spell a token's word. An answer seldom spaces a word as its prompt did."""

from contextlib import suppress

from tokenizers import Tokenizer

_BYTE_SPACE, _PIECE_SPACE = "\u0120", "\u2581"
"""A space in byte-level BPE and in SentencePiece."""


def spellings(tokenizer: Tokenizer, token: int) -> set[int]:
    """The token, and those of its text with and without a space before it, as it is and in lower case."""
    own_space = _BYTE_SPACE if tokenizer.token_to_id(_PIECE_SPACE) is None else _PIECE_SPACE
    word, found = (tokenizer.id_to_token(token) or "").lstrip(own_space), {token}
    for text in {word, word.lower() if word.isascii() else word} - {""}:
        for space in ("", own_space):
            with suppress(Exception):  # for a text that it cannot spell, the library raises nothing narrower
                found |= {piece.id for piece in tokenizer.model.tokenize(space + text)}
    return found
