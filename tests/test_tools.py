"""Tools: what the model is told, and which of its answers are calls."""

import pytest

import edgekit
from edgekit import ToolCall
from edgekit.runtimes.text.tools import CallFinder, Tools
from support.checkpoints import save_checkpoint
from support.tools import LIGHT, STOP

CALL = '{"name": "light", "arguments": {"room": "hall"}}'
HALL = ToolCall("light", {"room": "hall"})


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    with edgekit.load(
        save_checkpoint(tmp_path_factory.mktemp("roomy"), "llama3", max_position_embeddings=1024)
    ) as model:
        yield model


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", [HALL] * 2),
        (f"At once. <tool_call>{CALL}</tool_call>", "At once. ", [HALL]),
        (f"<tool_call>{CALL}</tool_call> Done.", " Done.", [HALL]),
        (f"<tool_call>[{CALL}]</tool_call>", "", [HALL]),
        (f' [{CALL}, {{"name": "stop"}}]', "", [HALL, ToolCall("stop", {})]),
        (CALL.replace("arguments", "parameters"), "", [HALL]),
        *(
            (text, text, [])
            for text in (
                CALL.replace("light", "dark"),
                CALL[:-1],
                "[1] a <tool> b <tool_",
                f"See {CALL}",
                f"{CALL} is JSON",
            )
        ),
    ],
)
@pytest.mark.parametrize("size", [1, 5, 1000])
def test_calls_are_found_however_the_pieces_fall_and_no_text_is_lost(answer, text, calls, size):
    finder = CallFinder(Tools([LIGHT, STOP], "auto"))
    pieces = [finder.push(answer[start : start + size]) for start in range(0, len(answer), size)]
    assert ("".join(pieces) + finder.flush(is_whole=True), finder.calls) == (text, calls)


@pytest.mark.parametrize(("choice", "names"), [("required", {"light", "stop"}), ("light", {"light"})])
def test_a_required_call_fits_its_tool(roomy, choice, names):
    options = {"tools": [LIGHT, STOP], "tool_choice": choice, "temperature": 100}
    results = [roomy.generate("Hi", seed=seed, **options) for seed in range(10)]
    assert {(result.text, result.finish_reason) for result in results} == {("", "tool_calls")}
    calls = [call for result in results for call in result.tool_calls]
    assert {call.name for call in calls} == names
    assert all(call.arguments.get("room") in (("hall", "attic") if call.name == "light" else (None,)) for call in calls)
    cut = roomy.generate("Hi", max_tokens=5, **options)
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ('{"nam', [], "length")


@pytest.mark.parametrize("more", [{}, {"additionalProperties": True}, {"required": ["on", "level"]}])
def test_a_forced_call_has_only_listed_arguments_unless_its_schema_allows_more(roomy, more):
    tool = {"name": "light", "parameters": {"properties": {"on": {"const": 1}}, "required": ["on"]} | more}
    options = {"tools": [tool], "tool_choice": "light", "temperature": 100, "max_tokens": 45}
    results = [roomy.generate("Hi", seed=seed, **options) for seed in range(10)]
    assert all([call.arguments for call in each.tool_calls] == [{"on": 1}] for each in results) == (not more)


def test_a_template_gets_the_tools_or_else_they_are_written_into_the_messages(model, tmp_path):
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [HALL]},
        {"role": "tool", "content": "done"},
    ]
    described = Tools([LIGHT], "auto").described
    text = model._session.codec.render_chat(messages, "Rules.", {}, described)
    assert text.startswith("<s>system:Rules.\n\nYou can call") and '"attic"' in text
    assert f"assistant:<tool_call>{CALL}</tool_call>\n<s>user:The function returned: done" in text

    checkpoint = save_checkpoint(tmp_path, "llama3")
    template = (
        "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.room }} {{ messages[2].role }}"
    )
    (checkpoint / "chat_template.jinja").write_text(template)
    with edgekit.load(checkpoint) as aware:
        assert aware._session.codec.render_chat(messages, None, {}, described) == "light hall tool"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": "light"}, "list of functions"),
        ({"tools": [{}]}, "Tool 1"),
        ({"tools": [LIGHT, LIGHT]}, "same name"),
        ({"tools": [LIGHT], "tool_choice": "dark"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [LIGHT], "raw": True}, "raw prompt"),
        ({"tools": [STOP], "tool_choice": "required", "regex": "a"}, "only one"),
    ],
)
def test_bad_tools_are_refused(model, options, cause):
    with pytest.raises(edgekit.InputError, match=cause):
        model.stream("Hi", **options)
