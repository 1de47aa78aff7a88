"""The bytes that each token stands for, which need not be whole characters."""

import re
from collections.abc import Iterable

from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ANCHOR = "a"  # decoded ahead of a token, since decoders strip the space that starts a text


def _byte_level_letters() -> dict[str, int]:
    """A printable byte is its own letter. The others take the letters from U+0100 on, in order."""
    letters = sorted(ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    return dict(zip(letters, [*printable, *sorted(set(range(256)).difference(printable))], strict=True))


_LETTERS = _byte_level_letters()


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer, stop_tokens: Iterable[int] = ()) -> None:
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder
        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(token for token in added if added[token].special).union(stop_tokens)
        """The tokens that add nothing to an answer's text."""

    def __getitem__(self, token: int) -> bytes:
        """What the token spells in the middle of a text. Empty for an id that only pads the vocabulary."""
        if (piece := self._tokenizer.id_to_token(token)) is None:
            return b""
        text: str = self._decoder.decode([_ANCHOR, piece]).removeprefix(_ANCHOR) if self._decoder else f" {piece}"
        if "\ufffd" in text:  # part of a character, which the decoder cannot return
            if fallback := _FALLBACK.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if _LETTERS.keys() >= set(piece):
                return bytes(_LETTERS[letter] for letter in piece)
        return text.encode()
