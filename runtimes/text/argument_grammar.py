"""The grammar of arguments that fit a tool's schema.

llguidance's own JSON grammars fix the order of keys, so a model that wrote a later optional argument first would lose
the earlier one. So objects and lists are built here, in any notation, and llguidance gets the leaves.
"""

import functools
import json
import re
from typing import Any

from llguidance import LLTokenizer

from edgekit.errors import InputError
from edgekit.runtimes.text.call_reader import MALFORMED
from edgekit.runtimes.text.grammars import compile_grammar
from edgekit.runtimes.text.json_schemas import JSON_STYLE, enforceable, referred_to
from edgekit.runtimes.text.lark_builder import LarkBuilder, quoted
from edgekit.runtimes.text.notations import JSON, Notation

_Schema = dict[str, Any]
_BUILT_HERE = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_LEFT_TO_LLGUIDANCE = {
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"},
    "array": {"prefixItems", "additionalItems", "uniqueItems", "contains", "unevaluatedItems"},
    "string": {"format"},
}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_KEYWORDS = set[str]().union(
    {"type", "enum", "const"}, _COMBINING, *_BUILT_HERE.values(), *_LEFT_TO_LLGUIDANCE.values()
)
_CONSTANTS = {"boolean": (True, False), "null": (None,)}
_BARE_KEY = r"[\w$@.\-]([\w$@. \/\-]*[\w$@.\-])?"
_JSON_KEY, _PYTHON_KEY = r'([^"\\\x00-\x1f]|\\["\\])+', r"""[^"'\\\x00-\x1f]+"""
_LONGEST_STRING = 100_000
"""A bound beyond this is left to the context."""
_BITS = 64  # of a rule's parameter, which records the keys that have been written
_MOST_VALUES, _MOST_REPEATS = 500, 1000
"""Limits on a tool, and on a list's bounds. llguidance recurses through the rules."""


class ArgumentRules:
    """The rules for one tool's arguments."""

    def __init__(
        self,
        builder: LarkBuilder,
        schema: _Schema,
        is_exact: bool,
        tokenizer: LLTokenizer,
        leaves: dict[str, InputError | None],
    ) -> None:
        """`leaves` remembers, for all tools, which schemas llguidance takes."""
        self._builder, self._is_exact, self._tokenizer, self._leaves = builder, is_exact, tokenizer, leaves
        self._root, self._rules = enforceable(schema), 0

    def in_notation(self, notation: Notation) -> str:
        schema = self._root
        if (schema.keys() & _KEYWORDS) - {"type"} == {"$ref"}:
            schema = referred_to(schema["$ref"], schema)
        # A tool that lists no argument takes none. But a bare {"type": "object"} leaves a free call free.
        is_listed = self._is_exact or not schema or "properties" in schema
        if is_listed and not (schema.keys() & _COMBINING or schema.get("required")):
            schema = {"additionalProperties": False} | schema
        schema = schema | {"type": "object"}
        if notation is JSON:
            return self._value(schema, notation)
        if schema.keys() & (_COMBINING | _LEFT_TO_LLGUIDANCE["object"]):
            self._approximate(InputError("This notation takes only a list of properties."))
        return self._object(schema, notation)

    def _value(self, schema: Any, notation: Notation, tail: str = "") -> str:
        """A rule for a value, and the spelling that follows it, which is all that ends a bare string."""
        schema = {} if schema is True else {key: value for key, value in schema.items() if key in _KEYWORDS}
        text = json.dumps(schema)

        def body(_: str) -> str:
            self._rules += 1
            if self._rules > _MOST_VALUES:
                raise ValueError(f"It has over {_MOST_VALUES} different values.")
            if not (choices := self._choices(schema, notation, tail)):
                raise ValueError("It has a value that nothing matches.")
            return " | ".join(choices)

        return self._builder.rule((text, notation, tail, self if "$ref" in text else None), body)

    def _choices(self, schema: _Schema, notation: Notation, tail: str) -> list[str]:
        ending = self._builder.spell(tail)
        for keyword in schema.keys() & _COMBINING:
            rest = {key: value for key, value in schema.items() if key != keyword}
            branches = [referred_to(schema[keyword], self._root)] if keyword == "$ref" else schema[keyword]
            if not rest and (keyword in ("$ref", "anyOf") or (keyword == "allOf" and len(branches) == 1)):
                return [self._value(branch, notation, tail) for branch in branches]
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            values = [value for value in values if isinstance(value, str) or schema.get("type") != "string"]
            return [f"{spelled} {ending}" for value in values for spelled in self._constant(value, notation)]
        if schema.keys() & _COMBINING:
            if leaf := self._leaf(schema, notation):
                return [f"{leaf} {ending}"]
            if branches := schema.get("anyOf") or schema.get("oneOf"):
                rest = {key: value for key, value in schema.items() if key not in _COMBINING}
                return [self._value(branch | rest, notation, tail) for branch in branches]
        types = schema.get("type", list(_BUILT_HERE))
        choices = []
        for kind in [types] if isinstance(types, str) else types:
            family = "number" if kind == "integer" else kind
            harder = schema.keys() & _LEFT_TO_LLGUIDANCE.get(family, set())
            own = {key: schema[key] for key in schema if key in _BUILT_HERE[family] | harder} | {"type": kind}
            if (harder or family == "number") and (leaf := self._leaf(own, notation)):
                choices.append(f"{leaf} {ending}")
            elif kind == "string":
                choices += [self._string(own, quote, tail) for quote in notation.quotes]
            else:
                choices += [f"{each} {ending}" for each in self._of_type(own, notation)]
        return choices

    def _of_type(self, schema: _Schema, notation: Notation) -> list[str]:
        if (kind := schema["type"]) in _CONSTANTS:
            return [spelled for value in _CONSTANTS[kind] for spelled in self._constant(value, notation)]
        if kind in ("object", "array"):
            return [(self._object if kind == "object" else self._array)(schema, notation.inner or notation)]
        return [self._value({"type": kind}, notation)]

    def _constant(self, value: object, notation: Notation) -> list[str]:
        if isinstance(value, dict):
            members = {key: {"const": each} for key, each in value.items()}
            schema = {"properties": members, "required": list(value), "additionalProperties": False}
            return [self._object(schema, notation.inner or notation)]
        if isinstance(value, list):
            inner = notation.inner or notation
            items = [self._value({"const": each}, inner) for each in value]
            return [f'"[" {f" {self._builder.spell(inner.separator)} ".join(items)} "]"']
        if not isinstance(value, str):  # templates write Python's constants into tags, and models follow them
            return [*map(quoted, {json.dumps(value), json.dumps(value) if notation is JSON else repr(value)})]
        spelled = []
        for quote in notation.quotes:
            texts = {notation.write(value, quote)[len(quote) : -len(quote) or None]}
            texts |= {json.dumps(value)[1:-1]} if quote == '"' else set()
            spelled += [self._builder.spell(f"{quote}$key{quote}", key=quoted(text)) for text in sorted(texts)]
        return spelled

    def _string(self, schema: _Schema, quote: str, tail: str) -> str:
        builder = self._builder
        schema = {key: schema[key] for key in schema if key in _BUILT_HERE["string"]}
        if quote == '"':
            leaf = self._leaf(schema | {"type": "string"}, JSON) or self._leaf({"type": "string"}, JSON)
            return f"{leaf} {builder.spell(tail)}"
        character = r"""([^'\\]|\\['"\\nrt]|\\u[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3})""" if quote == "'" else "(?s:.)"
        least, most = int(schema.get("minLength", 0)), int(schema.get("maxLength", _LONGEST_STRING))
        if least > min(most, _LONGEST_STRING):
            raise ValueError("It has a string that cannot be long enough.")
        text = f"/{character}{{{least},{most if most < _LONGEST_STRING else ''}}}/"
        if least and not quote:  # the newline before a tag is no part of the string
            text += r" & /(?s:.*)[^\n]/"
        if "pattern" in schema and (pattern := self._pattern(schema["pattern"])):
            text += f" & {pattern}"
        if quote == "'":
            return f"{builder.spell(quote + '$key' + quote, key=f'({text})')} {builder.spell(tail)}"
        # Nothing is escaped, so the string cannot hold what ends it.
        end = quote or tail.strip()
        text = f"({text} & ~(/(?s:.*)/ {quoted(end)} /(?s:.*)/))"
        return builder.spell(f"{quote}$key{quote}{tail}", key=text)

    def _pattern(self, pattern: str) -> str | None:
        """A schema's pattern, which may match anywhere, as a terminal, which must match the whole string."""
        before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern[:1] == "^", pattern[-1:] == "$"))
        whole = f"{before}({pattern.removeprefix('^').removesuffix('$')}){after}"
        if "|" in re.sub(r"\(.*\)|\[.*?\]|\\.", "", pattern):  # its anchors may each belong to one branch
            self._approximate(InputError("Only JSON can be held to this pattern."))
            return None
        if not self._is_usable("regex", whole):
            return None
        return "/" + re.sub(r"\\.|[/\n]", lambda x: {"/": r"\/", "\n": r"\n"}.get(x[0], x[0]), whole) + "/"

    def _array(self, schema: _Schema, notation: Notation) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if max(least, most or 0) > _MOST_REPEATS:
            if leaf := self._leaf(schema, notation):
                return leaf
            least, most = 0, None
        first, between, last = map(self._builder.spell, ("[~", notation.separator, "~]"))
        if most == 0 or schema.get("items") is False:
            return f"{first} {last}"
        item = self._value(schema.get("items", {}), notation)
        more = f"({between} {item}){{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}" * (most != 1)
        return f"{first} ({item} {more}){'' if least else '?'} {last}"

    def _object(self, schema: _Schema, notation: Notation) -> str:
        """Keys in any order, each at most once. An object that lists some has no others, unless it says so."""
        builder, required = self._builder, dict.fromkeys(schema.get("required", ()))
        listed = {key: each for key, each in schema.get("properties", {}).items() if each is not False}
        others = schema.get("additionalProperties", not listed or not required.keys() <= listed.keys())
        listed = {key: listed.get(key, others) for key in [*required, *listed]}
        keys = [notation.write_key(key) for key in listed]
        has_bare_keys = not notation.members[0].startswith('"')
        if len(required) > _BITS or (has_bare_keys and not all(re.fullmatch(_BARE_KEY, key) for key in keys)):
            self._approximate(InputError(f"It has over {_BITS} required keys, or one that this notation cannot write."))
        members = [self._member(quoted(key), each, notation) for key, each in zip(keys, listed.values(), strict=True)]
        if others is not False:
            key = f"/{_BARE_KEY if has_bare_keys else _JSON_KEY if notation is JSON else _PYTHON_KEY}/"
            members.append(
                self._member(f"({key} & ~({' | '.join(map(quoted, keys))}))" if keys else key, others, notation)
            )
        counted = min(len(listed), _BITS)
        done = f'"" %if is_ones([0:{min(len(required), _BITS)}])' if required else '""'

        def choices(before: str, rest: str) -> str:
            steps = [f"{rest}::set_bit({bit}) %if bit_clear({bit})" for bit in range(counted)]
            steps += [f"{rest}::_"] * (len(members) - counted)
            return " | ".join(
                [done, *(f"{before} {member} {step}" for member, step in zip(members, steps, strict=True))]
            )

        opening, closing = map(builder.spell, notation.brackets)
        if not counted:
            listing = f"({members[0]} ({builder.spell(notation.separator)} {members[0]})*)?" if members else ""
            return f"{opening} {listing} {closing}"
        rest = builder.rule(
            (*members, done, notation), functools.partial(choices, builder.spell(notation.separator)), "::_"
        )
        return f"{opening} {builder.rule((rest, 'first'), lambda _: choices('', rest), '::_')}::0x0 {closing}"

    def _member(self, key: str, schema: Any, notation: Notation) -> str:
        splits = [spelling.split("$value") for spelling in notation.members]
        try:
            with self._builder.undone_on_error():
                value = self._value(schema, notation, tail=splits[0][1])
        except MALFORMED:
            if self._is_exact or self._rules > _MOST_VALUES:
                raise
            value = self._value({}, notation, tail=splits[0][1])
        heads = " | ".join(self._builder.spell(head, key=key) for head, _ in splits)
        return self._builder.rule((heads, value), lambda _: f"({heads}) {value}")

    def _leaf(self, schema: _Schema, notation: Notation) -> str | None:
        """A rule that leaves a value to llguidance, which writes JSON. None if it cannot."""
        kind = schema.get("type")
        is_bare = notation.quotes == ("",)
        if not ('"' in notation.quotes or kind in ("integer", "number") or (is_bare and kind in ("object", "array"))):
            self._approximate(InputError("Only JSON can be held to this schema."))
            return None
        if "$ref" in json.dumps(schema):
            schema = schema | {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        if not self._is_usable("json_schema", text := json.dumps(schema | {"x-guidance": JSON_STYLE})):
            return None
        return self._builder.rule(text, lambda _: f"%json {text}")

    def _is_usable(self, kind: str, source: str) -> bool:
        if source not in self._leaves:
            try:
                compile_grammar(kind, source, self._tokenizer)
                self._leaves[source] = None
            except InputError as error:
                self._leaves[source] = error
        if refusal := self._leaves[source]:
            self._approximate(refusal)
        return not refusal

    def _approximate(self, cause: InputError) -> None:
        if self._is_exact:
            raise cause
