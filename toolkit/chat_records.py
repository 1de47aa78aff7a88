"""Reads a record as a conversation, in OpenAI's, ShareGPT's or Alpaca's form."""

import json
from collections.abc import Mapping
from typing import Any

from edgekit.errors import InputError
from edgekit.records import PROMPT_KEYS
from edgekit.runtimes.text.conversations import Conversation
from edgekit.runtimes.text.messages import Message, as_messages
from edgekit.runtimes.text.tools import Tools

TURN_KEYS = PROMPT_KEYS[:3]
REPLY_KEYS = ("output", "response", "completion")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}


def read_conversation(fields: Mapping[str, Any]) -> Conversation:
    """The last turn is the reply, if it is the assistant's. Of Spec-Bench's `turns`, only the first counts."""
    if (key := next((key for key in PROMPT_KEYS if key in fields), None)) is None:
        raise InputError('expected {"prompt": "A question"}, or its turns, messages or conversations.')
    turns = _turns(fields[key], key, "user")
    if key == "instruction" and turns and (given := first_value(fields.get("input") or fields.get("context"))):
        turns[-1]["content"] += f"\n\n{given}"
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise InputError(f"its {key} holds no text from a user.")
    if turns[-1]["role"] != "assistant":
        turns += _turns(next(filter(None, map(fields.get, REPLY_KEYS)), []), "reply", "assistant")
    turns[:0] = _history(fields.get("history"))
    if (system := first_value(fields.get("system") or fields.get("system_prompt"))) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    tools = _from_json(fields.get("tools") or fields.get("functions") or [], "tools")
    Tools(tools, "auto")  # checked now, while the record's place is known
    messages = as_messages(turns, None)
    reply = messages.pop() if messages[-1]["role"] == "assistant" else None
    is_single = len(messages) == 1 and messages[0].keys() == {"role", "content"}
    return Conversation(messages[0]["content"] if is_single else messages, tools, reply)


def is_chat(fields: Mapping[str, Any]) -> bool:
    """Whether a record of a corpus has turns, and so is more than text."""
    turns = next((fields[key] for key in PROMPT_KEYS if key in fields), None)
    has_roles = isinstance(turns, list) and any(isinstance(turn, dict) for turn in turns)
    return has_roles or (isinstance(turns, str) and bool(turns.strip()) and any(map(fields.get, REPLY_KEYS)))


def first_value(value: object) -> str:
    first = value[0] if isinstance(value, list) and value else value
    return str(first) if isinstance(first, str | int | float) else ""


def _turns(value: object, key: str, role: str) -> list[Message]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if items and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items):
        return list(map(_message, items))
    if role == "assistant":
        return [{"role": role, "content": _as_text(value)}] if items else []
    if key not in TURN_KEYS and len(items) > 1 and isinstance(items[0], str):
        raise InputError(f"its {key} is a list. Make each prompt a record of its own.")
    return [{"role": role, "content": items[0]}] if items and isinstance(items[0], str) else []


def _message(turn: Mapping[str, Any]) -> Message:
    named = str(turn.get("role", turn.get("from"))).strip().lower()
    if named not in _ROLES:
        raise InputError(f"a turn has the role {named!r}. The roles are system, user, assistant and tool.")
    content = turn.get("content", turn.get("value"))
    message = {key: value for key, value in turn.items() if key not in ("from", "value", "function_call", "weight")}
    if call := turn.get("function_call"):
        message["tool_calls"] = [call]
    elif named == "function_call":
        calls, content = _from_json(content, "function_call"), ""
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        content = "".join(first_value(part.get("text")) for part in content)
    return message | {"role": _ROLES[named], "content": _as_text(content)}


def _history(pairs: object) -> list[Message]:
    """Alpaca's earlier turns."""
    turns: list[Message] = []
    for pair in pairs if isinstance(pairs, list) else ():
        match pair:
            case [str(asked), str(answered)]:
                turns += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
            case {"role": _} | {"from": _}:
                turns.append(_message(pair))
            case _:
                raise InputError("its history must hold pairs of a question and an answer.")
    return turns


def _as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _from_json(value: Any, key: str) -> Any:
    """Tables and ShareGPT hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"its {key} is not valid JSON.") from error
