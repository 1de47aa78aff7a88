"""A bundle's tokenizer and chat templates."""

import json
import math
import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from edgekit.errors import BundleError, InputError
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import (
    CHAT_TEMPLATE,
    RESPONSE_TEMPLATE,
    TEXT_FILES,
    TOKENIZER,
    TOOL_USE_TEMPLATE,
)
from edgekit.runtimes.bundle.vision import VisionSpec
from edgekit.runtimes.lazy import lazy_property
from edgekit.runtimes.text.answer_format import AnswerFormat
from edgekit.runtimes.text.answer_forms import THINK
from edgekit.runtimes.text.chat_template import WORKER, MessagesRefusedError
from edgekit.runtimes.text.control_tokens import ControlTokens, unescaped
from edgekit.runtimes.text.encoder import encode
from edgekit.runtimes.text.histories import Histories
from edgekit.runtimes.text.messages import Message, Prompt, as_messages
from edgekit.runtimes.text.picture_parts import PartsTemplate
from edgekit.runtimes.text.response_template import ResponseTemplate

_END = str(secrets.randbits(96))
_SAMPLE_CHAT = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


class Chat(NamedTuple):
    text: str
    """As rendered, with the messages' spellings of control tokens escaped."""
    continued: str = ""
    """Its end, if that is the start of the answer."""

    @property
    def unescaped(self) -> str:
        return unescaped(self.text)


class TextCodec:
    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str | None],
        special_names: Mapping[str, str],
        date: datetime | None = None,
        vision: VisionSpec | None = None,
    ) -> None:
        """`templates` are by a bundle's file names. `special_names` are a template's variables, such as `bos_token`."""
        self.tokenizer, self._date, self._special_names = tokenizer, date, special_names
        self._source, self._tool_source = templates.get(CHAT_TEMPLATE), templates.get(TOOL_USE_TEMPLATE)
        self._response_template, self.has_template = templates.get(RESPONSE_TEMPLATE), self._source is not None
        added = self.tokenizer.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        self.special_tokens = {id_: token.content for id_, token in added.items() if token.special}
        self._histories: dict[str, Histories] = {}
        self._vision = vision

    @classmethod
    def of(cls, bundle: Bundle, date: datetime | None = None) -> "TextCodec":
        texts = {name: bundle.read_text(name) for name in TEXT_FILES if name != TOKENIZER}
        if texts[CHAT_TEMPLATE]:
            WORKER.start()
        return cls(bundle.tokenizer, texts, bundle.manifest.special_tokens, date, bundle.manifest.vision)

    def encode_raw(self, text: Prompt) -> list[int]:
        ids: Any = text
        if isinstance(ids, list) and all(type(token) is int and token >= 0 for token in ids):
            return list(ids)
        if not isinstance(text, str):
            raise InputError("A raw prompt must be a string, or a list of token ids.")
        return encode(self.tokenizer, text, add_special_tokens=True)

    def encode_plain(self, text: str) -> list[int]:
        return encode(self.tokenizer, text)

    def render_chat(
        self, prompt: Prompt, system: str | None, template_args: Mapping[str, Any], tools: Sequence[Message] = ()
    ) -> Chat:
        # A variable such as `bos_token` is there to name a special token.
        names = {name: value for name, value in template_args.items() if name in self._special_names}
        try:
            given = as_messages(prompt, system), template_args, tools
            messages, arguments, tools = self.control_tokens.escaped(given)
        except RecursionError as error:
            raise InputError("The messages or the template's arguments are nested too deeply.") from error
        arguments |= names
        histories = self._histories_of(bool(tools) or "tools" in arguments)
        if not arguments.get("continue_final_message"):
            return Chat(self._render(histories, messages, tools, arguments))
        if arguments.get("add_generation_prompt") or arguments["continue_final_message"] is not True:
            raise InputError("continue_final_message must be true or false, and excludes add_generation_prompt.")
        # The space shows whether the template trims the message's end.
        last = messages[-1] | {"content": f"{messages[-1]['content']}{_END} "}
        rendered = self._render(histories, [*messages[:-1], last], tools, arguments | {"add_generation_prompt": False})
        text, found, rest = rendered.rpartition(_END)
        if not found:
            raise InputError("continue_final_message cannot apply: the chat template leaves the last message out.")
        text = text if rest.startswith(" ") else text.rstrip()
        return Chat(text, text[text.rfind(messages[-1]["content"].strip()) :])

    @lazy_property
    def answer_format(self) -> AnswerFormat:
        try:
            own = None if self._response_template is None else ResponseTemplate(json.loads(self._response_template))
        except (ValueError, RecursionError) as error:
            raise BundleError(f"The bundle's {RESPONSE_TEMPLATE} is not valid ({error}). Export it again.") from error
        return AnswerFormat((self._tool_source or "") + (self._source or ""), self.added_tokens, own)

    @lazy_property
    def control_tokens(self) -> ControlTokens:
        """The special tokens, and any other added token that marks a turn, as DeepSeek's do."""
        try:
            sample = self._histories_of(has_tools=False).render(list(_SAMPLE_CHAT), (), {})
        except MessagesRefusedError:
            sample = ""
        thinking = self.answer_format.reasoning or THINK  # an earlier answer may hold these
        turns = {text for text in self.added_tokens if text in sample and text.strip()[:1] in ("<", "[")}
        turns -= {thinking.opening, thinking.closing}
        if vision := self._vision:
            turns |= {text for text in self.added_tokens if text in vision.marker + vision.placeholder and text.strip()}
        return ControlTokens(self.tokenizer, {*self.special_tokens.values(), *turns})

    def _histories_of(self, has_tools: bool) -> Histories:
        if (source := (has_tools and self._tool_source) or self._source) is None:
            raise InputError("This model has no chat template. Pass --raw (raw=True) to have it continue the text.")
        if source not in self._histories:
            template = PartsTemplate(source, self._special_names, self._date)
            template.marker = self._vision.marker if self._vision else ""
            self._histories[source] = Histories(template, source, self.answer_format.written_form)
        return self._histories[source]

    @staticmethod
    def _render(histories: Histories, messages: list[Message], tools: Sequence[Message], arguments: Message) -> str:
        try:
            return histories.render(messages, tools, arguments)
        except MessagesRefusedError as error:  # it may quote a message
            raise InputError(unescaped(str(error))) from None


def without_oldest_turns(messages: Sequence[Any], length: Callable[[Prompt], int], room: int) -> Prompt:
    """Drops a chat's oldest turns until it fits in `room` tokens. A turn starts at a user's message.

    The system message and the last turn stay. Half the room is freed at a time, so that the cached prefix lasts.
    """
    if (whole := length(messages)) <= room:
        return messages
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not starts:
        return messages

    def from_turn(turn: int) -> Prompt:
        return [*messages[: starts[0]], *messages[starts[turn] :]]

    step = max(1, room // 2)
    most = whole - math.ceil((whole - room) / step) * step
    return from_turn(bisect_left(range(len(starts) - 1), True, key=lambda turn: length(from_turn(turn)) <= most))
