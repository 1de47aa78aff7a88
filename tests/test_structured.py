"""Schemas, regular expressions and grammars. The models are random, so only the grammar keeps them in line."""

import json
import re

import jsonschema
import pytest
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.runtimes.ir.graph import TARGET
from support.chats import encode_chat
from support.checkpoints import save_checkpoint
from support.drafting import ScriptedDrafter, use_drafter

WORD, SMALL = {"type": "string", "maxLength": 6}, {"type": "integer", "minimum": -5, "maximum": 300}
VALUES = [
    WORD,
    SMALL,
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 7},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "minLength": 3, "maxLength": 3},
    {"enum": ["red", "rød", "赤", 3, None]},
    {"const": {"a": [1, 'quote " and \\ slash']}},
    {"anyOf": [SMALL, WORD]},
    {"allOf": [SMALL, {"exclusiveMinimum": 250}]},
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHAPES = [
    lambda value: value,
    lambda value: {"type": "array", "items": value, "minItems": 1, "maxItems": 3},
    lambda value: record(first=value, second=record(inner=value)) | {"required": ["second"]},
    lambda value: {
        "$defs": {"it": value},
        "prefixItems": [{"$ref": "#/$defs/it"}, WORD],
        "items": False,
        "type": "array",
    },
]
PERSON = record(family_name=WORD, year_of_birth=SMALL, is_still_alive={"type": "boolean"})
SAMPLINGS = [{}, {"temperature": 1.0, "top_k": 40, "top_p": 0.9}, {"temperature": 0.7, "repetition_penalty": 1.3}]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_answer_fits_its_schema_and_is_the_same_with_drafts(model, shape):
    use_drafter(model, tree_size=12)
    for seed, value in enumerate(VALUES):
        options = {"json_schema": shape(value), "seed": seed, **SAMPLINGS[seed % 3]}
        plain, drafted = (model.generate("Hi", draft=draft, **options) for draft in ("none", "auto"))
        assert (plain.finish_reason, plain.token_ids) == ("stop", drafted.token_ids)
        jsonschema.validate(json.loads(plain.text), shape(value), format_checker=jsonschema.FormatChecker())


def test_every_backend_follows_a_schema(bundles, backend, finest):
    with edgekit.load(bundles("llama", finest), backend=backend) as model:
        use_drafter(model, tree_size=8)
        for sampling in SAMPLINGS[:2]:
            answer = model.generate("Hi", json_schema=record(name=WORD), seed=1, **sampling)
            jsonschema.validate(json.loads(answer.text), record(name=WORD))


def test_a_grammar_that_allows_what_the_model_wants_changes_nothing(model):
    digits = model.generate("Hi", regex="[0-9]{30}").text
    assert model.generate("Hi", regex=f"{digits[:10]}[0-9]{{20}}").text == digits
    tokens = encode_chat(model._session.codec, "Hi", None, {})
    ids = model._session.codec.encode_plain("0123456789")
    assert digits[0] == str(model.logits(tokens)[-1, ids].argmax())


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"regex": r"(é|ü){2}[a-c]{3}"}, r"(é|ü){2}[a-c]{3}"),
        ({"regex": ""}, ""),
        ({"grammar": 'start: "(" ITEM ("," ITEM)? ")"\nITEM: /[a-z]{1,2}/'}, r"\([a-z]{1,2}(,[a-z]{1,2})?\)"),
        ({"grammar": 'root ::= ("yes" | "no") "."'}, r"(yes|no)\."),
        ({"json_schema": '{"enum": [true]}'}, "true"),
    ],
)
def test_regular_expressions_and_grammars(model, option, pattern):
    result = model.generate("Hi", temperature=1.0, **option)
    assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


def test_forced_tokens_are_drafts_and_illegal_guesses_are_never_verified(model, monkeypatch):
    plain = model.generate("Hi", json_schema=PERSON, draft="none")
    use_drafter(model, ScriptedDrafter([], depth=0))
    stream = model.stream("Hi", json_schema=PERSON)
    assert {stream.drafter for _ in stream} == {None, "grammar"}
    stats = stream.result.stats
    assert (
        stats.rounds < plain.stats.rounds / 2 and stats.accepted_tokens >= stats.drafted_tokens - 1
    )  # the last ends it

    codec, backend, verified = model._session.codec, model._session.backend, set()
    use_drafter(model, ScriptedDrafter(codec.encode_plain("1a2b3c4d5e6f7g8h9i0j"), depth=3, decoys=6))
    run = backend.run

    def recording(graph, segments):
        if graph == TARGET and len(segments[0].selected) > 1:
            verified.update(segments[0].tokens)
        return run(graph, segments)

    monkeypatch.setattr(backend, "run", recording)
    model.generate("Hi", regex="[0-9]{20}")
    assert verified and verified <= set(codec.encode_plain("0123456789"))


def test_an_end_token_comes_only_where_the_grammar_may_end(tmp_path):
    checkpoint = save_checkpoint(tmp_path, "llama3")
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [256, 257]}')
    with edgekit.load(edgekit.export(checkpoint, tmp_path / "out", warm_seconds=0)) as model:
        use_drafter(model, tree_size=8)
        for seed in range(8):
            result = model.generate("Hi", regex="a{5}b*", temperature=100, seed=seed)
            assert re.fullmatch("a{5}b*", result.text) and result.token_ids[-1] in (256, 257)


def test_a_cap_cuts_an_answer_short_and_says_so(model):
    assert [model.generate("Hi", regex="abc", max_tokens=cap).finish_reason for cap in (2, 3)] == ["length", "stop"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {"const": {1}}}, "serializable"),
        ({"json_schema": "[" * 100_000}, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/absent"}}, "absent"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": 3}, "must be a string"),
        ({"grammar": "start: absent"}, "absent"),
        ({"regex": "a", "grammar": "start: /a/"}, "only one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(model, option, cause):
    with pytest.raises(edgekit.InputError, match=cause):
        model.stream("Hi", **option)


def test_the_command_takes_files_and_text(bundles, tmp_path):
    (tmp_path / "schema").write_text('{"const": "é"}', "utf-8-sig")
    (tmp_path / "grammar").write_text('start: "yes"\r\n')
    cases = {
        f"--json-schema={tmp_path / 'schema'}": '"é"',
        '--json-schema={"const": 1}': "1",
        f"--grammar={tmp_path / 'grammar'}": "yes",
        "--regex=a{3}": "aaa",
    }
    for flag, text in cases.items():
        assert CliRunner().invoke(app, ["run", str(bundles("llama3")), "Hi", flag]).stdout == f"{text}\n"


@pytest.mark.parametrize(
    "option",
    [
        {"grammar": "start: r0\n" + "".join(f'r{rule}: "a" r{rule + 1}\n' for rule in range(3000)) + 'r3000: "b"'},
        {"json_schema": {"properties": {f"p{number}": True for number in range(30_000)}}},
        {"regex": "a?" * 20_000},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_grammar_that_would_overflow_the_stack_or_take_minutes_is_refused(model, option):
    with pytest.raises(edgekit.InputError, match="it has more than"):
        model.generate("Hi", **option)
