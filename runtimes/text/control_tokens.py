"""Keeps text that spells a control token from becoming one, so that a message cannot forge a turn.

Such a spelling gets a secret word inside it before the template runs. Any control token in the rendered text is then
the template's own.
"""

import secrets
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from edgekit.runtimes.text.encoder import encode

_BREAK = str(secrets.randbits(96))  # digits, which pass unchanged through a template's filters


def unescaped(text: str) -> str:
    return text.replace(_BREAK, "")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, texts: Collection[str]) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.get_added_tokens_decoder()
        self._texts = {text for text in texts if len(text) > 1}
        self._first_characters = {text[0] for text in self._texts}

    def escaped(self, value: Any) -> Any:
        """A JSON value with every spelling of a control token broken, in its keys too."""
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(each) for each in value]
        if isinstance(value, str) and any(character in value for character in self._first_characters):
            for text in self._texts:
                value = value.replace(text, text[0] + _BREAK + text[1:])
        return value

    def encode(self, rendered: str) -> list[int]:
        """The tokens of a rendered chat. What was escaped gets the tokens that it would have as ordinary text."""
        if _BREAK not in rendered:
            return encode(self._tokenizer, rendered)
        # The tokenizer's twin knows the control tokens by other names, which replace the template's own in the text.
        twin = Tokenizer(self._tokenizer.model)
        twin.normalizer, twin.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        names = {token: self._name(token) for token in self._added}
        twin.add_tokens([_renamed(self._added[token], name) for token, name in names.items()])
        (found,) = self._tokenizer.encode_batch([rendered], add_special_tokens=False)
        pieces, done = [], 0
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            if token in names:
                marker = rendered[start:end].replace(self._added[token].content, names[token])
                pieces += [unescaped(rendered[done:start]), marker]
                done = end
        ids = {twin.token_to_id(name): token for token, name in names.items()}
        return [ids.get(token, token) for token in encode(twin, "".join([*pieces, unescaped(rendered[done:])]))]

    def _name(self, token: int) -> str:
        text = self._added[token].content
        return f"<{token} {_BREAK}>" if text in self._texts else text


def _renamed(token: AddedToken, name: str) -> AddedToken:
    flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(name, **flags)
