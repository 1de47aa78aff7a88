"""One reader gives every tool whole conversations."""

import json

import pytest

from edgekit import InputError, ToolCall
from edgekit.evaluation.answers import is_right, read_answered
from edgekit.evaluation.choice import choose
from edgekit.evaluation.table import verdict
from edgekit.exporters.calibration.text import passages_from
from edgekit.exporters.source_model import Original
from edgekit.exporters.sources.hub import Source
from edgekit.prompt_files import LongText, read_questions
from edgekit.runtimes.bundle.manifest import CHAT_TEMPLATE
from edgekit.runtimes.text.conversations import Conversation
from edgekit.runtimes.text.prompts import TextCodec
from support.checkpoints import byte_tokenizer
from support.tools import LIGHT

TURNS = [("system", "Rules"), ("user", "A"), ("assistant", "B"), ("user", "C\n\nD"), ("assistant", "E")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHARED = {"system": "system", "user": "human", "assistant": "gpt"}
CALL = {"name": "light", "arguments": {"room": "hall", "level": 1}}


def saved(folder, *records):
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "chats.jsonl"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        MESSAGES,
        {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in MESSAGES]},
        {"conversations": [{"from": SHARED[role], "value": text} for role, text in TURNS]},
        {"system": "Rules", "conversations": [{"from": SHARED[role], "value": text} for role, text in TURNS[1:]]},
        {"system": "Rules", "history": [["A", "B"]], "instruction": "C", "input": "D", "output": "E"},
        {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]},
        {"conversation": MESSAGES},
        {"messages": json.dumps(MESSAGES)},
        {"turns": None, "messages": [*MESSAGES, None], "tools": "null", "output": None},
        {"conversations": [{"role": None, "content": None, "from": SHARED[x], "value": y} for x, y in TURNS]},
        {"messages": [{"role": role, "text": text} for role, text in TURNS]},
        {"messages": [MESSAGES[0], *MESSAGES[3:]], "history": [["A", "B"]]},
        {
            "system": [{"type": "text", "text": "Rules"}],
            "messages": [{"role": "system", "content": None}, *MESSAGES[1:]],
        },
        {"system": "Rules", "history": [["A", "B"]], "question": "C", "context": "D", "response": "E"},
        {"system": "Rules", "history": [["A", "B"]], "instruction": "", "input": "C\n\nD", "output": "E"},
        {"messages": [*MESSAGES[:-1], {"role": "assistant", "content": None}], "output": "E"},
    ],
)
def test_every_form_gives_the_whole_chat_and_its_reply(tmp_path, record):
    path = saved(tmp_path, record, record)
    for chat in (read_questions(path, "Other")[0], next(LongText(path, "Other").chats_and_pieces())):
        assert (chat.prompt, chat.reply, chat.text) == (MESSAGES[:-1], MESSAGES[-1], "C\n\nD")


@pytest.mark.parametrize(
    "value", [0, False, [{"type": "move"}], {"from": "dock", "to": "lab"}, {"role": "cook", "text": "A"}]
)
def test_json_in_a_record_is_kept_whole(tmp_path, value):
    turn = {"messages": [MESSAGES[1], {"role": "assistant", "content": value}]}
    chats = read_questions(saved(tmp_path, turn, {"instruction": "A", "input": [value, 1], "output": value}))
    assert [chat.reply["content"] for chat in chats] == [json.dumps(value)] * 2
    assert chats[1].prompt == f"A\n\n{json.dumps([value, 1])}"


def test_only_the_text_of_parts_is_read_and_half_a_pair_is_replaced(tmp_path):
    parts = [{"type": "thinking", "text": "Hmm"}, {"type": "image_url"}, {"type": "text", "text": "B\ud83d"}]
    (chat,) = read_questions(saved(tmp_path, {"prompt": "A\ud83d", "completion": parts}))
    assert (chat.prompt, chat.reply["content"]) == ("A?", "B?")


def test_messages_between_people_are_a_corpus_s_text(tmp_path):
    path = saved(tmp_path, {"messages": [{"from": "Ada", "text": "A"}]}, {"messages": [{"body": "B"}]})
    assert list(LongText(path).chats_and_pieces()) == ["A\nB\n"]


def test_a_system_message_serves_records_with_none_and_spec_bench_keeps_its_first_turn(tmp_path):
    path = saved(tmp_path, {"turns": ["A", "B"], "reference": ["C"]}, {"messages": MESSAGES[1:4]})
    assert [(x.prompt, x.reply) for x in read_questions(path)] == [("A", None), (MESSAGES[1:4], None)]
    assert [x.prompt for x in read_questions(path, "Rules")] == [MESSAGES[:2], MESSAGES[:4]]
    text, chat = LongText(path).chats_and_pieces()
    assert (text, chat.prompt) == ("A\nB\nC\n", MESSAGES[1:4])
    assert list(LongText(path).chats_and_pieces(has_template=False)) == list(LongText(path).pieces())


@pytest.mark.parametrize(
    "record",
    [
        {"tools": [LIGHT], "messages": [MESSAGES[1], {"role": "assistant", "tool_calls": [{"function": CALL}]}]},
        {
            "functions": [LIGHT],
            "messages": [MESSAGES[1], {"role": "assistant", "content": None, "function_call": CALL}],
        },
        {
            "tools": json.dumps([LIGHT]),
            "conversations": [{"from": "human", "value": "A"}, {"from": "function_call", "value": json.dumps(CALL)}],
        },
        {"tools": [LIGHT], "messages": [MESSAGES[1], {"role": "tool_call", "content": CALL}]},
        {"tools": [LIGHT], "messages": [MESSAGES[1], {"role": "assistant", "tool_calls": json.dumps([CALL])}]},
        {
            "tools": [LIGHT],
            "prompt": "A",
            "output": {"role": "assistant", "tool_calls": [{"name": "light", "parameters": CALL["arguments"]}]},
        },
        {"tools": [LIGHT], "prompt": "A", "completion": f"<tool_call>{json.dumps(CALL)}</tool_call>"},
    ],
)
def test_the_expected_answer_may_be_a_call(tmp_path, record):
    (question,) = read_answered(saved(tmp_path, record))
    assert question.as_request() == ("A", {"tools": [LIGHT]})
    assert is_right(question, "At once.", [ToolCall("light", {"level": 1.0, "room": "hall"})])
    for calls in ([], [ToolCall("light", {"room": "hall", "level": True})], [ToolCall(**CALL)] * 2):
        assert not is_right(question, json.dumps(CALL), calls)


@pytest.mark.parametrize(
    ("expected", "reply", "verdict"),
    [
        ("turn(-5)\nwait(2)", " turn(-5) \r\nwait(2)\n", True),
        ("turn(-5)", "turn(5)", False),
        ("Go", "go.", False),
        ("42", "It is 42", False),
        ('{"a": 1, "b": [true]}', '{"b":[true],\n"a":1.0}', True),
        ('{"a": 1}', '{"a": "1"}', False),
        ({"a": 1}, '{"a":1}', True),
        ("<think>\nHmm\n</think>\n\nGo", "Go", True),
        ("6 x 7 = 42\n#### 42", "It is 42.", True),
        ("Intro\n#### Heading", "Heading", False),
    ],
)
def test_a_reply_is_compared_as_text_or_as_json(tmp_path, expected, reply, verdict):
    (question,) = read_answered(
        saved(tmp_path, {"messages": [MESSAGES[1], {"role": "assistant", "content": expected}]})
    )
    assert is_right(question, reply) is verdict


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [MESSAGES[1], {"role": "narrator", "content": "B"}]}, "role 'narrator'"),
        ({"messages": MESSAGES, "tools": "[oops"}, "tools is not valid JSON"),
        ({"messages": MESSAGES, "tools": [{}]}, "Tool 1"),
        ({"instruction": "A", "history": ["B"]}, "pairs"),
        ({"messages": str(MESSAGES)}, "messages is not valid JSON"),
        ({"messages": [MESSAGES[1], {"role": "assistant", "content": [{"type": "tool_use"}]}]}, "as tool_calls"),
        ({"messages": MESSAGES[:1]}, "no text from a user"),
        ({"messages": [MESSAGES[1], {"role": "assistant", "tool_calls": [{}]}]}, "needs a name"),
    ],
)
def test_a_malformed_chat_is_refused_with_its_line(tmp_path, record, cause):
    with pytest.raises(InputError, match=f"line 2: .*{cause}"):
        read_questions(saved(tmp_path, {"prompt": "Fine"}, record))


def test_calibration_reads_chats_as_the_model_will(checkpoints, tmp_path):
    chats = [{"messages": [MESSAGES[1] | {"content": f"Ask {n}"}, MESSAGES[2]]} for n in range(30)]
    text = Original(Source(str(checkpoints("llama3")))).text
    passages = passages_from(LongText(saved(tmp_path, *chats), "Rules").chats_and_pieces(), text, 10**4, 512)
    wanted = {f"<s>system:Rules\n<s>user:Ask {n}\n<s>assistant:B\n" for n in range(30)}
    assert {text.tokenizer.decode(passage, skip_special_tokens=False) for passage in passages} == wanted


def test_only_the_assistant_s_tokens_are_scored(families, tmp_path):
    session, (chat,) = families("hermes")._session, read_questions(saved(tmp_path, {"messages": MESSAGES}))
    tokens = chat.encode_whole(session.codec)
    for stop_tokens in (session.stop_tokens, ()):
        scored = [tokens[place] for place in chat.assistant_positions(session.codec, tokens, {}, stop_tokens)]
        assert session.codec.tokenizer.decode(scored, skip_special_tokens=False) == "B</s>E</s>"


_EACH = "{% for m in messages %}TURN{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
_ENDED = "loop.last and m.role == 'assistant'"


@pytest.mark.parametrize(
    ("turn", "scored"),
    [
        # As Mistral's: the system message goes before a user's message that ends the chat.
        (
            "{% if m.role != 'system' %}<s>{{ m.role }}:{{ messages[0].content if loop.last and m.role == 'user' }}"
            "{{ m.content }}</s>{% endif %}",
            "E</s>",
        ),
        # As gpt-oss's: only the last answer ends with a stop token.
        ("<s>{{ m.role }}:{{ m.content }}{{ '</s>' if " + _ENDED + " else '|' }}", "BE</s>"),
        # As Hermes's: a turn is closed differently if it is the last.
        ("<s>{{ m.role }}:{{ m.content }}{{ '|' if not loop.last and m.role == 'user' }}</s>", "E</s>"),
    ],
)
def test_a_reply_follows_the_prompt_as_it_runs_and_no_user_s_token_is_scored(turn, scored):
    tokenizer = byte_tokenizer()
    codec, end = TextCodec(tokenizer, {CHAT_TEMPLATE: _EACH.replace("TURN", turn)}, {}), tokenizer.token_to_id("</s>")
    chat = Conversation(MESSAGES[:-1], reply=MESSAGES[-1])
    tokens = chat.encode_whole(codec)
    assert tokens == chat.encode_prompt(codec) + codec.encode_plain("E") + [end]
    found = [tokens[place] for place in chat.assistant_positions(codec, tokens, {}, [end])]
    assert tokenizer.decode(found, skip_special_tokens=False) == scored


def row(name, size, kl, share, seconds, rate):
    speed = {"seconds_per_answer": seconds, "speculative": {"tokens_per_second": rate}}
    accuracy = share and {"share": share, "standard_error": 0.03}
    return {"name": name, "bytes": size, "kl_divergence": kl, "exact_match": accuracy, "speed": speed}


ROWS = [("int8", 8, 0.001, 1.0, 1.0, 100), ("int4", 4, 0.04, 0.98, 0.7, 150), ("rough", 3.9, 0.1, 0.85, 0.69, 155)]
ROWS += [("loops", 3, 0.5, 0.6, 2.0, 400)]


@pytest.mark.parametrize(
    ("max_kl", "min_accuracy", "has_questions", "chosen"),
    [
        (None, None, True, "int4"),
        (None, None, False, "int4"),
        (0.01, None, True, "int8"),
        (None, 1.0, True, "int8"),
        (None, 0.5, True, "rough"),
        (1.0, None, False, "loops"),
        (0.0001, None, True, None),
    ],
)
def test_the_fastest_bundle_that_is_good_enough_is_chosen(max_kl, min_accuracy, has_questions, chosen):
    rows = [row(name, size, kl, share if has_questions else None, *speed) for name, size, kl, share, *speed in ROWS]
    assert choose(rows, max_kl, min_accuracy, by_answer=has_questions)["bundle"] == chosen


def test_a_damaged_bundle_is_not_recommended_for_being_the_closest():
    sound, damaged = row("sound", 8, 0.001, None, 1.0, 100), row("damaged", 4, 1.58, None, 0.1, 400)
    assert verdict({"choice": choose([sound], None, None, by_answer=False)}).startswith("Ship sound: ")
    assert verdict({"choice": choose([damaged], None, None, by_answer=False)}) == (
        "Try damaged on your own task before you ship it: "
        "no bundle has a KL divergence of at most 0.05, and its 1.6 is the least."
    )


def test_divergence_decides_if_next_to_no_reply_matches():
    rows = [row("sound", 8, 0.001, 0.02, 1.0, 100), row("broken", 4, 2.0, 0.001, 0.1, 400)]
    assert choose(rows, None, None, by_answer=True)["bundle"] == "sound"
