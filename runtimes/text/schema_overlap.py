"""Proves that no value matches two branches of a `oneOf`. A keyword that is not read here only weakens a proof."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

Node = dict[str, Any]
_Value = tuple[str, Any]
"""A JSON value's kind and its content, such that 1 equals 1.0 but not true."""
_DEEPEST, _MOST_ITEMS = 4, 8
"""How far into a value, and along a list, a difference is looked for."""
_NUMBERS = {"integer", "fraction"}
_KINDS = {"null", "boolean", "string", "array", "object", *_NUMBERS}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class _OutOfStepsError(Exception):
    pass


class Prover:
    def __init__(self, targets: Mapping[int, Any], draft: int | None, steps: int) -> None:
        """`targets` has each `$ref`'s schema, by its holder's id. `draft` is 4, 6 or 7. All proofs share `steps`."""
        self._targets, self._draft, self._steps = targets, draft, steps
        self._listed: dict[tuple[str, int], frozenset[_Value]] = {}

    def is_exclusive(self, node: Node) -> bool:
        """Whether the branches of the node's `oneOf` are shown to be apart, given its other keywords."""
        branches, rest = node["oneOf"], [{key: value for key, value in node.items() if key not in ("oneOf", "$ref")}]
        rest.append(self._targets.get(id(node), True))
        try:
            return self._are_tagged(branches, rest) or all(
                # Shallow reasons come first, or a recursive property would hide the discriminator after it.
                any(self._is_empty([*pair, *rest], depth) for depth in range(1, _DEEPEST + 1))
                for pair in itertools.combinations(branches, 2)
            )
        except (_OutOfStepsError, *_MALFORMED):
            return False

    def _are_tagged(self, branches: list[Any], rest: list[Any]) -> bool:
        """Whether the branches list different values, or do for one property. There may be too many to pair."""
        flats = [self._flat([branch, *rest]) for branch in branches]
        if self._differ(flats):
            return True
        if not flats or not all(any(node.get("type") == "object" for node in nodes) for nodes in flats):
            return False
        keys = set.intersection(*(set(self._required(nodes)) for nodes in flats))
        return any(
            self._differ(self._flat([_property(node, key) for node in nodes]) for nodes in flats)
            for key in sorted(keys)
        )

    def _differ(self, flats: Iterable[list[Node]]) -> bool:
        found: set[_Value] = set()
        for values in map(self._values, flats):
            if values is None or found & values:
                return False
            found |= values
        return True

    def _is_empty(self, schemas: list[Any], depth: int, chosen: int = 0) -> bool:
        """Whether no value matches all the schemas. They include a branch from each of the first `chosen` choices."""
        nodes, kinds = self._flat(schemas), set(_KINDS)
        for node in nodes:
            if "type" in node:
                named = {node["type"]} if isinstance(node["type"], str) else set(node["type"])
                kinds &= named | _NUMBERS if "number" in named else named
        if (values := self._values(nodes)) is not None:
            kinds &= {value[0] for value in values if _is_in_range(value, nodes)}
        if all(self._excludes(kind, nodes, depth) for kind in sorted(kinds)):
            return True
        choices = [node[key] for node in nodes for key in ("anyOf", "oneOf") if key in node]
        return chosen < len(choices) and all(
            self._is_empty([*schemas, branch], depth, chosen + 1) for branch in choices[chosen]
        )

    def _excludes(self, kind: str, nodes: list[Node], depth: int) -> bool:
        least, most = _range(kind, nodes)
        if least > most or not depth:
            return least > most
        if kind == "object":
            keys = self._required(nodes)
            return any(self._is_empty([_property(node, key) for node in nodes], depth - 1) for key in keys)
        places = range(min(int(least), _MOST_ITEMS) if kind == "array" else 0)
        return any(self._is_empty([self._item(node, place) for node in nodes], depth - 1) for place in places)

    def _required(self, nodes: list[Node]) -> list[str]:
        keys = [key for node in nodes if isinstance(node.get("required"), list) for key in node["required"]]
        self._spend(len(keys))
        return keys

    def _item(self, node: Node, place: int) -> Any:
        first, others = [] if self._draft else node.get("prefixItems", []), node.get("items", True)
        if isinstance(others, list):
            first, others = others, True
        return first[place] if place < len(first) else others

    def _flat(self, schemas: list[Any]) -> list[Node]:
        """The schemas with all that they refer to or combine by `allOf`, each schema's after the one before."""
        nodes, waiting, seen = [], schemas[::-1], set()
        while waiting:
            self._spend(1)
            node = {"type": []} if (schema := waiting.pop()) is False else schema
            if isinstance(node, dict) and id(schema) not in seen:
                seen.add(id(schema))
                if id(node) in self._targets:
                    waiting.append(self._targets[id(node)])
                if not (self._draft and "$ref" in node):  # the old drafts ignore what is beside a reference
                    nodes.append(node)
                    waiting += node.get("allOf", [])
        return nodes

    def _values(self, nodes: list[Node]) -> frozenset[_Value] | None:
        """The values that every `const` and `enum` allows. None if there is neither."""
        sets = []
        for node, key in itertools.product(nodes, ["enum"] if self._draft == 4 else ["enum", "const"]):
            if key in node:
                if (name := (key, id(node[key]))) not in self._listed:
                    self._listed[name] = frozenset(map(_value, node[key] if key == "enum" else [node[key]]))
                sets.append(self._listed[name])
        self._spend(min(map(len, sets), default=0) * len(nodes))
        return frozenset.intersection(*sorted(sets, key=len)) if sets else None

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _OutOfStepsError


def _value(value: Any) -> _Value:
    content: Hashable
    match value:
        case bool():
            kind, content = "boolean", value
        case int() | float():
            kind, content = "fraction" if value % 1 else "integer", value
        case list():
            kind, content = "array", tuple(map(_value, value))
        case dict():
            kind, content = "object", frozenset((key, _value(item)) for key, item in value.items())
        case _:
            kind, content = "null" if value is None else "string", value
    return kind, content


def _range(kind: str, nodes: list[Node]) -> tuple[float, float]:
    """The least and the most that a number can be, or that anything else can hold."""
    if kind in _SIZES:
        least = max([0, *(node.get(f"min{_SIZES[kind]}", 0) for node in nodes)])
        return least, min([math.inf, *(node.get(f"max{_SIZES[kind]}", math.inf) for node in nodes)])
    if kind not in _NUMBERS:
        return 0, 0
    return -_bound(nodes, "minimum", -1), _bound(nodes, "maximum", 1)


def _bound(nodes: list[Node], key: str, sign: int) -> float:
    bounds = [math.inf]
    for node in nodes:
        bound, exclusive = sign * node.get(key, sign * math.inf), node.get(f"exclusive{key.title()}", False)
        bounds.append(bound)
        if exclusive is not False:  # draft 4 has a flag here, and the later ones a number
            strict = bound if exclusive is True else sign * exclusive
            bounds.append(math.nextafter(strict, -math.inf) if abs(strict) < 2**53 else strict)
    return min(bounds)


def _is_in_range(value: _Value, nodes: list[Node]) -> bool:
    kind, content = value
    least, most = _range(kind, nodes)
    return least <= (len(content) if kind in _SIZES else content if kind in _NUMBERS else 0) <= most


def _property(node: Node, key: str) -> Any:
    others = True if "patternProperties" in node else node.get("additionalProperties", True)
    return node.get("properties", {}).get(key, others)
