"""Reads the body of a region of an answer, by the `content` parsers and `transform` of a `response_template`."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import regex

MOST_SECONDS = 1.0
"""For one search by a checkpoint's own pattern."""
_Arguments = Mapping[str, Any]
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
_BETWEEN_VALUES = regex.compile(r"[\s;]*")
_LOOSE_PARTS = (
    r'"(?:[^"\\]|\\.)*+"',
    r"'(?P<single>(?:[^'\\]|\\.)*+)'",
    r"(?<=[{(,])\s*+(?P<key>[^{}\[\](),:=\"'<]++)[:=]",
    r"(?<=[\[,])\s*+(?P<function>[^{}\[\](),=\"'<]++)\(",
    r"(?P<word>\b(?:True|False|None)\b)",
    r"(?P<end>\))",
)


def read(text: str, parser: str, arguments: _Arguments) -> Any:
    return PARSERS[parser](text, arguments)


def transformed(shape: object, names: Mapping[str, Any]) -> Any:
    """The shape, with each string such as "{content.name}" replaced by the value that it names."""
    if isinstance(shape, dict):
        return {key: transformed(value, names) for key, value in shape.items()}
    if isinstance(shape, list):
        return [transformed(value, names) for value in shape]
    if not isinstance(shape, str) or not (path := _PLACEHOLDER.fullmatch(shape)):
        return shape
    found: Any = names
    for key in path[1].split("."):
        found = found[key]
    return found


def loose_json(text: str, delimiters: tuple[tuple[str, str], ...] = ()) -> Any:
    """Reads JSON that may have bare keys, strings in these delimiters, and Python's strings, constants and calls."""

    def as_json(part: regex.Match[str]) -> str:
        found = part.groupdict()
        if (string := found.get("delimited")) is not None:
            return json.dumps(string)
        if (string := found["single"]) is not None:
            return '"' + regex.sub(r'\\.|"', lambda x: {"\\'": "'", '"': '\\"'}.get(x[0], x[0]), string) + '"'
        if found["key"]:
            return f"{json.dumps(found['key'].strip())}:"
        if found["function"]:
            return f'{{"name": {json.dumps(found["function"].strip())}, "arguments": {{'
        return "}}" if found["end"] else _CONSTANTS.get(part[0], part[0])

    delimited = [f"{regex.escape(start)}(?P<delimited>.*?){regex.escape(end)}" for start, end in delimiters]
    return _DECODER.decode(regex.sub("|".join([*delimited, *_LOOSE_PARTS]), as_json, text, flags=regex.DOTALL))


def _json_values(text: str) -> Any:
    """One JSON value, or a list of those that follow each other, as Llama 3's calls do."""
    values, end, text = list[Any](), 0, text.strip()
    while end < len(text) or not values:
        value, end = _DECODER.raw_decode(text, end)
        values.append(value)
        end = gap.end() if (gap := _BETWEEN_VALUES.match(text, end)) else end
    return values if len(values) > 1 else values[0]


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(number)
    return value


def _text(text: str, arguments: _Arguments) -> str:
    return text.strip() if arguments.get("strip", True) else text


def _json(text: str, arguments: _Arguments) -> Any:
    delimiters = tuple(arguments.get("string_delims", ()))
    try:
        return loose_json(text, delimiters) if delimiters or arguments.get("unquoted_keys") else _json_values(text)
    except ValueError:
        if arguments.get("allow_non_json"):
            return _text(text, arguments)
        raise


def _member(text: str, parser: _Arguments | None) -> Any:
    return read(text, parser.get("name", "text"), parser.get("args", {})) if parser else text


def _tags(text: str, arguments: _Arguments) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    choice = arguments.get("value_parser_by") or {"group": "key", "parsers": {}}
    for tag in regex.finditer(arguments["tag_pattern"], text, flags=regex.DOTALL, timeout=MOST_SECONDS):
        parser = choice["parsers"].get(tag[choice["group"]], arguments.get("value_parser"))
        found.setdefault(tag["key"], []).append(_member(tag["value"], parser))
    merges = arguments.get("merge_duplicates")
    return {key: values if merges and len(values) > 1 else values[-1] for key, values in found.items()}


def _lines(text: str, arguments: _Arguments) -> dict[str, Any]:
    pairs = (line.partition(arguments.get("kv_sep", ":")) for line in text.split(arguments.get("line_sep", "\n")))
    parser = arguments.get("value_parser")
    return {_text(key, arguments): _member(_text(value, arguments), parser) for key, found, value in pairs if found}


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)
PARSERS: dict[str, Callable[[str, _Arguments], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: _finite(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": lambda text, _: loose_json(text),
}
