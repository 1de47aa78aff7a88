"""What the server makes of the fields that the official client and common front ends send."""

import json

import pytest
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params

from edgekit.runtimes.text.messages import as_messages
from edgekit.server.refusal import Refusal
from edgekit.server.request_body import read_completion_request
from support.http import HELLO
from support.tools import LIGHT, STOP

CUSTOM = {"type": "custom", "custom": {"name": "shell"}}
SCHEMA = {"type": "integer"}


def read(fields):
    is_chat = "prompt" not in fields
    body = json.dumps({"messages": HELLO if is_chat else None} | fields).encode()
    return read_completion_request(body, is_chat, [], is_inline=False)


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(("params", "body"), [(chat_params, {}), (completion_params, {"prompt": "Hi"})])
def test_every_field_of_the_official_client_is_known(params, body):
    def is_known(name):
        try:
            read(body | {name: 1})
        except Refusal as refusal:
            return str(refusal) != f"The parameter {name} is not supported."
        return True

    names = {"audio", "moderation", "web_search_options", "suffix"}
    fields = {*params.CompletionCreateParamsBase.__annotations__}
    assert {name for name in fields if not is_known(name)} == names & fields


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": "", "tools": [], "functions": [], "logit_bias": {}, "response_format": {}, "grammar": ""},
        {"tool_choice": {}, "stream_options": {}, "chat_template_kwargs": {}, "json_schema": {}, "audio": None},
        {"tool_choice": "auto", "parallel_tool_calls": True, "top_logprobs": 0, "logprobs": False, "n": 1},
        {"prediction": {"type": "content", "content": "Hi"}, "prompt_cache_options": {"mode": "explicit"}},
        {"stream_options": {"include_obfuscation": False, "continuous_usage_stats": False}, "modalities": ["text"]},
        {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "top_n_sigma": -1},
        {"keep_alive": "5m", "num_ctx": 2048, "repeat_last_n": 64, "cache_prompt": True, "ignore_eos": False},
    ],
)
def test_fields_that_ask_for_nothing_change_nothing(fields):
    assert read(fields) == read({})


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": -1, "top_k": -1, "seed": -1}, {"max_tokens": None, "top_k": 0, "seed": None}),
        ({"prompt": "Hi", "n_predict": -1, "logprobs": False}, {"max_tokens": None, "logprobs": None}),
        ({"prompt": "Hi", "logprobs": 0, "tool_choice": "none"}, {"max_tokens": 16, "logprobs": 0}),
        ({"max_tokens": 9, "max_completion_tokens": 5.0, "seed": -2}, {"max_tokens": 5, "seed": 2**64 - 2}),
        ({"num_predict": 7, "max_tokens": 7, "stop": ["", "."]}, {"max_tokens": 7, "stop": ["."]}),
        ({"rep_pen": 1.2, "rep_pen_range": 0, "repeat_last_n": 0}, {"repetition_penalty": 1.2}),
        ({"logit_bias": {"5": -1.5}, "cache_prompt": False}, {"logit_bias": {5: -1.5}, "remember": False}),
        ({"logit_bias": [[5, False], [6, 0]]}, {"logit_bias": {5: -100, 6: 0}}),
        ({"guided_json": SCHEMA}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            {"json_schema": {"type": "object"}},
        ),
        (
            {"tools": [STOP, LIGHT], "tool_choice": allowed("required", LIGHT)},
            {"tools": [LIGHT], "tool_choice": "required"},
        ),
        ({"functions": [STOP], "function_call": STOP}, {"tools": [STOP], "tool_choice": "stop"}),
    ],
)
def test_fields_become_options(fields, options):
    found = read(fields).options
    assert {name: found[name] for name in options} == options


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low", "enable_thinking": True}),
        (
            {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "high", "enable_thinking": False},
        ),
        ({"think": False, "verbosity": "low"}, {"enable_thinking": False, "verbosity": "low"}),
        ({"continue_final_message": True, "add_generation_prompt": False},) * 2,
    ],
)
def test_fields_reach_the_template(fields, arguments):
    assert read(fields).options["template_args"] == arguments


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream_options": {"colour": True}}, "colour"),
        ({"stream_options": {"include_usage": "yes"}}, "include_usage"),
        ({"reasoning": {"budget": 5}}, "budget"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"typical_p": 0.9}, "typical_p"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"max_tokens": 1, "n_predict": 2}, "max_tokens"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, "json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "response_format"),
        ({"tools": [CUSTOM]}, "custom"),
        ({"tools": [LIGHT], "tool_choice": CUSTOM}, "custom"),
        ({"tools": [STOP], "tool_choice": allowed("auto", LIGHT)}, "light"),
        ({"tools": [LIGHT], "functions": [STOP]}, "functions"),
        ({"messages": [{"role": "assistant", "tool_calls": [CUSTOM]}]}, "custom"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "audio"),
        ({"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]}, "file"),
        ({"messages": [{"role": ["user"], "content": "Hi"}]}, "role"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": "a", "echo": True}, "echo"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, name):
    with pytest.raises(Refusal, match=name) as refused:
        read(fields)
    assert refused.value.status == 400


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ({"role": "user", "content": None}, ""),
        ({"role": "assistant", "tool_calls": []}, ""),
        (
            {"role": "assistant", "content": [{"type": "text", "text": "I "}, {"type": "refusal", "refusal": "won't"}]},
            "I won't",
        ),
    ],
)
def test_a_message_s_content_becomes_a_string(message, content):
    assert read({"messages": [message]}).prompts == [[{"role": message["role"], "content": content}]]


def test_an_old_style_call_is_paired_with_its_result():
    function = {"name": "stop", "arguments": "{}"}
    messages = [{"role": "assistant", "function_call": function}, {"role": "function", "name": "stop", "content": None}]
    asking, result = as_messages(*read({"messages": messages}).prompts, None)
    assert asking["tool_calls"] == [
        {"id": result["tool_call_id"], "type": "function", "function": function | {"arguments": {}}}
    ]
    assert (result["role"], result["content"]) == ("tool", "")


def test_lists_and_objects_are_limited_but_brackets_in_text_are_not():
    text = '\\"[{' * 60_000 + "\\"
    assert read({"prompt": text}).prompts == [text]
    with pytest.raises(Refusal, match="50000 lists and objects"):
        read({"prompt": text, "metadata": [[]] * 50_000})
