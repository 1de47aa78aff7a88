"""Reads a record as a conversation, in OpenAI's, ShareGPT's or Alpaca's form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from edgekit.errors import InputError
from edgekit.records import PROMPT_KEYS
from edgekit.runtimes.text.conversations import Conversation
from edgekit.runtimes.text.messages import Message, as_messages
from edgekit.runtimes.text.tools import Tools

TURN_KEYS = (*PROMPT_KEYS[:3], "conversation")
REPLY_KEYS = ("output", "response", "completion")
_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(_CALLERS, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
_UNREAD_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "thinking", "reasoning")


def read_conversation(fields: Mapping[str, Any]) -> Conversation:
    """The last turn is the reply, if it is the assistant's. Of Spec-Bench's `turns`, only the first counts."""
    key, value = _prompt(fields)
    if key is None:
        raise InputError('expected {"prompt": "A question"}, or its turns, messages or conversations.')
    turns = _turns(value, key, "user")
    if key in ("instruction", "question") and turns and (given := fields.get("input") or fields.get("context")):
        turns[-1]["content"] = "\n\n".join(filter(None, [turns[-1]["content"], _content(given)]))
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise InputError(f"its {key} holds no text from a user.")
    if turns[-1]["role"] == "assistant" and not (turns[-1]["content"] or turns[-1].get("tool_calls")):
        turns.pop()  # a place for the answer
    if turns[-1]["role"] != "assistant":
        turns += _turns(_first_filled(fields, REPLY_KEYS)[1], "reply", "assistant")
    after_system = int(turns[0]["role"] == "system")
    turns[after_system:after_system] = _history(fields.get("history"))
    if (system := fields.get("system") or fields.get("system_prompt")) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": _content(system)})
    tools = _from_json(fields.get("tools") or fields.get("functions") or [], "tools") or []
    Tools(tools, "auto")  # checked now, while the record's place is known
    messages = as_messages(turns, None)
    reply = messages.pop() if messages[-1]["role"] == "assistant" else None
    is_single = len(messages) == 1 and messages[0].keys() == {"role", "content"}
    return Conversation(messages[0]["content"] if is_single else messages, tools, reply)


def is_chat(fields: Mapping[str, Any]) -> bool:
    """Whether a record of a corpus has turns, and so is more than text."""
    if isinstance(value := _prompt(fields)[1], list):
        return any(isinstance(turn, dict) and ("role" in turn or _role(turn) in _ROLES) for turn in value)
    return isinstance(value, str) and bool(value.strip() and _first_filled(fields, REPLY_KEYS)[0])


def first_value(value: object) -> str:
    first = value[0] if isinstance(value, list) and value else value
    return str(first) if isinstance(first, str | int | float) else ""


def _first_filled(fields: Mapping[str, Any], keys: Sequence[str]) -> tuple[str | None, Any]:
    """A table gives every record all its columns, and leaves those of other forms null or empty."""
    return next(((key, fields[key]) for key in keys if fields.get(key) not in (None, "", [])), (None, None))


def _prompt(fields: Mapping[str, Any]) -> tuple[str | None, Any]:
    keys = [key for key in (*PROMPT_KEYS, *TURN_KEYS) if key in fields]
    key, value = _first_filled(fields, keys)
    if key in TURN_KEYS and isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value):
        value = _from_json(value, key)
    return key or next(iter(keys), None), value


def _turns(value: object, key: str, role: str) -> list[Message]:
    items: list[Any] = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    roles = [_role(item) if isinstance(item, dict) else "" for item in items]
    # A reply in JSON may have a role or a sender too, such as {"from": "dock", "to": "lab"}.
    if items and all(roles) and (role == "user" or _ROLES.keys() & roles):
        return [_message(x) for x in items if _role(x) != "system" or any(x.get(y) is not None for y in _CONTENT_KEYS)]
    if role == "assistant":
        return [{"role": role, "content": _content(value)}] if items else []
    if key not in TURN_KEYS and len(items) > 1 and isinstance(items[0], str):
        raise InputError(f"its {key} is a list. Make each prompt a record of its own.")
    return [{"role": role, "content": _as_text(items[0])}] if items and isinstance(items[0], str) else []


def _role(turn: Mapping[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from") or "").strip().lower()


def _message(turn: Mapping[str, Any]) -> Message:
    if (named := _role(turn)) not in _ROLES:
        raise InputError(f"a turn has the role {named!r}. The roles are system, user, assistant and tool.")
    content = _first_filled(turn, _CONTENT_KEYS)[1]
    message = {
        key: value for key, value in turn.items() if key not in (*_CONTENT_KEYS, "from", "function_call", "weight")
    }
    calls = turn.get("tool_calls") or turn.get("function_call")
    if named in _CALLERS and not calls:
        calls, content = content, ""
    if calls := _from_json(calls or None, "call"):
        message["tool_calls"] = list(map(_with_arguments, calls if isinstance(calls, list) else [calls]))
    else:
        message.pop("tool_calls", None)
    return message | {"role": _ROLES[named], "content": _content(content)}


def _with_arguments(call: Any) -> Any:
    """Llama's calls have `parameters`, and a call that needs no arguments may leave them out."""
    if not (isinstance(call, dict) and isinstance(function := call.get("function") or call, dict)):
        return call
    return call | {"function": function | {"arguments": function.get("arguments") or function.get("parameters")}}


def _content(value: object) -> str:
    """The text of a list of parts. Any other value is JSON, such as a tool's result."""
    parts: list[Any] = value if isinstance(value, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if "tool_use" in kinds or "tool_result" in kinds:
        raise InputError("a turn has a tool_use or tool_result part. Save calls as tool_calls, and results as turns.")
    if parts and all(kind in (*_TEXT_PARTS, *_UNREAD_PARTS) for kind in kinds):
        value = "".join(first_value(part.get("text")) for part in parts if part["type"] in _TEXT_PARTS)
    return _as_text(value)


def _history(pairs: object) -> list[Message]:
    """Alpaca's earlier turns."""
    turns: list[Message] = []
    for pair in pairs if isinstance(pairs, list) else ():
        match pair:
            case [str(asked), str(answered)]:
                turns += [*_turns(asked, "history", "user"), *_turns(answered, "history", "assistant")]
            case {"role": _} | {"from": _}:
                turns.append(_message(pair))
            case _:
                raise InputError("its history must hold pairs of a question and an answer.")
    return turns


def _as_text(value: object) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can spell half a pair


def _from_json(value: Any, key: str) -> Any:
    """Tables and ShareGPT hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"its {key} is not valid JSON.") from error
