"""A record of a user's data: what the model is given, and perhaps what it should answer."""

import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from edgekit.runtimes.backends.checkpoints import common_length
from edgekit.runtimes.text.messages import Message
from edgekit.runtimes.text.prompts import TextCodec
from edgekit.runtimes.text.tools import Tools

_Self = TypeVar("_Self", bound="Conversation")
_MARK = str(secrets.randbits(96))


@dataclass(frozen=True)
class Conversation:
    prompt: str | list[Message]
    """A string is one user's message."""
    tools: list[Any] = field(default_factory=list)
    reply: Message | None = None

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def text(self) -> str:
        """The user's last message."""
        return next(str(each["content"]) for each in reversed(self.messages) if each["role"] == "user")

    def with_system(self: _Self, system: str | None) -> _Self:
        """With this system message, unless it has its own."""
        if system is None or self.messages[0]["role"] == "system":
            return self
        return replace(self, prompt=[{"role": "system", "content": system}, *self.messages])

    def as_request(self, **options: Any) -> tuple[str | list[Message], dict[str, Any]]:
        """The prompt and the options for `Model.generate`. A raw prompt is the user's last message alone."""
        return (self.text, options) if options.get("raw") else (self.prompt, options | {"tools": self.tools})

    def encode_prompt(self, codec: TextCodec) -> list[int]:
        if not codec.has_template:
            return codec.encode_raw(self.text)
        return codec.control_tokens.encode(self._render(codec, {}, self.messages, True))

    def encode_whole(self, codec: TextCodec, template_args: Message | None = None) -> list[int]:
        render = partial(self._render, codec, template_args or {})
        text = _answered(render, self.messages, self.reply) if self.reply else render(self.messages, True)
        return codec.control_tokens.encode(text)

    def assistant_positions(
        self, codec: TextCodec, whole: list[int], template_args: Message, stop_tokens: Container[int]
    ) -> list[int]:
        """Where `whole`, or as much of its start as is given, has tokens that the assistant writes.

        An earlier turn is left out if the template has since changed what came before it.
        """
        messages = self.messages + ([self.reply] if self.reply else [])
        render, encode = partial(self._render, codec, template_args), codec.control_tokens.encode
        first = next(index for index, message in enumerate(messages) if message["role"] == "user")
        starts: dict[int, int] = {}
        for index in (index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"):
            prompt = encode(render(messages[:index], True))
            opening = render(_marked(messages[:index]), True).rpartition(_MARK)[2]
            if (asked := len(prompt) - len(encode(opening))) >= len(whole):
                break
            start = common_length(prompt, whole)
            if start >= asked and not any(token in stop_tokens for token in prompt[start:]):
                starts[index] = start
        positions: set[int] = set()
        for (index, start), limit in zip(starts.items(), [*starts.values(), len(whole)][1:], strict=True):
            # gpt-oss ends only its last turn with a stop token.
            end = next((place + 1 for place in range(start, limit) if whole[place] in stop_tokens), None)
            if end is None and index == len(messages) - 1:
                end = limit
            end = end or common_length(encode(render(messages[: index + 1], False)), whole)
            positions.update(range(max(start, 1), end))
        return sorted(positions)

    def _render(self, codec: TextCodec, arguments: Message, messages: list[Message], opens_answer: bool) -> str:
        arguments = arguments | {"add_generation_prompt": opens_answer}
        return codec.render_chat(messages, None, arguments, Tools(self.tools, "auto").described).text


def _marked(messages: list[Message]) -> list[Message]:
    """With a mark at the end of the last one's text, after which a rendering has only what the template adds."""
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _MARK}]


def _answered(render: Callable[[list[Message], bool], str], messages: list[Message], reply: Message) -> str:
    """The prompt as the model is given it, and then the reply.

    One rendering would not do: Mistral's templates drop the system message from a chat that has ended, and Hermes's
    closes a tool's result differently once something follows it.
    """
    prompt, marked = render(messages, True), _marked(messages)
    texts = render(marked, False), render(marked, True), render([*marked, reply], False)
    closing, opening, answer = (text.rpartition(_MARK)[2] for text in texts)
    if not (all(_MARK in text for text in texts) and prompt.endswith(opening)):
        return render([*messages, reply], False)
    if not answer.startswith(opening) and (header := opening.removeprefix(closing)) and header in answer:
        return prompt + answer.partition(header)[2]
    return prompt.removesuffix(opening) + answer
