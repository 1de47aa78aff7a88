"""An answer's reasoning, content and calls, in each family's form."""

import json

import pytest

import edgekit
from edgekit import ToolCall
from support.families import FAMILIES, Forbidden, play

LEVELS = {"type": "array", "items": {"type": ["number", "string"]}}
PROPERTIES = {"room": {"type": "string"}, "on": {"type": "boolean"}, "levels": LEVELS}
LIGHT = {"name": "light", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["room"]}}
TOOLS = {"tools": [LIGHT, {"name": "stop"}]}
HALL, STOP = ToolCall("light", {"on": True, "room": "12", "levels": [1.5, "a"]}), ToolCall("stop", {})
ARGUMENTS = json.dumps(HALL.arguments)
OBJECT = f'{{"name": "light", "arguments": {ARGUMENTS}}}'
WRITTEN = {"on": "True", "room": "12", "levels": '[1.5, "a"]'}
TAGS = "\n".join(f"<parameter={key}>\n{text}\n</parameter>" for key, text in WRITTEN.items())
MUSE = "".join(f'<atem:parameter name="{key}">{text}</atem:parameter>\n' for key, text in WRITTEN.items())
MUSE = f'<atem:function_calls>\n<atem:invoke name="light">\n{MUSE}</atem:invoke>\n</atem:function_calls>'
CALLS = {
    "hermes": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "spelled": f"<tool_call>{OBJECT}</tool_call>",
    "xml": f"<tool_call>\n<function=light>\n{TAGS}\n</function>\n</tool_call>",
    "llama": f'{{"name": "light", "parameters": {ARGUMENTS}}}',
    "mistral": f"[TOOL_CALLS] [{OBJECT}]",
    "ministral": f"[TOOL_CALLS]light[ARGS]{ARGUMENTS}",
    "granite3": f"<|tool_call|>[{OBJECT}]",
    "nemotron": f"<TOOLCALL>[{OBJECT}]</TOOLCALL>",
    "gemma4": '<|tool_call>call:light{on:true,room:<|"|>12<|"|>,levels:[1.5,<|"|>a<|"|>]}<tool_call|>',
    "lfm": "<|tool_call_start|>[light(on=True, room='12', levels=[1.5, \"a\"])]<|tool_call_end|>",
    "gpt-oss": f"<|channel|>commentary to=functions.light <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "muse": f" to=light<|message|>{MUSE}",
    "gemma2": f"<tool_call>{OBJECT}</tool_call>",
    "own": "<do>[light(on=True, room='12', levels=[1.5, 'a'])]</do>",
}
THOUGHTS = {
    "hermes": ("<think>\n", "\n</think>\n\n", ""),
    "spelled": ("<think>", "</think>", ""),
    "xml": ("", "\n</think>\n\n", ""),
    "ministral": ("[THINK]", "[/THINK]", ""),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", ""),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    "muse": (" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
    "own": ("<hmm>", "</hmm>", ""),
}
"""What goes before the reasoning, after it, and before the content."""
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def thinking(family, thought="Let me\nsee."):
    return thought.join(THOUGHTS[family][:2]) if family in THOUGHTS else ""


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "more", [{}, {"tool_choice": "required"}, {"json_schema": SCHEMA}], ids=["auto", "forced", "schema"]
)
def test_a_call_is_read_and_one_in_the_reasoning_is_not(families, family, more):
    mention = CALLS[family].replace("12", "13").removeprefix(" to=light")
    result = play(families(family), thinking(family, mention), CALLS[family], **TOOLS, **more)
    assert (result.tool_calls, result.content, result.finish_reason) == ([HALL], "", "tool_calls")
    assert ("13" in result.reasoning) == (family in THOUGHTS)
    assert len(result.tool_calls[0].id) == 9


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"gpt-oss", "muse"}))
def test_calls_may_follow_words_and_have_words_between_them(families, family):
    call = CALLS[family]
    result = play(families(family), thinking(family), "First, ", call, "\n", call, " and ", call, " Done.", **TOOLS)
    assert (result.tool_calls, result.content) == ([HALL] * 3, "First,  and  Done.")
    assert len({each.id for each in result.tool_calls}) == 3
    only = play(families(family), thinking(family), call, call, parallel_tool_calls=False, **TOOLS)
    assert (only.tool_calls, only.finish_reason) == ([HALL], "tool_calls")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("right", "wrong"), [("room", "roof"), ("1.5", "true"), ("light", "night")])
def test_a_call_is_held_to_the_schemas_once_it_opens(families, family, right, wrong):
    answer = thinking(family), CALLS[family].replace(right, wrong)
    if family == "llama" and right == "light":  # which may be any JSON
        assert play(families(family), *answer, **TOOLS).text == answer[1]
    else:
        with pytest.raises(Forbidden):
            play(families(family), *answer, **TOOLS)


@pytest.mark.parametrize("family", THOUGHTS)
def test_reasoning_is_apart_from_the_content_and_free_of_its_schema(families, family):
    answer = thinking(family), THOUGHTS[family][2], '{"name": "<b>"}'
    for options in ({}, TOOLS, {"json_schema": SCHEMA}, TOOLS | {"json_schema": SCHEMA}):
        result = play(families(family), *answer, **options)
        assert (result.reasoning, result.content, result.finish_reason) == ("Let me\nsee.", answer[2], "stop")
        assert result.text == answer[2] if "json_schema" in options else "Let me\nsee." in result.text
    with pytest.raises(Forbidden):
        play(families(family), *answer[:2], "Words", json_schema=SCHEMA)


def test_the_text_keeps_reasoning_inline_and_a_later_marker_is_only_mentioned(families):
    text = "\n<think>\nA\n</think>\n\nUse <think>B</think> "
    result = play(families("hermes"), text)
    assert (result.text, result.reasoning, result.content) == (text, "A", "Use <think>B</think> ")
    assert result.stats.reasoning_tokens == 5
    assert play(families("hermes"), " Plain <").content == " Plain <"
    assert play(families("hermes"), text, raw=True).content == text


@pytest.mark.parametrize("family", THOUGHTS)
@pytest.mark.parametrize("more", [{}, {"regex": "[ab]{3}"}])
def test_reasoning_ends_at_its_limit(families, family, more):
    model, (opening, closing, header) = families(family), THOUGHTS[family]
    limit = {"max_reasoning_tokens": 3} | more
    with pytest.raises(Forbidden) as stopped:
        play(model, opening, "x" * 10, **limit)
    allowed = str(stopped.value)[:-1]
    assert 1 <= allowed.count("x") <= 3
    assert play(model, allowed, closing.lstrip("\n").rstrip(), header, "aba", **limit).content == "aba"


def test_an_answer_cut_short_keeps_its_finished_calls_and_gives_the_rest_as_text(families):
    call, model = CALLS["hermes"], families("hermes")
    result = play(model, call, call, max_tokens=len(OBJECT) + 4 + 6, **TOOLS)
    assert (result.tool_calls, result.text, result.finish_reason) == ([HALL], '<tool_call>\n{"na', "length")
    forced = play(model, call, max_tokens=6, tool_choice="light", **TOOLS)
    assert (forced.tool_calls, forced.text) == ([], '<tool_call>\n{"na')
    cut = play(model, "<think>", "Well", max_tokens=3, json_schema=SCHEMA)
    assert (cut.reasoning, cut.text) == ("We", "")


@pytest.mark.parametrize("family", ["spelled", "xml", "gemma4", "lfm", "mistral"])
def test_an_argument_may_hold_markers_and_keeps_its_white_space(families, family):
    value = "  a </tool_call> </function></tool_call> <tool_call|> [TOOL_CALLS] f(x=None) }] 'é' "
    before, after = CALLS[family].split("12")
    written = value.replace("'", "\\'") if family == "lfm" else value
    result = play(families(family), thinking(family), before, *[[written.replace("é", "e")]], after, **TOOLS)
    assert result.tool_calls[0].arguments["room"] == value.replace("é", "e")


def test_a_special_marker_that_ordinary_tokens_spell_is_text(families):
    result = play(families("mistral"), [CALLS["mistral"]], **TOOLS)
    assert (result.tool_calls, result.text) == ([], CALLS["mistral"])


@pytest.mark.parametrize(
    ("family", "answer", "calls"),
    [
        ("hermes", f' [{OBJECT}, {{"name": "stop"}}]', [HALL, STOP]),
        ("hermes", OBJECT.replace("arguments", "parameters"), [HALL]),
        ("llama", f'{CALLS["llama"]}; {{"name": "stop", "parameters": {{}}}}', [HALL, STOP]),
        ("llama", f"<|python_tag|>{CALLS['llama']}", [HALL]),
        *(("hermes", text, []) for text in (OBJECT[:-1], "[1] <tool_", f"See {OBJECT}", f"{OBJECT} is JSON")),
        ("llama", '{"name": "Oslo"}', []),
    ],
)
def test_bare_json_is_a_call_only_if_it_is_the_whole_content(families, family, answer, calls):
    result = play(families(family), answer, **TOOLS)
    assert (result.tool_calls, result.text) == (calls, "" if calls else answer)


@pytest.mark.parametrize("family", ["llama", "hermes"])
def test_tools_leave_a_conforming_answer_possible(families, family):
    result = play(families(family), '{"name": "light"}', json_schema=SCHEMA, **TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == ('{"name": "light"}', [], "stop")


@pytest.mark.parametrize("family", ["xml", "gpt-oss"])
def test_drafts_and_streaming_change_no_part_of_an_answer(families, family):
    model = families(family)
    options = {"max_reasoning_tokens": 4, "tool_choice": "required", "temperature": 3, "max_tokens": 150} | TOOLS
    for seed in range(3):
        plain, stream = (
            model.generate("Hi", seed=seed, draft="none", **options),
            model.stream("Hi", seed=seed, **options),
        )
        parts = list(stream.parts())
        assert stream.result.token_ids == plain.token_ids
        assert "".join(part.reasoning for part in parts) == plain.reasoning
        assert [part.tool_call for part in parts if part.tool_call] == plain.tool_calls


def test_a_raw_prompt_takes_no_limit_on_reasoning(model):
    with pytest.raises(edgekit.InputError, match="raw prompt"):
        model.stream("Hi", raw=True, max_reasoning_tokens=1)


def test_a_stop_string_cuts_no_call_short_and_no_bound_content_early(families):
    call = CALLS["xml"].replace("12", "1\n\n2")
    result = play(families("xml"), "</think>", call, "\n\nMore", stop="\n\n", **TOOLS)
    assert ([each.arguments["room"] for each in result.tool_calls], result.content) == (["1\n\n2"], "")
    assert play(families("hermes"), *[CALLS["hermes"]] * 2, stop="</tool_call>", **TOOLS).tool_calls == [HALL]
    for stop in ("\n\n", "\n\nUser:"):
        assert play(families("hermes"), "<think>a\n\nb</think>\n\nyes", regex="yes|no", stop=stop).text == "yes"


def test_a_bound_answer_cannot_end_in_its_reasoning_and_reasons_only_by_choice(families):
    with pytest.raises(Forbidden):
        play(families("hermes"), "<think>Hmm", json_schema=SCHEMA)
    model = families("hermes")
    think, letter = (model._session.codec.encode_plain(text)[0] for text in ("<think>", "x"))
    assert model._request("Hi", {"regex": "a"})._answer.allowed(think)[think]
    assert not model._request("Hi", {"regex": "a"})._answer.allowed(letter)[think]


def test_reasoning_between_calls_runs_no_call(families):
    call = CALLS["hermes"]
    result = play(families("hermes"), call, "Next", f"<think>{call}</think>", " this", **TOOLS)
    assert (result.tool_calls, result.content, result.reasoning) == ([HALL], "Next this", call)


@pytest.mark.parametrize("family", ["hermes", "lfm"])
def test_an_argument_may_be_escaped(families, family):
    result = play(families(family), CALLS[family].replace("12", "K\\u00f6ln \\u5317"), **TOOLS)
    assert result.tool_calls[0].arguments["room"] == "Köln 北"


def test_half_a_character_stays_before_the_marker_that_follows_it(families):
    result = play(families("gemma4"), thinking("gemma4", "\ufffd")[:-11], "<channel|>", "yes", regex="yes|no")
    assert (result.reasoning, result.text) == ("\ufffd", "yes")
    result = play(families("gemma4"), CALLS["gemma4"].replace("12", "caf\ufffd"), **TOOLS)
    assert result.tool_calls[0].arguments["room"] == "caf\ufffd"


@pytest.mark.parametrize("answer", ['{"name": "light", "arguments": {}}', json.dumps(LIGHT)])
def test_bare_json_that_does_not_fit_its_tool_is_text(families, answer):
    result = play(families("hermes"), answer, **TOOLS)
    assert (result.tool_calls, result.text) == ([], answer)


def test_special_markers_leave_a_break_in_the_text_and_a_line_keeps_its_indent(families):
    assert play(families("ministral"), "[THINK]Hmm[/THINK]Yes").text == "Hmm\n\nYes"
    assert play(families("hermes"), "<think>a</think>\n\n  code").content == "  code"
    assert (
        play(families("gpt-oss"), THOUGHTS["gpt-oss"][2], "Use to=functions.x", **TOOLS).content == "Use to=functions.x"
    )
