"""Rewrites a JSON Schema into the keywords that llguidance enforces."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from edgekit.runtimes.text.schema_overlap import Node, Prover

JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""llguidance's JSON format. Free white space lets a small model pad for ever, and leaves fewer tokens forced."""
JSON_STYLE["json_allow_general_unicode_escapes"] = True  # or a model that starts \u00e4 must end a control character
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_DRAFT = re.compile(r"https?://json-schema\.org/(?:draft-0([467])|draft/2019-09|draft/2020-12)/schema#?")
_HOLD_SCHEMAS = ("allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MAY_REFUSE_NULL = ("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf", "not")
_EMAIL_END = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_WITHOUT_LOOKAHEAD = {
    rf"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*){_EMAIL_END}": rf"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*{_EMAIL_END}",
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
"""zod's pattern for an email address and pydantic's for a decimal. llguidance has no look-ahead."""
_LARGEST_BOUND = 9 * 10**18
"""llguidance's bounds must fit in 64 bits. A larger one is usually a number type's own."""
_MOST_KEY_CHARACTERS = 2000
"""A limit on `propertyNames`, which is copied to each dictionary that refers to it."""
_STEPS_A_SCHEMA, _MOST_STEPS = 300, 300_000
"""Limits on the proofs, which compare branches in pairs."""


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that allows the same values, reading `nullable` and `discriminator` as OpenAPI does.

    Only bounds beyond 64 bits are narrowed. What cannot be converted stays as it is, for llguidance to refuse.
    """
    try:
        root: Node = json.loads(json.dumps(dict(schema)))
    except (TypeError, ValueError, RecursionError):
        return dict(schema)
    known = _DRAFT.fullmatch(str(root.get("$schema")))
    draft = int(known[1]) if known and known[1] else None
    if not known:
        root.pop("$schema", None)
    bases = list(_subschemas(root, "id" if draft == 4 else "$id"))
    targets = {id(node): referred_to(node["$ref"], base) for node, base in bases if "$ref" in node}
    for node, base in bases:  # grows
        _simplify(node, targets)
        if node.pop("nullable", None) is True and (moved := _allow_null(node)):
            bases.append((moved, base))
            targets[id(moved)] = targets.pop(id(node), None)
    prover = Prover(targets, draft, min(_STEPS_A_SCHEMA * len(bases), _MOST_STEPS))
    for node in [node for node, _ in bases if isinstance(node.get("oneOf"), list) and _is_exclusive(node, prover)]:
        if "anyOf" not in node:
            _rename(node, "oneOf", "anyOf")
        elif isinstance(node.setdefault("allOf", []), list):
            node["allOf"].append({"anyOf": node.pop("oneOf")})
    parents = _parents(root)
    for node, base in bases:
        _narrow_bounds(node)
        if id(target := targets.get(id(node))) in parents and referred_to(node["$ref"], base) is not target:
            node["$ref"] = _pointer(target, base, parents)
    return root


def _subschemas(root: Node, id_key: str) -> Iterator[tuple[Node, Node]]:
    """Each schema, with the one that its references start from."""
    waiting: deque[tuple[Any, Node]] = deque([(root, root)])
    seen = set()
    while waiting:
        node, base = waiting.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(name := node.get(id_key), str) and name.partition("#")[0]:
            base = node
        yield node, base
        for key, value in node.items():
            if key in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
                waiting += ((each, base) for each in value.values())
            elif key in _HOLD_SCHEMAS or key == "propertyNames":
                waiting += ((each, base) for each in (value if isinstance(value, list) else [value]))
            elif key == "$ref":  # it may lead under any key, such as OpenAPI's "components"
                waiting.appendleft((referred_to(value, base), base))


def referred_to(reference: object, base: Node) -> Any:
    """What a JSON pointer within the document leads to. None for any other reference."""
    if not isinstance(reference, str):
        return None
    address, _, pointer = reference.partition("#")
    if pointer[:1] not in ("", "/") or address not in ("", str(base.get("$id", base.get("id", ""))).rstrip("#")):
        return None
    found: Any = base
    try:
        for step in unquote(pointer).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def _simplify(node: Node, targets: Mapping[int, Any]) -> None:
    for key in [key for key, value in node.items() if value is None and key not in ("const", "default")]:
        del node[key]  # as clients in Go write a keyword that is not set
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if node.get("not") in ({}, True):  # zod's "never"
        del node["not"]
        node["enum"] = []
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = _WITHOUT_LOOKAHEAD.get(pattern, pattern)
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = targets.get(id(names))
    if isinstance(names, dict) and len(names) <= 4 and names.get("type", "string") == "string":
        _limit_keys(node, {key: names[key] for key in names.keys() - {"type", "title", "description"}})


def _limit_keys(node: Node, names: Node) -> None:
    """Writes a dictionary's `propertyNames` as a pattern."""
    if names:
        if len(names) > 1 or node.get("properties") or "patternProperties" in node:
            return
        match names:
            case {"pattern": str(pattern)} if len(pattern) <= _MOST_KEY_CHARACTERS:
                pass
            case {"const": str(key)} if len(key) <= _MOST_KEY_CHARACTERS:
                pattern = f"^{re.escape(key)}$"
            case {"enum": list(keys)} if _are_few_keys(keys):
                pattern = f"^({'|'.join(map(re.escape, keys))})$"
            case _:
                return
        node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
        node["additionalProperties"] = False
    del node["propertyNames"]


def _are_few_keys(keys: list[Any]) -> bool:
    return (
        0 < len(keys) <= _MOST_KEY_CHARACTERS
        and all(isinstance(key, str) for key in keys)
        and sum(map(len, keys)) <= _MOST_KEY_CHARACTERS
    )


def _allow_null(node: Node) -> Node:
    """OpenAPI's `nullable`. Returns the new branch that holds the keywords that could refuse null, if there are any."""
    if moved := {key: node.pop(key) for key in _MAY_REFUSE_NULL if key in node}:
        node["anyOf"] = [moved, {"type": "null"}]
    return moved


def _is_exclusive(node: Node, prover: Prover) -> bool:
    if prover.is_exclusive(node):
        return True
    # OpenAPI and pydantic demand a discriminator, though pydantic does not list one that has a default as required.
    match node.get("discriminator"), node.get("required", []):
        case {"propertyName": str(name)}, list(required) if name not in required:
            if prover.is_exclusive(node | {"required": [*required, name]}):
                node["required"] = [*required, name]
                return True
    return False


def _rename(node: Node, old: str, new: str) -> None:
    """In its place, since llguidance orders the properties by the keywords that bring them."""
    items = [(new if key == old else key, value) for key, value in node.items()]
    node.clear()
    node.update(items)


def _narrow_bounds(node: Node) -> None:
    for key, sign in {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}.items():
        if isinstance(bound := node.get(key), int | float) and sign * bound > _LARGEST_BOUND:
            node[key] = sign * _LARGEST_BOUND


def _parents(root: Node) -> dict[int, tuple[Any, str]]:
    """What holds each object and list, and under which key."""
    parents = {}
    waiting: list[Any] = [root]
    while waiting:
        holder = waiting.pop()
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                parents[id(value)] = holder, str(key)
                waiting.append(value)
    return parents


def _pointer(target: Any, base: Node, parents: Mapping[int, tuple[Any, str]]) -> str:
    """The reference to a schema that has moved."""
    pointer = ""
    while target is not base and id(target) in parents:
        target, key = parents[id(target)]
        pointer = f"/{key.replace('~', '~0').replace('/', '~1')}{pointer}"
    return "#" + quote(pointer, safe="/$", errors="replace")
