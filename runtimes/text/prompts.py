"""A bundle's tokenizer and chat template."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

from tokenizers import Tokenizer

from edgekit.errors import InputError
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import CHAT_TEMPLATE, TOKENIZER, damaged
from edgekit.runtimes.text.chat_template import WORKER, ChatTemplate
from edgekit.runtimes.text.detokenizer import Detokenizer
from edgekit.runtimes.text.tools import as_template_call, in_plain_messages

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]


class TextCodec:
    def __init__(self, bundle: Bundle, date: datetime | None = None) -> None:
        self._date, self._template_source = date, bundle.read_text(CHAT_TEMPLATE)
        if self._template_source:
            WORKER.start()
        try:
            self._tokenizer = Tokenizer.from_str(bundle.read_text(TOKENIZER) or "")
        except Exception as error:  # the library raises nothing narrower
            raise damaged(bundle.folder, f"{TOKENIZER} is not valid ({error})") from error
        self._special_tokens = bundle.manifest.special_tokens

    def encode_raw(self, text: Prompt) -> list[int]:
        ids: Any = text
        if isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids):
            return list(ids)
        if not isinstance(text, str):
            raise InputError("A raw prompt must be a string, or a list of token ids.")
        return self._encode(text, add_special_tokens=True)

    def encode_chat(
        self, prompt: Prompt, system: str | None, template_args: Mapping[str, Any], tools: Sequence[dict[str, Any]] = ()
    ) -> list[int]:
        text = self.render_chat(prompt, system, template_args, tools)
        return self.encode_plain(text)  # the template adds special tokens

    def render_chat(
        self, prompt: Prompt, system: str | None, template_args: Mapping[str, Any], tools: Sequence[dict[str, Any]] = ()
    ) -> str:
        messages = _as_messages(prompt, system)
        if self._template.takes_tools:
            return self._template.render(messages, {**template_args, "tools": tools} if tools else template_args)
        if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            messages = in_plain_messages(messages, list(tools))
        return self._template.render(messages, template_args)

    def token_text(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=False)

    def detokenizer(self, stop: str | Sequence[str] | None, preceding: list[int]) -> Detokenizer:
        strings = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
            raise InputError(f"stop must be one or more strings that are not empty, not {stop!r}.")
        return Detokenizer(self._tokenizer, list(strings), preceding)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise InputError("This model has no chat template. Pass --raw (raw=True) to have it continue the text.")
        return ChatTemplate(self._template_source, self._special_tokens, self._date)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode: it holds {text[error.start]!r}.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def without_oldest_turns(
    messages: Sequence[Mapping[str, Any]], encode: Callable[[Prompt], list[int]], room: int
) -> list[int]:
    """Encodes a chat, dropping its oldest turns until it fits in `room` tokens. A turn starts at a user's message.

    The system message and the last turn stay. Half the room is freed at a time, so that the cached prefix lasts.
    """
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not starts:
        return encode(messages)

    @functools.cache
    def from_turn(turn: int) -> list[int]:
        return encode([*messages[: starts[0]], *messages[starts[turn] :]])

    def first_within(length: int) -> int:
        return bisect_left(range(len(starts) - 1), True, key=lambda turn: len(from_turn(turn)) <= length)

    whole, step = len(from_turn(0)), max(1, room // 2)
    return from_turn(first_within(whole - math.ceil((whole - room) / step) * step))


def _as_messages(prompt: Prompt, system: str | None) -> list[Mapping[str, Any]]:
    if not isinstance(prompt, Sequence):
        raise InputError(f"A prompt must be a string or a list of messages, not {type(prompt).__name__}.")
    if not prompt:
        raise InputError("The prompt is empty.")
    messages: list[Mapping[str, Any]] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
    for number, message in enumerate(messages, 1):
        if isinstance(message, Mapping) and (calls := message.get("tool_calls")):
            called = [as_template_call(call) for call in (calls if isinstance(calls, Sequence) else [None])]
            message = messages[number - 1] = {**message, "content": message.get("content") or "", "tool_calls": called}
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise InputError(f'Message {number} must be a dictionary with a "role" and a "content", both strings.')
    if system is None:
        return messages
    if messages[0]["role"] == "system":
        raise InputError("The messages already start with a system message, so `system` cannot be given too.")
    return [{"role": "system", "content": system}, *messages]
