"""Whatever edgekit returns is accepted back, and the model sees it."""

import re

import pytest

import edgekit
from edgekit import ToolCall
from edgekit.runtimes.text.tools import Tools
from support.checkpoints import edit_json
from support.families import FAMILIES, Family, play, template
from support.tools import LIGHT

ASK = {"role": "user", "content": "Lights?"}
CALLS = [ToolCall("light", {"room": room}, id_) for room, id_ in [("cellar", "call_a_long_id"), ("garden", "b")]]


def seen(model, messages, system=None, tools=(LIGHT,), **arguments):
    return model._session.codec.render_chat(messages, system, arguments, Tools(tools, "auto").described).text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_ids", [True, False])
def test_the_model_sees_its_tools_its_calls_and_their_results_in_order(families, family, has_ids):
    results = [{"role": "tool", "content": f"result of {x.id[0]}"} for x in CALLS]
    if has_ids:
        results = [result | {"tool_call_id": x.id} for result, x in zip(results, CALLS, strict=True)][::-1]
    turn = [ASK, {"role": "assistant", "content": None, "tool_calls": CALLS}, *results]
    messages = [*turn, {"role": "assistant", "content": None}, *turn, {"role": "user", "content": "Thanks"}]
    text = seen(families(family), messages, "Rules.")
    assert all(word in text for word in ("Rules.", "attic", "Thanks"))
    assert re.findall("cellar|garden", text) == ["cellar", "garden"] * 2
    assert re.findall("result of .", text) == ["result of c", "result of b"] * 2
    assert text.index("garden") < text.index("result of b")
    assert ("<s>tool:" in text) == (family != "gemma2")


@pytest.mark.parametrize("family", ["spelled", "granite3", "lfm", "gemma2"])
def test_a_call_that_the_template_leaves_out_is_written_as_the_model_writes_it(families, family):
    model, call = families(family), ToolCall("light", {"room": "hall"})
    text = seen(model, [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}])
    assert play(model, re.search("assistant:(.*?)</s>", text)[1], tools=[LIGHT]).tool_calls == [call]


def test_a_template_that_takes_everything_gets_the_messages_as_they_are(families):
    messages = [ASK, ASK, {"role": "assistant", "content": "So.", "tool_calls": CALLS}]
    assert seen(families("hermes"), messages, tools=()) == (
        '<s>user:Lights?</s><s>user:Lights?</s><s>assistant:So.light{"room": "cellar"}light{"room": "garden"}</s>'
        "<s>assistant:"
    )


def test_reasoning_goes_back_under_the_key_that_the_template_reads(tmp_path):
    with Family(template(each="{{ m.thinking }}")).load(tmp_path) as model:
        assert "So.Hmm" in seen(model, [ASK, {"role": "assistant", "content": "So.", "reasoning": "Hmm"}], tools=())


@pytest.mark.parametrize("as_files", [False, True])
def test_the_template_named_tool_use_serves_chats_with_tools(checkpoint, as_files):
    named = {"default": template(tools=""), "tool_use": "With tools" + template()}
    if as_files:
        (checkpoint / "chat_template.jinja").write_text(named["default"])
        (checkpoint / "additional_chat_templates").mkdir()
        (checkpoint / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
    else:
        listed = [{"name": name, "template": text} for name, text in named.items()]
        edit_json(checkpoint / "tokenizer_config.json", chat_template=listed)
    with edgekit.load(checkpoint) as model:
        assert seen(model, [ASK]).startswith("With tools[") and seen(model, [ASK], tools=()).startswith("<s>user")


def test_a_final_message_is_continued(families):
    model, begun = families("hermes"), [ASK, {"role": "assistant", "content": "<think>One "}]
    arguments = {"continue_final_message": True}
    assert seen(model, begun, tools=(), **arguments).endswith("</s><s>assistant:<think>One ")
    result = play(model, "two</think>Three", prompt=begun, template_args=arguments)
    assert (result.reasoning, result.content) == ("two", "Three")
    with pytest.raises(edgekit.InputError, match="cannot go with a schema"):
        model.stream(begun, template_args=arguments, regex="a")
    call = [ASK, {"role": "assistant", "content": '<tool_call>{"name": "f", "arguments": {"x": "<s>'}]
    tools = [{"name": "f", "parameters": {"type": "object"}}]
    result = play(model, 'b"}}</tool_call>', prompt=call, template_args=arguments, tools=tools)
    assert result.tool_calls == [ToolCall("f", {"x": "<s>b"})]
    with pytest.raises(edgekit.InputError, match="excludes add_generation_prompt"):
        model.stream(begun, template_args=arguments | {"add_generation_prompt": True})


@pytest.mark.parametrize("calls", ["light", [{"name": "light"}], [{"name": "light", "arguments": "[1]"}], [7]])
def test_a_malformed_call_is_refused(model, calls):
    with pytest.raises(edgekit.InputError, match="tool_calls needs a name"):
        model.stream([ASK, {"role": "assistant", "content": "", "tool_calls": calls}])


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].content }}{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
        "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}{% endfor %}"
        "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}{{ m | tojson }}{% endfor %}",
    ],
)
def test_no_system_message_is_lost_and_a_tool_needs_only_a_name(tmp_path, source):
    rules = [{"role": "system", "content": f"Rule {number}"} for number in range(2)]
    messages = [*rules, ASK, {"role": "assistant", "tool_calls": CALLS[:1]}, {"role": "tool", "content": "done"}]
    with Family(source).load(tmp_path) as model:
        text = seen(model, messages, tools=[{"name": "light"}])
    assert all(words in text for words in ("Rule 0", "Rule 1", "cellar", "done"))
