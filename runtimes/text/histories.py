"""Renders a conversation so that the model sees its tools, its calls and their results, whatever its template lacks.

A template that silently leaves something out is found by trying samples on it. One that refuses gets plainer messages.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from edgekit.runtimes.lazy import lazy_property
from edgekit.runtimes.text.answer_format import SAMPLE_CALL
from edgekit.runtimes.text.answer_forms import CallForm
from edgekit.runtimes.text.chat_template import ChatTemplate, MessagesRefusedError
from edgekit.runtimes.text.messages import REASONING_KEYS, Message, as_messages
from edgekit.runtimes.text.tools import ToolCall, call_id

_Rewrite: TypeAlias = Callable[[list[Message]], list[Message]]
_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, answer with nothing but:
{call}
If no function is needed, or once you have its result, answer in words."""
_SAMPLE_ARGUMENTS = {"type": "object", "properties": {"x": {"type": "string", "description": "A"}}, "required": ["x"]}
_SAMPLE_TOOL = {"name": "sample_tool", "description": "SampleAbout", "parameters": _SAMPLE_ARGUMENTS}
_ASK: Message = {"role": "user", "content": "Hello"}
_RULE = {"role": "system", "content": "SampleRule"}
_SAMPLE_CALLS = as_messages(
    [
        _ASK,
        {"role": "assistant", "tool_calls": [ToolCall("sample_tool", {"x": f"SampleValue{n}"}) for n in range(2)]},
        *({"role": "tool", "content": f"SampleResult{n}"} for n in range(2)),
    ],
    None,
)
_OPTIONAL_OF_A_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Histories:
    def __init__(self, template: ChatTemplate, source: str, form: CallForm) -> None:
        self._template, self._form = template, form
        self._reasoning_keys = [key for key in REASONING_KEYS if re.search(rf"""[."']{key}\b""", source)]

    def render(self, messages: list[Message], tools: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        listings = [arguments]
        if tools and self._lists_tools:
            filled = [tool | {"function": _OPTIONAL_OF_A_TOOL | tool["function"]} for tool in tools]
            listings = [{**arguments, "tools": each} for each in ([tools] if filled == tools else [tools, filled])]
        elif tools:
            messages = self._with_tools_described(messages, tools)
        refusals = []
        for shape in self._shapes([self._with_reasoning(message) for message in messages]):
            for listing in listings:
                try:
                    return self._template.render(shape, listing)
                except MessagesRefusedError as error:
                    refusals.append(error)
        raise refusals[0]

    def _shapes(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The conversation, ever plainer."""
        if any(message["role"] == "system" for message in messages[1:]) and not self._shows_every_system:
            messages = _in_turns(messages)
        if messages[0]["role"] == "system" and not (
            self._shows_system_after_results if messages[-1]["role"] == "tool" else self._shows_system
        ):
            messages = _without_system_role(messages)
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            if rewrite := self._rewrite_of_calls:
                yield rewrite(messages)
                yield (strict := _in_turns(_with_short_ids(rewrite(messages))))
                yield _with_results_answered(strict)
            messages = _results_as_user(self._calls_as_content(messages))
        yield messages
        yield _in_turns(messages)
        yield _in_turns(_without_system_role(messages))

    @lazy_property
    def _lists_tools(self) -> bool:
        return self._shows([_ASK], ["SampleAbout"])

    @lazy_property
    def _shows_system(self) -> bool:
        return self._shows([_RULE, _ASK], ["SampleRule"], has_tools=False)

    @lazy_property
    def _shows_every_system(self) -> bool:
        later = [{"role": "system", "content": f"SampleLater{number}"} for number in range(2)]
        messages = [_RULE, later[0], _ASK, {"role": "assistant", "content": "Yes"}, later[1], _ASK]
        return self._shows(messages, ["SampleRule", "SampleLater0", "SampleLater1"], has_tools=False)

    @lazy_property
    def _shows_system_after_results(self) -> bool:
        """Mistral Nemo puts it in the last message, and only if that is the user's."""
        rewrite = self._rewrite_of_calls
        return self._shows([_RULE, *rewrite(_SAMPLE_CALLS)], ["SampleRule"]) if rewrite else self._shows_system

    @lazy_property
    def _rewrite_of_calls(self) -> _Rewrite | None:
        """The least change after which the template shows two calls and their results, with the tool's own role."""
        wanted = [f"Sample{kind}{number}" for kind in ("Value", "Result") for number in range(2)]
        rewrites: list[_Rewrite] = [list, _one_call_a_message, _arguments_as_text, self._calls_as_content]
        # A template that knows no tools may still print any role, but its model has never seen that one.
        return next((x for x in rewrites if self._lists_tools and self._shows(x(_SAMPLE_CALLS), wanted)), None)

    def _shows(self, messages: list[Message], wanted: list[str], has_tools: bool = True) -> bool:
        tools = [{"type": "function", "function": _SAMPLE_TOOL}] if has_tools else None
        try:
            rendered = self._template.render(messages, {"tools": tools})
        except MessagesRefusedError:
            return False
        return all(text in rendered for text in wanted)

    def _with_reasoning(self, message: Message) -> Message:
        """The message with its reasoning under the keys that the template reads."""
        if "reasoning_content" not in message:
            return message
        # gpt-oss shows the words beside a call as its reasoning, and refuses to have both.
        is_taken = bool(message["content"] and "tool_calls" in message)
        keys = [key for key in self._reasoning_keys if not (is_taken and key == "thinking")]
        return message | dict.fromkeys(keys, message["reasoning_content"])

    def _with_tools_described(self, messages: list[Message], tools: Sequence[Message]) -> list[Message]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        described = _INSTRUCTIONS.format(tools=listed, call=self._form.write([SAMPLE_CALL]))
        if messages[0]["role"] == "system":
            described, messages = f"{messages[0]['content']}\n\n{described}", messages[1:]
        return [{"role": "system", "content": described}, *messages]

    def _calls_as_content(self, messages: list[Message]) -> list[Message]:
        rewritten = [dict(message) for message in messages]
        for message in rewritten:
            if calls := message.pop("tool_calls", None):
                message["content"] += self._form.write([ToolCall(**x["function"], id=x["id"]) for x in calls])
        return rewritten


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Makes several calls and their results into pairs of one call and its result."""
    rewritten: list[Message] = []
    waiting: list[Message] = []  # in reverse
    for message in messages:
        if waiting and message["role"] != "tool":
            rewritten, waiting = rewritten + waiting[::-1], []
        elif waiting and rewritten[-1]["role"] == "tool":
            rewritten.append(waiting.pop())
        if calls := message.get("tool_calls"):
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[:0:-1]]
            message = message | {"tool_calls": calls[:1]}
        rewritten.append(message)
    return rewritten + waiting[::-1]


def _with_calls(messages: list[Message], change: Callable[[Message], Message]) -> list[Message]:
    return [x | {"tool_calls": list(map(change, x["tool_calls"]))} if "tool_calls" in x else x for x in messages]


def _arguments_as_text(messages: list[Message]) -> list[Message]:
    def change(call: Message) -> Message:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return _with_calls(messages, change)


def _with_short_ids(messages: list[Message]) -> list[Message]:
    def short(identity: object) -> object:
        return identity if re.fullmatch("[a-zA-Z0-9]{9}", str(identity)) else call_id(str(identity))

    messages = _with_calls(messages, lambda call: call | {"id": short(call["id"])})
    return [x | {"tool_call_id": short(x.get("tool_call_id"))} if x["role"] == "tool" else x for x in messages]


def _with_results_answered(messages: list[Message]) -> list[Message]:
    """Mistral's turns must alternate, and there a call and its result are no turn."""
    rewritten: list[Message] = []
    for message in messages:
        if message["role"] == "user" and rewritten and rewritten[-1]["role"] == "tool":
            rewritten.append({"role": "assistant", "content": "..."})
        rewritten.append(message)
    return rewritten


def _results_as_user(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for message, following in zip(messages, [*messages[1:], _ASK], strict=True):
        if message["role"] == "tool":
            ending = "" if following["role"] == "tool" else "\nUse that to answer me."
            message = {"role": "user", "content": f"The function returned: {message['content']}{ending}"}
        rewritten.append(message)
    return rewritten


def _without_system_role(messages: list[Message]) -> list[Message]:
    return _in_turns([x | {"role": "user"} if x["role"] == "system" else x for x in messages])


def _in_turns(messages: list[Message]) -> list[Message]:
    """Joins messages in one role, but for results and for those that come after a call.

    Empty answers go, and a system message in the middle becomes the user's.
    """
    turns: list[list[Message]] = []
    for message in messages:
        last = turns[-1][-1] if turns else {}
        if message["role"] == "assistant" and not (message["content"] or "tool_calls" in message):
            continue
        if message["role"] == "system" and last.get("role", "system") != "system":
            message = message | {"role": "user"}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[-1] | {"content": "\n\n".join(x["content"] for x in turn if x["content"])} for turn in turns]
