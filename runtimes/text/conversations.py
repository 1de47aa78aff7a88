"""A record of a user's data: what the model is given, and perhaps what it should answer."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from edgekit.runtimes.backends.checkpoints import common_length
from edgekit.runtimes.text.messages import Message
from edgekit.runtimes.text.prompts import TextCodec
from edgekit.runtimes.text.tools import Tools

_Self = TypeVar("_Self", bound="Conversation")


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
        return self._encode(codec, self.messages, {}) if codec.has_template else codec.encode_raw(self.text)

    def encode_whole(self, codec: TextCodec, template_args: Message | None = None) -> list[int]:
        arguments = (template_args or {}) | {"add_generation_prompt": not self.reply}
        return self._encode(codec, self.messages + ([self.reply] if self.reply else []), arguments)

    def assistant_positions(
        self, codec: TextCodec, whole: list[int], template_args: Message, stop_tokens: Container[int]
    ) -> list[int]:
        """Where `whole`, or as much of its start as is given, has tokens that the assistant writes."""
        messages, positions = self.messages + ([self.reply] if self.reply else []), set[int]()

        def shared(count: int, opens_answer: bool) -> int:
            tokens = self._encode(codec, messages[:count], template_args | {"add_generation_prompt": opens_answer})
            return common_length(tokens, whole)

        for index, message in enumerate(messages):
            if message["role"] == "assistant" and any(each["role"] == "user" for each in messages[:index]):
                if (start := shared(index, True)) >= len(whole):
                    break
                ends = (place + 1 for place in range(start, len(whole)) if whole[place] in stop_tokens)
                positions.update(range(max(start, 1), next(ends, 0) or shared(index + 1, False)))
        return sorted(positions)

    def _encode(self, codec: TextCodec, messages: list[Message], arguments: Message) -> list[int]:
        return codec.encode_chat(messages, None, arguments, Tools(self.tools, "auto").described)
