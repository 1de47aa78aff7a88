"""SmolLM2-135M-Instruct and SmolVLM-256M-Instruct, downloaded on first use."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import transformers
from PIL import Image, ImageDraw

import edgekit
from edgekit.bench import BUILT_IN
from edgekit.exporters.sources.hub import Source
from edgekit.runtimes.validation.reference_logits import kl_divergence
from support.chats import encode_chat
from support.checkpoints import reference_logits, relative_error
from support.counting import count_steps
from support.drafting import use_drafter
from support.vision import load_vision_oracle

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": BUILT_IN[-1].text}]


@pytest.fixture(scope="module")
def fp32(tmp_path_factory):
    return edgekit.export(NAME, tmp_path_factory.mktemp("fp32"), quant="fp32", warm_seconds=0)


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        count_steps(patch)
        return edgekit.export(NAME, tmp_path_factory.mktemp("int4"), warm_seconds=16)


@pytest.fixture(scope="module")
def oracle(fp32):
    folder = Source(NAME).require("model.safetensors").parent
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True
    )
    return tokens["input_ids"], reference_logits(folder, tokens["input_ids"])


def test_prompt_and_fp32_logits_match(fp32, oracle, host_backend):
    tokens, expected = oracle
    with edgekit.load(fp32, backend=host_backend) as model:
        assert encode_chat(model._session.codec, MESSAGES, None, {}) == tokens
        assert relative_error(model.logits(tokens), expected) < 1e-4


def test_int4_is_close_and_answers(int4, oracle, host_backend):
    tokens, expected = oracle
    with edgekit.load(int4, backend=host_backend) as model:
        assert kl_divergence(expected, model.logits(tokens)).mean() < 0.3
        result = model.generate("What is the capital of France? Answer in one sentence.", max_tokens=200, draft="none")
    assert "Paris" in result.text
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafters_keep_the_text_and_are_accepted(int4, temperature):
    settings = {"max_tokens": 120, "temperature": temperature, "seed": 5, "remember": False}
    with edgekit.load(int4, backend="cpu") as model:
        use_drafter(model, tree_size=8)
        plain = [model.generate(question.text, draft="none", **settings) for question in BUILT_IN]
        for draft, floor in {"suffix": 1.1, "recycling": 1.1, "auto": 1.2}.items():
            results = [model.generate(question.text, draft=draft, **settings) for question in BUILT_IN]
            assert [result.token_ids for result in results] == [result.token_ids for result in plain]
            rounds = sum(result.stats.rounds for result in results)
            assert 1 + sum(result.stats.accepted_tokens for result in results) / rounds > floor


@pytest.mark.parametrize(("name", "expected"), [("chat", "Paris"), ("extract", "'age': "), ("tools", "thermometer")])
def test_the_examples_run(int4, monkeypatch, capsys, name, expected):
    monkeypatch.setattr(sys, "argv", [name, str(int4)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    assert expected in capsys.readouterr().out


def test_a_picture_gets_the_tokens_of_transformers_and_the_example_reads_it(tmp_path, monkeypatch, capsys):
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this image?"
    ImageDraw.Draw(image := Image.new("RGB", (300, 200), "white")).ellipse((90, 40, 210, 160), "red")
    bundle = edgekit.export(name, tmp_path / "bundle", quant="fp32", warm_seconds=0)
    with edgekit.load(bundle, image_tokens=64) as model:
        result = model.generate(question, images=[image], max_tokens=8)

    processor = transformers.AutoProcessor.from_pretrained(name)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    tokens = load_vision_oracle(name).float().generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    assert tokens[result.stats.prompt_tokens :] == result.token_ids

    image.save(tmp_path / "frame.png")
    monkeypatch.setattr(sys, "argv", ["frames", str(tmp_path), "What is the main subject?", str(bundle)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "frames.py"))
    assert json.loads(capsys.readouterr().out).keys() == {"frame", "subject", "has_person"}
