"""The text that an export tries a drafter on, and what a plan makes of it."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import edgekit
from edgekit.cli import app
from edgekit.exporters import synthetic_text
from edgekit.exporters.drafts import acceptance_rate, recycling_table, trial_text
from edgekit.exporters.drafts.vocab_trim import TokenCounts
from edgekit.exporters.synthetic_text import Sample
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import byte_tokenizer, edit_json, save_checkpoint
from support.counting import LEAST, count_steps

SYSTEM = "Zebras obey. " * 20
"""Longer than the context of a trial on the model's own text."""


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    count_steps(monkeypatch)
    monkeypatch.setattr(recycling_table, "WRITTEN_PER_NGRAM", 0)  # so that all requests are the trial's
    monkeypatch.setattr(acceptance_rate, "ANSWER_TOKENS", 16)


@pytest.fixture
def chats(tmp_path):
    records = [{"messages": [{"role": "user", "content": f"Quokka {number % 20}"}]} for number in range(22)]
    (tmp_path / "private.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "private.jsonl"


@pytest.fixture
def trained(heads, tmp_path):
    folder = shutil.copytree(heads("eagle3-speculators")[0], tmp_path / "head")
    edit_json(folder / "config.json", edgekit={"format_version": 1, "held_out_acceptance": [0.82, 0.7, 0.6]})
    return folder


@pytest.fixture
def asked(monkeypatch):
    """The prompts of the trials' requests, and of those that write samples."""
    texts, real = [], synthetic_text.new_request

    def noting(*arguments):
        request = real(*arguments)
        texts.append(byte_tokenizer().decode(request.tokens))
        return request

    for module in (acceptance_rate, synthetic_text):
        monkeypatch.setattr(module, "new_request", noting)
    return texts


def only_spec(folder):
    (spec,) = Bundle(folder).drafts.values()
    return spec


def plan(*arguments):
    command = ["plan", *map(str, arguments), "--device", "orin-nano-8gb"]
    rows = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["configurations"]
    return rows, " ".join(CliRunner().invoke(app, command).stdout.split())


@pytest.mark.parametrize(
    ("option", "name"),
    [("prompts", "the export's prompts"), ("calibrate", "the calibration file"), ("draft_corpus", "the draft corpus")],
)
def test_a_drafter_is_tried_once_on_each_of_the_user_s_whole_chats(checkpoints, chats, tmp_path, asked, option, name):
    options = {option: chats, "system": SYSTEM, "warm_seconds": 2000, "draft": checkpoints("llama3"), "quant": "int8"}
    if option == "calibrate":
        options |= {"calibration_tokens": 512, "quant": "int4"}
    folder = edgekit.export(checkpoints("llama3"), tmp_path / "out", **options)
    assert len(asked) == len(set(asked)) == 20 and all(SYSTEM.strip() in text and "Quokka" in text for text in asked)
    facts, manifest = only_spec(folder).facts, (folder / "edgekit.json").read_text()
    assert facts["measured_on"] == name and facts["joint_acceptance"] > facts["training_free_acceptance"]
    assert not any(word in manifest for word in ("private", "Quokka", "Zebras"))
    rows, text = plan(folder)
    rates = {max(facts[key], 0.01) for key in ("joint_acceptance", "training_free_acceptance")}
    assert all(min(abs(row["assumed_acceptance"] - rate) for rate in rates) < 0.011 for row in rows)
    assert {row["acceptance_measured_on"] for row in rows} == {name} and f"was measured on {name}." in text
    assert f"measured_on {name}" in CliRunner().invoke(app, ["inspect", str(folder)]).stdout


@pytest.mark.parametrize("seconds", [0, 80])
def test_without_text_a_trained_head_starts_from_its_held_out_acceptance(deep_bundles, trained, tmp_path, seconds):
    folder = edgekit.export(deep_bundles("fp32"), tmp_path / "out", draft=trained, warm_seconds=seconds)
    spec = only_spec(folder)
    assert spec.facts["acceptance"] == [0.82, 0.7, 0.6] and spec.gains[0] > 0.6
    rows, text = plan(deep_bundles("fp32"), "--draft", trained)
    assert 0.82 in [row["assumed_acceptance"] for row in rows] and "on the text that its training held out" in text


def test_prompts_alone_try_a_bundle_s_drafters_again(deep_bundles, trained, chats, tmp_path):
    first = edgekit.export(deep_bundles("fp32"), tmp_path / "first", draft=trained, warm_seconds=0)
    spec = only_spec(edgekit.export(first, tmp_path / "again", prompts=chats, warm_seconds=80))
    assert spec.facts["acceptance"][0] < 0.2 and spec.gains[0] < 0.2


@pytest.mark.parametrize("recorded", [[float("nan")], "high", [], [7.0]])
def test_a_held_out_figure_that_makes_no_sense_is_ignored(deep_bundles, trained, tmp_path, recorded):
    edit_json(trained / "config.json", edgekit={"held_out_acceptance": recorded})
    folder = edgekit.export(deep_bundles("fp32"), tmp_path / "out", draft=trained, warm_seconds=0)
    assert "acceptance" not in only_spec(folder).facts


@pytest.mark.parametrize(("option", "is_counted"), [("prompts", True), ("draft_corpus", False)])
def test_trimming_counts_answers_to_prompts_but_not_to_a_corpus_s_secrets(
    drafted, chats, tmp_path, monkeypatch, option, is_counted
):
    counted = []
    monkeypatch.setattr(TokenCounts, "add_sample", lambda self, sample: counted.append(sample.tokens.tolist()))
    edgekit.export(drafted("eagle"), tmp_path / "out", draft_vocab=32, warm_seconds=LEAST, **{option: chats})
    assert bool(counted) == is_counted and all("Quokka" in byte_tokenizer().decode(tokens) for tokens in counted)


def test_a_corpus_that_holds_no_usable_chat_still_exports(deep_bundles, heads, tmp_path, asked):
    texts = {"plain": ("Pack my box.\n" * 90, "the draft corpus")}
    texts["odd"] = (json.dumps({"messages": [{"role": "critic", "content": "No."}]}), "the model's own text")
    for name, (text, measured_on) in texts.items():
        (tmp_path / name).write_text(text)
        options = {"draft": heads("eagle")[0], "draft_corpus": tmp_path / name, "warm_seconds": 80}
        folder = edgekit.export(deep_bundles("fp32"), tmp_path / f"{name}-out", **options)
        assert only_spec(folder).facts["measured_on"] == measured_on
    assert "Pack my box." in asked[0]


def test_options_that_would_apply_to_nothing_are_refused(checkpoints, bundles, chats, tmp_path):
    (tmp_path / "plain").write_text("Pack my box.")
    cases = [
        ({"prompts": chats}, "there is none"),
        ({"draft_corpus": chats, "system": "Obey."}, "there is none"),
        ({"prompts": chats, "draft": "swift", "warm_seconds": 0}, "--warm-seconds is 0"),
        ({"draft": "swift", "system": "Obey."}, "system applies to chats"),
        ({"draft": "swift", "system": "Obey.", "draft_corpus": tmp_path / "plain"}, "system applies to chats"),
    ]
    for model in (checkpoints("llama"), bundles("llama")):
        for options, message in cases:
            with pytest.raises(edgekit.InputError, match=message):
                edgekit.export(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("generated", "taken", "turns"), [([5, 6, 0, 7, 0], 2, 2), ([5, 0, 6, 7, 8, 0], 3, 1), ([5] * 99, 32, 2)]
)
def test_a_trial_starts_inside_a_short_chat_and_ends_with_it(generated, taken, turns):
    sample = Sample(np.array([1, 2, *generated]), np.zeros((len(generated), 8)), None, None)
    assert trial_text._within(sample, [0]) == ([1, 2, *generated[:taken]], turns)


def test_training_reads_long_prompts_whole_and_leaves_out_those_beyond_its_limit(tmp_path, asked, caplog, monkeypatch):
    monkeypatch.setattr(synthetic_text, "LONGEST_CONTEXT", 1400)
    checkpoint = save_checkpoint(tmp_path / "in", "llama", max_position_embeddings=2048)
    bundle = edgekit.export(checkpoint, tmp_path / "bundle", warm_seconds=0)
    (tmp_path / "prompts").write_text(f"One\nTwo\n{'Three' * 100}\n")
    options = {"prompts": tmp_path / "prompts", "minutes": 0, "data_minutes": 1.5, "threads": 1, "method": "medusa"}
    edgekit.train(bundle, tmp_path / "head", system=SYSTEM * 4, **options)
    assert asked and all((SYSTEM * 4).strip() in text and "Three" not in text for text in asked)
    assert "1 of 3 prompts have over 1144 tokens" in caplog.text
    with pytest.raises(edgekit.InputError, match="A prompt may have 1144 tokens"):
        edgekit.train(bundle, tmp_path / "other", system=SYSTEM * 5, **options)
