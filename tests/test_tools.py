"""Tools: whatever a call's grammar allows is read back as arguments that fit the tool's schema."""

import jsonschema
import numpy as np
import pytest

import edgekit
from edgekit import ToolCall
from support.families import Forbidden, play
from support.tools import LIGHT, STOP

SHORT = {"type": "string", "maxLength": 3}
PLACE = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}, "tag": SHORT}}
RICH = {
    "type": "object",
    "$defs": {"place": PLACE | {"required": ["x"]}, "unit": {"enum": ["cm", "it's", 3, None]}},
    "properties": {
        "name": SHORT | {"minLength": 1},
        "code": {"type": "string", "pattern": "^[0-9]{2}/[a-c]$"},
        "where": {"$ref": "#/$defs/place"},
        "unit": {"$ref": "#/$defs/unit"},
        "path": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
        "maybe": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "fixed": {"const": {"a": [1, "b"]}},
    },
    "required": ["name", "where", "unit", "code"],
}
NOTATIONS = ["hermes", "xml", "gemma4", "lfm", "muse"]


def random_call(model, seed, **options):
    """Follows the grammar with tokens drawn evenly, which finds whatever it allows."""
    request, random = model._request("Hi", options | {"max_reasoning_tokens": 0}), np.random.default_rng(seed)
    while not request.finish_reason:
        allowed = np.flatnonzero(request.constraint.allowed)
        request.commit(int(random.choice(allowed)), None)
    return request.result()


@pytest.mark.parametrize("family", NOTATIONS)
def test_every_call_that_the_grammar_allows_fits_its_schema(families, family):
    tools, orders = [{"name": "move", "parameters": RICH}, STOP], set()
    for seed in range(25):
        result = random_call(families(family), seed, tools=tools, tool_choice="move")
        (call,) = result.tool_calls
        jsonschema.validate(call.arguments, RICH | {"additionalProperties": False})
        orders.add(tuple(call.arguments))
    assert len(orders) > 10


@pytest.mark.parametrize("family", NOTATIONS)
def test_a_forced_call_fits_a_schema_that_only_json_can_be_held_to(families, family):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    (call,) = random_call(families(family), 0, tools=[{"name": "f", "parameters": schema}], tool_choice="f").tool_calls
    assert [len(part) for part in call.arguments["day"].split("-")] == [4, 2, 2]


@pytest.mark.parametrize(("choice", "names"), [("required", {"light", "stop"}), ("light", {"light"})])
def test_a_model_makes_the_required_call(families, choice, names):
    options = {"tools": [LIGHT, STOP], "tool_choice": choice, "temperature": 100}
    results = [families("gemma2").generate("Hi", seed=seed, **options) for seed in range(10)]
    assert {(result.text, result.finish_reason) for result in results} == {("", "tool_calls")}
    assert {call.name for result in results for call in result.tool_calls} == names


@pytest.mark.parametrize(
    ("parameters", "is_open"),
    [
        ({"properties": {"on": {"const": 1}}}, False),
        ({"properties": {"on": {"const": 1}}, "additionalProperties": True}, True),
        ({"properties": {"on": {"const": 1}}, "required": ["on", "level"]}, True),
        ({"type": "object"}, True),
        (None, False),
    ],
)
def test_a_call_has_only_listed_arguments_unless_its_schema_allows_more(families, parameters, is_open):
    call = '<tool_call>{"name": "f", "arguments": {"level": 2, "on": 1}}</tool_call>'
    tools = [{"name": "f", "parameters": parameters}]
    if is_open:
        assert play(families("hermes"), call, tools=tools).tool_calls == [ToolCall("f", {"level": 2, "on": 1})]
    else:
        with pytest.raises(Forbidden):
            play(families("hermes"), call, tools=tools)


@pytest.mark.parametrize(
    "awkward",
    [
        {"type": "array", "uniqueItems": True},
        {"$ref": "#/nowhere"},
        {"type": "list"},
        {"not": {"type": "null"}},
        {"type": "array", "minItems": "one"},
        {"type": "array", "items": {"$ref": "#/properties/x"}, "uniqueItems": True},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_forced_call(families, awkward):
    tools = [{"name": "f", "parameters": {"properties": {"x": awkward}}}, STOP]
    call = '<tool_call>{"name": "f", "arguments": {"x": []}}</tool_call>'
    assert play(families("hermes"), call, tools=tools).tool_calls == [ToolCall("f", {"x": []})]
    with pytest.raises(Forbidden):
        play(families("hermes"), call.replace('"f"', '"g"'), tools=tools)
    with pytest.raises(edgekit.InputError, match="tool f cannot be enforced"):
        families("hermes").stream("Hi", tools=tools, tool_choice="f")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": "light"}, "list of functions"),
        ({"tools": [{}]}, "Tool 1"),
        ({"tools": [LIGHT, LIGHT]}, "same name"),
        ({"tools": [LIGHT] * 513}, "limit is 512"),
        ({"tools": [LIGHT], "tool_choice": "dark"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [LIGHT], "raw": True}, "raw prompt"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
    ],
)
def test_bad_tools_are_refused(model, options, cause):
    with pytest.raises(edgekit.InputError, match=cause):
        model.stream("Hi", **options)


@pytest.mark.parametrize(
    "odd", [{"type": "string", "maxLength": 5.0}, {"maxLength": 2**53}, {"type": "any"}, {"enum": []}]
)
def test_an_odd_property_frees_nothing_else(families, odd):
    tools = [{"name": "f", "parameters": {"properties": {"x": odd, "n": {"type": "integer"}}}}]
    call = "</think><tool_call>\n<function=f>\n<parameter=n>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert play(families("xml"), call.format(1), tools=tools).tool_calls == [ToolCall("f", {"n": 1})]
    with pytest.raises(Forbidden):
        play(families("xml"), call.format("one"), tools=tools)


@pytest.mark.parametrize(
    ("parameters", "text", "value"),
    [
        ({"properties": {"x": {}}}, "2024-01-05", "2024-01-05"),
        ({"properties": {"x": {"type": "array"}}}, '["</parameter>", 7]', ["</parameter>", 7]),
        ({"properties": {"x": {"type": ["string", "array"]}}}, "007", "007"),
        ({"allOf": [{"properties": {"x": {"type": "string"}}}]}, "12", "12"),
        ({"properties": {"x": {"$ref": "#/$defs/A%20B"}}, "$defs": {"A B": {"type": "string"}}}, "12", "12"),
        ({"properties": {"x": {"type": "object"}}}, '{"O\'Brien \\"B\\"": 1}', {'O\'Brien "B"': 1}),
        ({"properties": {"x": {"type": "string", "pattern": "^a|b$"}}}, "ax", "ax"),
    ],
)
def test_a_value_between_tags_takes_its_schema_s_type(families, parameters, text, value):
    call = f"</think><tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    result = play(families("xml"), call, tools=[{"name": "f", "parameters": parameters}])
    assert result.tool_calls == [ToolCall("f", {"x": value})]


def test_each_tool_s_references_lead_to_its_own_definitions(families):
    schema = {"properties": {"x": {"$ref": "#/$defs/x"}}, "required": ["x"]}
    tools = [{"name": f"f{n}", "parameters": schema | {"$defs": {"x": {"const": n}}}} for n in range(4)]
    for n in range(4):
        call = f'<tool_call>{{"name": "f{n}", "arguments": {{"x": {n}}}}}</tool_call>'
        assert play(families("hermes"), call, tools=tools).tool_calls == [ToolCall(f"f{n}", {"x": n})]
