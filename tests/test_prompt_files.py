"""A file gives the same prompts however it is saved, or a message that names the line."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgekit
from edgekit.errors import InputError
from edgekit.prompt_files import LongText, Question, read_questions
from edgekit.runtimes.text.encodings import read_text

PROMPTS = ['Say "é\u2028", twice; please', "[1] or {2}?"]
SHAPES = {
    "Spec-Bench": lambda text: {"question_id": 1, "turns": [text, "And then?"]},
    "OpenAI": lambda text: {"messages": [{"role": "system", "content": "Be kind"}, {"role": "user", "content": text}]},
    "parts": lambda text: {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]},
    "ShareGPT": lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No"}]},
    "flat": lambda text: {"Prompt": text},
}
QUOTED = '"Say ""é\u2028"", twice; please"'
FILES = [
    ("a.txt", "\n".join(PROMPTS)),
    ("a.json", json.dumps(PROMPTS)),
    ("a.json", json.dumps({"version": 1, "data": [{"question": text} for text in PROMPTS]}, indent=2)),
    *(("a", "\n\n".join(json.dumps(shape(text), ensure_ascii=False) for text in PROMPTS)) for shape in SHAPES.values()),
    *(("a", json.dumps([shape(text) for text in PROMPTS], indent=1)) for shape in SHAPES.values()),
    *(("a.CSV", f"id{mark}prompt\n1{mark}{QUOTED}\n\n2{mark}{PROMPTS[1]}{mark}\n") for mark in ",;\t|"),
    ("a.csv", f"id, prompt, category\n1, {QUOTED}\n2, {PROMPTS[1]}"),
    ("a.csv", f"sep=;\nOur prompts, May\n;\n Question ;n\n{QUOTED};1\n;\n{PROMPTS[1]}"),
]


def read_prompts(path):
    return [question.text for question in read_questions(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_decides_the_encoding(tmp_path, encoding):
    (path := tmp_path / "a").write_bytes("\ufeffé 🎉\r\n幺\r".encode(encoding))
    assert read_text(path) == "é 🎉\n幺\n" and read_prompts(path) == ["é 🎉", "幺"]


@pytest.mark.parametrize("read", [read_text, read_prompts])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_no_other_encoding_is_guessed(tmp_path, read, encoding):
    (path := tmp_path / "a").write_bytes("Un café".encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_people_save_them(tmp_path, encoding):
    for name, content in FILES:
        (path := tmp_path / f"mes données {name}").write_text(f"\n{content}", encoding, newline="\r\n")
        assert read_prompts(path) == PROMPTS, content
        text = "".join(LongText(path).pieces())
        assert all(prompt in text for prompt in PROMPTS) and "user" not in text and "\r" not in text


@pytest.mark.parametrize(("opening", "closing"), [("```", "```"), ("\n```json ", "```\n\n"), ("~~~~ csv", "~~~~")])
def test_a_fence_around_the_whole_file_changes_nothing(tmp_path, opening, closing):
    for name, content in FILES:
        (path := tmp_path / name).write_text(f"{opening}\n{content}\n{closing}", "utf-8")
        assert read_prompts(path) == PROMPTS, content
        assert closing.strip() not in "".join(LongText(path).pieces())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Prompt\u00a0,n \n"Yes, or no?",1\nprompt,n,\nSum 2 and 3,2'),
        ("a.csv", '"prompt\u200b" \t\n"Yes, or no?"\nSum 2 and 3'),
        ("a.csv", "| # | **Prompt** |\n|--:|:---|\n| 1 | Yes, or no? |\n| 2 | Sum 2 and 3 |"),
        ("a.md", "| Prompt | Test set |\n| --- | --- |\n| Yes, or no? | total |\n| Sum 2 and 3 | mean |"),
        ("a.tsv", "prompt \nYes, or no?\nSum 2 and 3"),
        ("a.txt", "Prompt \nYes, or no?\nSum 2 and 3"),
        ("a.txt", "id\tprompt \n1\tYes, or no?\n2\tSum 2 and 3"),
        ("a", '```csv\nid,question\n1,"Yes, or no?"\n2,Sum 2 and 3\n```'),
    ],
)
def test_a_header_is_never_a_prompt(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert read_prompts(tmp_path / name) == ["Yes, or no?", "Sum 2 and 3"]


def test_what_only_resembles_a_header_a_total_or_a_fence_is_kept(tmp_path):
    prompts = ["Question, if I may: why?", "Total recall?", "Sum 2 3", "42", "What does ``` do?"]
    (tmp_path / "a.txt").write_text("\n".join(prompts))
    assert read_prompts(tmp_path / "a.txt") == prompts
    (tmp_path / "a.csv").write_text('prompt,answer\n"Fix:\n```\nx\n```",\n2+2,\n7,49')
    assert read_prompts(tmp_path / "a.csv") == ["Fix:\n```\nx\n```", "2+2", "7"]
    (tmp_path / "a.json").write_text('{"Prompt ": "Total", "tags": ["a", "b"], "id ": "x"}')
    assert read_prompts(tmp_path / "a.json") == ["Total"]
    assert "".join(LongText(tmp_path / "a.json").pieces()) == "Total\na\nb\n"
    (tmp_path / "a.md").write_text(corpus := "```\ntext\n```\nTotal\n---\n```\nb\n```\n")
    assert "".join(LongText(tmp_path / "a.md").pieces()) == corpus


def test_answers_and_categories(tmp_path):
    (tmp_path / "a.csv").write_text('category,instruction,input,answer,output\nmath,Add,"1\n2",3,It is 3')
    reply = {"role": "assistant", "content": "It is 3"}
    assert read_questions(tmp_path / "a.csv") == [Question("Add\n\n1\n2", [], reply, "conversation", "3", "It is 3")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", b"", "no prompts"),
        ("a", b'{"turns": ["a"]}\n{', "line 2, column 2: this is not valid JSON"),
        ("a", b'[\n{"prompt": "a"},\n]', "line [23]"),
        ("a", b'{"other": "a"}', "line 1: expected"),
        ("a", b'[{"prompt": "a"}, {"prompt": null}]', "item 2: its prompt holds no text"),
        ("a", b'{"prompt": ["a", "b"]}', "line 1: its prompt is a list"),
        ("a", b"\n\xe9", "line 2: this is not UTF-8"),
        ("a.json", b"[" * 100_000, "too deep"),
        ("a.csv", b"Why?,Because\n", "line 1: no column is named"),
        ("a.csv", b"prompt,prompt\na,b", "line 1: two columns"),
        ("a.csv", b"prompt\nFine\nYes, or no?", "line 3: there are more cells"),
        ("a.csv", b"prompt, \nYes, or no?", "line 2: there are more cells"),
        ("a.csv", b"prompt,n\nWhy?,2\nTotal,2", "line 3: this looks like a total"),
        ("a.csv", b"id;prompt;cost\n1;Why?;2\nGrand Total:;1;$2,50", "line 3: this looks like a total"),
        ("a.csv", b"id,prompt,n\n1,Why?,2\n,1,=SUM(C2:C2)", "line 3: this looks like a total"),
        ("a.md", b"|prompt|n|\n|---|---|\n|Why?|2|\n|**Total**|**2**|", "line 4: this looks like a total"),
        ("a.txt", b"Why?\n\nTotal: 1 prompt", "line 3: this looks like a total"),
        ("a.txt", b'Here you are:\n```json\n["Why?"]\n```', "line 2: this is a code fence"),
        ("a.txt", b"```\nWhy?\n```\nAnything else?", "line 1: this is a code fence"),
        ("a.csv", b"Here:\n```csv\nprompt\nWhy?\n```\nMore?", "line 5: this is a code fence"),
        ("a.jsonl", b'```\n{"prompt": "a"}\n{\n```', "line 3, column 2"),
        ("a.md", b"Here:\n|prompt|\n|---|\n|Why?|", "line 3: this is a rule"),
        ("a.txt", b"{\\rtf1\\ansi\nWhy?}", "line 1: this is rich text"),
        ("a.csv", b'prompt\n"Never closed\nMore', "line 2: a quote"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_questions(tmp_path / name)


PIECES = [
    *'{}[]",;:\t\n\r\0 \\',
    "\ufeff",
    '"turns"',
    '"role"',
    '"user"',
    '"content"',
    "prompt",
    "null",
    "```",
    "---",
    "|",
    "1e999",
    "\\ud800",
]
KEYS = st.sampled_from(["turns", "messages", "conversations", "role", "from", "content", "value", "text", "answer"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=300)
@given(
    st.sampled_from(["a", "a.json", "a.jsonl", "a.csv"]),
    st.binary()
    | st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode)
    | VALUES.map(json.dumps).map(str.encode),
)
def test_any_file_gives_text_or_a_refusal(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with contextlib.suppress(InputError):
        assert all(prompt.strip() for prompt in read_prompts(path))
    with contextlib.suppress(InputError):
        assert "".join(LongText(path).pieces()).encode()


def test_a_checkpoint_edited_on_windows_in_a_folder_with_accents(checkpoint, bundles, tmp_path):
    folder = checkpoint.rename(tmp_path / "mon modèle [1]")
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    for name, encoding in {"config.json": "utf-16", "tokenizer.json": "utf-8-sig"}.items():
        (folder / name).write_text((folder / name).read_text("utf-8"), encoding, newline="\r\n")
    with (
        edgekit.load(edgekit.export(folder, tmp_path / "le résultat [1]")) as edited,
        edgekit.load(bundles("llama")) as clean,
    ):
        assert edited.generate("Hi", max_tokens=9).token_ids == clean.generate("Hi", max_tokens=9).token_ids
