"""Turns a region of an answer into calls of the request's tools."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from edgekit.runtimes.text.json_schemas import referred_to
from edgekit.runtimes.text.region_values import loose_json
from edgekit.runtimes.text.response_template import Region
from edgekit.runtimes.text.tools import ToolCall, call_id

_Schema = dict[str, Any]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, TimeoutError)
"""What walking a schema or a call raises if it has not the expected shape."""


class CallReader:
    def __init__(self, schemas: Mapping[str, _Schema], salt: str = "") -> None:
        """Ids derive from `salt`, so that a repeated request leads to the same history."""
        self._schemas, self._salt, self._count = schemas, salt, 0

    def read(self, region: Region, body: str, captures: Mapping[str, str]) -> list[ToolCall]:
        """The region's calls, or none if any is malformed or names an unknown tool."""
        try:
            found = region.read(body, captures)
            return [self._call(each, region.is_typed) for each in (found if isinstance(found, list) else [found])]
        except MALFORMED:
            return []

    def _call(self, found: Mapping[str, Any], is_typed: bool) -> ToolCall:
        function = found.get("function", found)
        schema = self._schemas[name := function["name"]]
        arguments = function.get("arguments", function.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        typed = {key: value if is_typed else _typed(value, _types(schema, key)) for key, value in arguments.items()}
        self._count += 1
        return ToolCall(name, typed, call_id(f"{self._salt} {self._count}"))


def _typed(value: object, types: set[str]) -> object:
    """A value that was written without quotes, as one of these types. With none given, any will do."""
    if types == {"string"}:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and not isinstance(read := loose_json(value), str):
            kind = _TYPES.get(type(read), "null")
            if "string" not in types or kind in types or (kind == "integer" and "number" in types):
                return read
    return value


def _types(root: _Schema, key: str) -> set[str]:
    """The JSON types that an argument may have."""
    types: set[str] = set()
    with contextlib.suppress(*MALFORMED):
        for owner in _flattened(root, root):
            for schema in _flattened(owner.get("properties", {}).get(key, owner.get("additionalProperties")), root):
                types.update([named] if isinstance(named := schema.get("type", []), str) else named)
                types.update(["null"] if schema.get("nullable") else [])
                values = [schema["const"]] if "const" in schema else schema.get("enum", [])
                types.update(_TYPES.get(type(value), "null") for value in values)
    return types


def _flattened(schema: object, root: _Schema) -> Iterator[_Schema]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            waiting += [each for name in ("anyOf", "oneOf", "allOf") for each in schema.get(name, ())]
            waiting.append(referred_to(schema.get("$ref"), root))
            yield schema
