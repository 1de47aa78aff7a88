"""A bundle's tokenizer and chat template."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tokenizers import Tokenizer

from edgekit.errors import InputError
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import CHAT_TEMPLATE, TOKENIZER, damaged
from edgekit.runtimes.text.chat_template import ChatTemplate
from edgekit.runtimes.text.detokenizer import Detokenizer

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_REMEMBERED_PIECES = 16_384


class TextCodec:
    def __init__(self, bundle: Bundle) -> None:
        try:
            self._tokenizer = Tokenizer.from_str(bundle.read_text(TOKENIZER) or "")
        except Exception as error:  # the library raises nothing narrower
            raise damaged(bundle.folder, f"{TOKENIZER} is not valid ({error})") from error
        self._decode = functools.lru_cache(_REMEMBERED_PIECES)(self._tokenizer.decode)
        self._template_source = bundle.read_text(CHAT_TEMPLATE)
        self._special_tokens = bundle.manifest.special_tokens

    def encode_raw(self, text: Prompt) -> list[int]:
        if not isinstance(text, str):
            raise InputError("A raw prompt must be a string.")
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, prompt: Prompt, system: str | None, template_args: Mapping[str, Any]) -> list[int]:
        return self.encode_plain(self.render_chat(prompt, system, template_args))  # which has the special tokens

    def render_chat(self, prompt: Prompt, system: str | None, template_args: Mapping[str, Any]) -> str:
        return self._template.render(_as_messages(prompt, system), template_args)

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=False)

    def detokenizer(self, stop: str | Sequence[str] | None, preceding: list[int]) -> Detokenizer:
        strings = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
            raise InputError(f"stop must be one or more strings that are not empty, not {stop!r}.")
        return Detokenizer(self._decode, list(strings), preceding)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise InputError("This model has no chat template. Pass --raw (raw=True) to have it continue the text.")
        return ChatTemplate(self._template_source, self._special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode: it holds {text[error.start]!r}.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def _as_messages(prompt: Prompt, system: str | None) -> list[Mapping[str, Any]]:
    if not isinstance(prompt, Sequence):
        raise InputError(f"A prompt must be a string or a list of messages, not {type(prompt).__name__}.")
    if not prompt:
        raise InputError("The prompt is empty.")
    messages: list[Mapping[str, Any]] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise InputError(f'Message {number} must be a dictionary with a "role" and a "content", both strings.')
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise InputError("The messages already start with a system message, so `system` cannot be given too.")
    return [{"role": "system", "content": system}, *messages]
