"""A rewritten schema allows what the `jsonschema` package says the original does, and grammars have limits."""

import copy
import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer

from edgekit.errors import InputError
from edgekit.runtimes.text.grammars import compile_grammar
from edgekit.runtimes.text.json_schemas import enforceable

BYTES = LLTokenizer("byte")
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
SCALARS = [None, True, False, 0, 1, 2, 1.5, "", "a", "b", "ab"]
VALUES = [
    *SCALARS,
    [],
    {},
    *([value] for value in SCALARS),
    *({key: value} for key in "ab" for value in SCALARS),
    *({"a": first, "b": second} for first in (1, "a", {"a": 1}) for second in (1, 2, "b")),
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def to(name):
    return {"$ref": f"#/$defs/{name}"}


def one_of(*branches, **keywords):
    """Its branches are references, about which llguidance proves nothing by itself."""
    definitions = {str(number): branch for number, branch in enumerate(branches)}
    return {"$defs": definitions, "oneOf": [to(name) for name in definitions], **keywords}


def written(schema, values):
    """The values that constrained decoding can write."""
    matcher = compile_grammar("json_schema", schema, BYTES)
    copies = ((value, matcher.deep_copy()) for value in values)
    return [
        value for value, each in copies if each.consume_tokens([*json.dumps(value).encode()]) and each.is_accepting()
    ]


def valid(schema, values):
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)
    return [value for value in values if validator.is_valid(value)]


ENFORCED = {
    "types": one_of(TEXT, WHOLE, {"type": ["null", "array"]}),
    "constants": one_of({"const": 1}, {"const": True}, {"enum": [2, "a", None]}, {"const": [1]}),
    "a constant and a type": one_of({"const": 1.5}, WHOLE),
    "bounds": one_of({"type": "number", "maximum": 1}, {"type": "number", "exclusiveMinimum": 1}),
    "lengths": one_of(TEXT | {"maxLength": 1}, TEXT | {"minLength": 2}),
    "a discriminator": one_of(record(a={"const": 1}), record(a={"const": 2})),
    "one that a single branch requires": one_of(record(a=WHOLE), {"type": "object", "properties": {"a": TEXT}}),
    "a deeper one": one_of(record(a=record(a=WHOLE)), record(a=record(a=TEXT))),
    "one after a recursive property": one_of(
        *(record(a={"anyOf": [WHOLE, {"$ref": "#"}]}, b=kind) for kind in (WHOLE, TEXT))
    ),
    "the parent's keywords": one_of(*({"properties": {"a": kind}} for kind in (WHOLE, TEXT)), **record(a=True)),
    "closed objects": one_of(*(record(**{key: WHOLE}) | {"additionalProperties": False} for key in "ab")),
    "items": one_of(*({"type": "array", "items": kind, "minItems": 1} for kind in (WHOLE, TEXT))),
    "combinations": one_of({"allOf": [WHOLE, {"minimum": 1}]}, {"anyOf": [TEXT, {"const": 0}]}),
    "beside anyOf": one_of(TEXT, WHOLE, anyOf=[{"const": 1}, {"const": None}]),
    "nested": {"type": "array", "items": {"oneOf": [{"oneOf": [{"const": 1}, {"const": 2}]}, {"const": 0}]}},
    "hundreds of constants": {"oneOf": [{"const": number} for number in range(800)]},
    "a hundred records": one_of(*(record(a={"const": number}) for number in range(120))),
    "a pointer into it": record(a={"oneOf": [{"const": 1}, {"const": 2}]}, b={"$ref": "#/properties/a/oneOf/1"}),
    "components": {"$ref": "#/components/a~1b", "components": {"a/b": {"oneOf": [{"const": 1}, {"const": 2}]}}},
    "a resource of its own": {"$defs": {"0": WHOLE}, "items": one_of(TEXT, WHOLE) | {"$id": "urn:inner"}},
    "an old draft": DRAFT_7 | one_of(TEXT, WHOLE),
    "an unknown draft": {"$schema": "http://json-schema.org/schema#"} | TEXT,
    "an unknown format": record(a=TEXT | {"format": "entity_id"}),
    "zod's record": {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
    "listed keys": {"propertyNames": to("a"), "additionalProperties": WHOLE, "$defs": {"a": {"enum": ["a", ". -"]}}},
    "patterned keys": {"type": "object", "propertyNames": TEXT | {"pattern": "^b"}},
    "zod's optional": {"anyOf": [{"not": {}}, TEXT]},
    "repeats allowed": {"type": "array", "uniqueItems": False},
    "int64": WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1},
    "float64": {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
}


@pytest.mark.parametrize("name", ENFORCED)
def test_exactly_the_valid_values_can_be_written(name):
    schema = ENFORCED[name]
    before = copy.deepcopy(schema)
    assert json.dumps(written(schema, VALUES)) == json.dumps(valid(schema, VALUES)) != "[]"
    assert schema == before


@pytest.mark.parametrize("has_default", [False, True])
def test_pydantic_s_discriminated_union(has_default):
    cat, dog = (
        pydantic.create_model(name, kind=(Literal[name], name if has_default else ...), home=(pydantic.FilePath, ...))
        for name in "cd"
    )
    schema = pydantic.TypeAdapter(list[Annotated[cat | dog, pydantic.Field(discriminator="kind")]]).json_schema()
    values = [*([{"kind": kind, "home": "a"}] for kind in "cde"), [{"home": "a"}]]
    assert written(schema, values) == values[:2]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
    ],
)
def test_zod_s_and_pydantic_s_look_ahead(pattern):
    starts = ["", "1", "-", ".", "-.5", "01.", "1.5", "1..5", ".1", "1'", "'.1", "1.2.3"]
    schema, values = TEXT | {"pattern": pattern}, starts + [f"{start}@a.org" for start in starts]
    assert written(schema, values) == valid(schema, values) != []


@pytest.mark.parametrize(
    "schema", [TEXT, {"enum": ["a"]}, record(a=WHOLE), one_of(TEXT, WHOLE), {"$ref": "#/a", "a": TEXT}]
)
def test_nullable_adds_null(schema):
    assert written(schema | {"nullable": True}, VALUES) == [None, *valid(schema, VALUES)]
    assert written(schema | {"nullable": False}, VALUES) == valid(schema, VALUES)


def test_data_and_names_are_not_keywords():
    data = {"oneOf": [{"const": 1}, {"const": 2}], "format": "a", "nullable": True, "b": None}
    schema = record(oneOf={"const": data}, format={"enum": [data], "default": data}, nullable=TEXT | {"format": "date"})
    assert enforceable(schema) == schema
    assert enforceable({"const": None, "required": None}) == {"const": None}


@pytest.mark.parametrize(
    "schema",
    [
        one_of({"type": "object", "required": ["a"]}, {"type": "object", "required": ["b"]}),
        one_of(WHOLE, {"type": "number"}),
        one_of({"const": 1}, {"const": 1.0}),
        one_of(*({"properties": {"a": {"const": tag}}, "required": ["a"]} for tag in "ab")),
        one_of(*({"type": "object", "properties": {"a": {"const": tag}}} for tag in "ab")),
        one_of(record(a=WHOLE), {"patternProperties": {"a": WHOLE}, "additionalProperties": False}),
        one_of(TEXT | {"nullable": True}, WHOLE | {"nullable": True}),
        DRAFT_4 | one_of({"const": 1}, {"const": 2}),
    ],
)
def test_branches_that_overlap_are_refused_with_a_remedy_that_works(schema):
    with pytest.raises(InputError, match=r"two branches of a oneOf\. Write anyOf") as caught:
        compile_grammar("json_schema", schema, BYTES)
    assert "coerce" not in str(caught.value)
    assert written(json.loads(json.dumps(schema).replace("oneOf", "anyOf")), VALUES)


LEAVES = st.sampled_from(
    [
        True,
        False,
        *({"type": kind} for kind in ("object", "array", "string", "integer", "number", ["null", "boolean"])),
        *({"const": value} for value in (1, 1.0, True, "a", [1], {"a": 1})),
        *({key: 1} for key in ("minimum", "exclusiveMaximum", "maxLength", "minItems", "minProperties")),
        *({"required": [key]} for key in "ab"),
        {"enum": [0, "ab", None]},
        {"propertyNames": {"const": "a"}},
        to("shared"),
    ]
)


def grown(inner):
    some, named = st.lists(inner, min_size=1, max_size=3), st.dictionaries(st.sampled_from("ab"), inner)
    keywords = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], some)
    keywords |= {"items": inner, "additionalProperties": inner, "properties": named, "patternProperties": named}
    parts = st.one_of(*(st.fixed_dictionaries({key: values}) for key, values in keywords.items()))
    parts |= named.map(lambda properties: record(**properties)) | LEAVES.filter(lambda leaf: isinstance(leaf, dict))
    return st.builds(dict.__or__, parts, parts)


@settings(max_examples=150)
@given(st.lists(st.recursive(LEAVES, grown, max_leaves=4), min_size=2, max_size=3), st.sampled_from([{}, DRAFT_7]))
def test_any_schema_keeps_its_meaning(branches, draft):
    schema = draft | {"oneOf": branches, "$defs": {"shared": record(a=WHOLE)}}
    assert json.dumps(valid(enforceable(schema), VALUES)) == json.dumps(valid(schema, VALUES))


KEYWORDS = "oneOf anyOf allOf $ref $id type enum const required properties items prefixItems minItems minimum nullable"
WORDS = st.sampled_from(f"{KEYWORDS} propertyNames pattern format not object array # #/oneOf #/oneOf/0".split())
JUNK = st.recursive(
    st.sampled_from([*SCALARS, float("inf"), 10**400]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.dictionaries(WORDS, JUNK, max_size=3), st.lists(st.dictionaries(WORDS, JUNK, max_size=3), max_size=2))
def test_a_malformed_schema_is_left_for_llguidance_to_refuse(keywords, branches):
    assert json.dumps(enforceable(keywords | {"oneOf": branches})).startswith("{")


def test_a_proof_that_would_never_end_is_given_up():
    choices = [{"anyOf": [{"minimum": 1}, {"minimum": 2}]} for _ in range(30)]
    assert "oneOf" in enforceable(one_of({"allOf": [*choices, {"anyOf": [TEXT]}, *copy.deepcopy(choices)]}, WHOLE))


@pytest.mark.parametrize(
    ("kind", "source", "limit"),
    [
        ("grammar", "start: r0\n" + "".join(f'!r{rule}: "a" r{rule + 1}\n' for rule in range(600)), "500 rules"),
        ("grammar", "start: %json [" + r'{"\u0024ref": "#"},' * 600, "500 rules"),
        ("grammar", "root ::= " + "." * 20_000, "20000 characters of GBNF"),
        ("grammar", "start: /" + "[a-z]" * 101 + "/i", "100 classes"),
        ("regex", "(?i)" + r"\pL" * 101, "100 classes"),
        ("regex", r"\w" * 3001, "3000 keys"),
        ("json_schema", {"required": list(map(str, range(10_002)))}, "10000 items"),
        ("json_schema", {"patternProperties": {f"^a{number}$": True for number in range(101)}}, "100 patterns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_would_be_slow_to_compile_is_refused(kind, source, limit):
    with pytest.raises(InputError, match=f"it has more than {limit}"):
        compile_grammar(kind, source, BYTES)


@pytest.mark.parametrize("source", ["\n" * 99_000 + 'a: "a"\nstart: a', "\n" * 19_000 + 'root ::= "a"'], ids=len)
def test_blank_lines_are_no_rules(source):
    assert compile_grammar("grammar", source, BYTES).compute_ff_bytes() == b"a"
