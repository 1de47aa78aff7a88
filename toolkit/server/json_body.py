"""Parses a body as JSON, within limits on its shape."""

import json
from typing import Any

from edgekit.server.refusal import Refusal

_DEEPEST = 64
_MOST_CONTAINERS = 50_000  # the parser holds the GIL throughout, and these cost it the most


def parse_body(body: bytes) -> dict[str, Any]:
    if _brackets(body) > _MOST_CONTAINERS and sum(map(_brackets, _between_strings(body))) > _MOST_CONTAINERS:
        raise Refusal(413, f"The body has more than {_MOST_CONTAINERS} lists and objects.", code="request_too_large")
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


def _brackets(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _between_strings(body: bytes) -> list[bytes]:
    return body.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"')[::2]
