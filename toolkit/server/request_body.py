"""Reads an OpenAI request's body as a prompt and the model's options. The model checks their values."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from edgekit.runtimes.option_specs import declared
from edgekit.runtimes.options import GenerationOptions
from edgekit.runtimes.text.messages import Prompt

_DEEPEST = 64
_PASSED_ON = [name for name, (_, spec) in declared(GenerationOptions).items() if spec.http]
_IGNORED = ("model", "metadata", "store", "service_tier")
_NAMING_THE_CLIENT = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
_ONLY_AS = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}, "suffix": "", "modalities": ["text"]}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class CompletionRequest:
    is_chat: bool
    prompt: Prompt
    options: GenerationOptions
    streams: bool
    streams_usage: bool
    max_calls: int | None


def read_completion_request(body: bytes, is_chat: bool, addresses: list[str]) -> CompletionRequest:
    """Parses and checks a body. `addresses` are the client's and its proxies', and become part of the cache salt."""
    fields = {name: value for name, value in _parse(body).items() if value is not None and name not in _IGNORED}
    for name, only in _ONLY_AS.items():
        if fields.pop(name, only) != only:
            raise Refusal(400, f"{name} is supported only as {json.dumps(only)}.", name, "unsupported_parameter")

    def take(name: str, kind: type, default: Any = None) -> Any:
        if (value := fields.pop(name, default)) is not None and kind not in (type(value), object):
            raise Refusal(400, f"{name} must be of type {kind.__name__}, not {type(value).__name__}.", name)
        return value

    options = {name: fields.pop(name) for name in _PASSED_ON if name in fields}
    options["cache_salt"] = json.dumps([addresses, *(fields.pop(name, None) for name in _NAMING_THE_CLIENT)])
    if type(seed := options.get("seed")) is int:
        options["seed"] = seed % 2**64  # OpenAI's are signed
    if (schema := _schema(take("response_format", dict, {"type": "text"}))) is not None:
        options["json_schema"] = schema
    prompt = _chat(take, options) if is_chat else _completion(fields, take, options)
    streams, usage = take("stream", bool, False), take("stream_options", dict, {}).get("include_usage") is True
    max_calls = None if take("parallel_tool_calls", bool, True) else 1
    for name in fields:
        raise Refusal(400, f"The parameter {name} is not supported.", name, "unsupported_parameter")
    return CompletionRequest(is_chat, prompt, cast(GenerationOptions, options), streams, usage, max_calls)


def _parse(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except RecursionError as error:
        raise Refusal(400, f"The body is nested more than {_DEEPEST} deep.") from error
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise Refusal(400, "The body must be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(_DEEPEST):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise Refusal(400, f"The body is nested more than {_DEEPEST} deep.")
    return fields


def _schema(form: dict[str, Any]) -> Any:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise Refusal(400, "response_format must be text, json_object, or json_schema with a schema.", "response_format")


def _completion(fields: dict[str, Any], take: Callable[..., Any], options: dict[str, Any]) -> str:
    options |= {"raw": True, "logprobs": take("logprobs", int)}
    options.setdefault("max_tokens", 16)
    match fields.pop("prompt", None):
        case str(text) | [str(text)]:
            return text
    raise Refusal(400, "prompt must be one string.", "prompt")


def _chat(take: Callable[..., Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    if (cap := take("max_completion_tokens", int)) is not None:
        options["max_tokens"] = cap
    alternatives = take("top_logprobs", int, 0)
    options["logprobs"] = alternatives if take("logprobs", bool, False) else None
    options |= {"tools": take("tools", list), "template_args": take("chat_template_kwargs", dict)}
    match take("tool_choice", object, "auto"):
        case str(choice) | {"function": {"name": str(choice)}}:
            options["tool_choice"] = choice
        case _:
            raise Refusal(400, "tool_choice must be auto, none, required or a function.", "tool_choice")
    if not (messages := take("messages", list)):
        raise Refusal(400, "messages must be a list that is not empty.", "messages")
    return [_message(message) for message in messages]


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise Refusal(400, "Each message must be an object.", "messages")
    if isinstance(content := message.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise Refusal(400, "A message's content can hold only text.", "messages", "unsupported_parameter")
        content = "".join(part["text"] for part in content)
    role = "system" if message.get("role") == "developer" else message.get("role")
    return {name: value for name, value in message.items() if value is not None} | {"role": role, "content": content}
