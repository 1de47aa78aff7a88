"""A checkpoint's own `response_template` reads an answer as transformers does."""

import pytest
from transformers.utils.chat_parsing import parse_response

from edgekit import InputError
from edgekit.runtimes.text.answer_format import AnswerFormat
from edgekit.runtimes.text.answer_parser import AnswerParser
from edgekit.runtimes.text.call_reader import CallReader
from edgekit.runtimes.text.response_template import ResponseTemplate
from support.families import Family, play, template

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
LISTED = {"type": "function", "function": {"name": "{tool.id}", "arguments": "{with}"}}
BY_NAME = {"open_pattern": r"\s*<c (?P<name>\w+)>", "close": "</c>", "transform": NAMED}
TAG = r"<(?P<key>\w+)(?: (?P<kind>\w+))?>(?P<value>.*?)</\1>"
BY_KIND = {"group": "kind", "parsers": {"i": {"name": "int"}, "f": {"name": "float"}, "b": {"name": "bool"}}}
CASES = [
    (BY_NAME | {"content": "xml-inline", "content_args": {"tag_pattern": TAG}}, "<c f><n>1</n><s>2</s></c>", False),
    (
        BY_NAME | {"content": "xml-inline", "content_args": {"tag_pattern": TAG, "value_parser_by": BY_KIND}},
        "<c f><n i>1</n><x f>2.5</x><y b>True</y><s>3</s></c>",
        False,
    ),
    (
        BY_NAME | {"content": "xml-inline", "content_args": {"tag_pattern": TAG, "merge_duplicates": True}},
        "<c f><x>a</x><x>b</x></c>",
        False,
    ),
    (BY_NAME | {"content": "kv-lines", "content_args": {"kv_sep": "="}}, "<c f>\nn = 1\ns = a=b\n</c>", False),
    (
        BY_NAME | {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        '<c f>{n:1, s:«a,b:"c"», "x":[true]}</c>',
        False,
    ),
    (
        {"open": ["<a>", "<a>>"], "close": "</a>", "content": "json", "transform": LISTED, "transform_each": True},
        '<a>>[{"tool": {"id": "f"}, "with": {"n": 1}}, {"tool": {"id": "f"}, "with": {}}]</a>',
        False,
    ),
    (
        {"open": "<a>", "close": "</a>", "content": "json", "transform": {"function": "{content}"}},
        '<a>{"name": "f", "arguments": {"n": 1}}</a>',
        True,
    ),
]


def described(calls):
    thinking = {"open_pattern": r"^|<t>\s*", "close": "</t>"}
    fields = {"thinking": thinking, "content": {"open": "<r>", "close_pattern": r"</r>|$"}, "tool_calls": calls}
    return {"start_anchor": "assistant:", "fields": fields}


@pytest.mark.parametrize(("calls", "written", "is_constrained"), CASES)
@pytest.mark.parametrize("size", [1, 1000])
def test_the_parts_are_those_that_transformers_finds(calls, written, is_constrained, size):
    answer, description = f" Let me\nsee. </t>stray <r>Words</r>{written}", described(calls)
    wanted = parse_response(answer, description, prefix="", tools=[TOOL])
    answer_format = AnswerFormat("", (), ResponseTemplate(description))
    parser = AnswerParser(answer_format.regions(has_tools=True), CallReader({"f": SCHEMA}), {})
    parts = [part for start in range(0, len(answer), size) for part in parser.push(answer[start : start + size])]
    parts += parser.finish(is_whole=True)
    assert "".join(part.reasoning for part in parts) == wanted["thinking"]
    assert "".join(part.content for part in parts) == wanted["content"]
    listed = wanted["tool_calls"] if isinstance(wanted["tool_calls"], list) else [wanted["tool_calls"]]
    found = [part.tool_call for part in parts if part.tool_call]
    assert [{"name": x.name, "arguments": x.arguments} for x in found] == [x["function"] for x in listed]
    assert bool(answer_format.call_forms) == is_constrained


def test_a_limit_on_reasoning_needs_a_text_that_ends_it(tmp_path):
    fields = {"thinking": {"open": "<t>", "close_pattern": "</t+>"}, "content": {}}
    with Family(template(), response_template={"fields": fields}).load(tmp_path) as model:
        assert play(model, "<t>A</tt>B").content == "B"
        with pytest.raises(InputError, match="no text that ends reasoning"):
            model.stream("Hi", max_reasoning_tokens=5)


@pytest.mark.parametrize("fields", [{}, {"a": {"open_pattern": "("}}, {"a": {"content": "yaml"}}, {"a": {"open": 1}}])
def test_one_that_is_not_valid_is_left_out_with_a_warning(tmp_path, caplog, fields):
    with Family(template(), response_template={"fields": fields}).load(tmp_path) as model:
        assert play(model, "<think>A</think>B").content == "B"
    assert "response_template in tokenizer_config.json is not valid" in caplog.text
