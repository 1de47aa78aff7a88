import json
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from edgekit.errors import InputError
from edgekit.evaluation.harness import HarnessModel, Tasks
from edgekit.runtimes.session import Session
from edgekit.runtimes.validation.reference_logits import log_softmax
from support.checkpoints import byte_tokenizer, reference_logits

CONTEXT = 96
LONG = "The river rises in the hills, and it reaches the sea after three days. " * 3


def requests(kind, *arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(scope="module")
def pair(checkpoints, bundles):
    """The adapter, and the harness's own model for transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints("llama3"), dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>"
    )
    session = Session(bundles("llama3", "fp32"), context=CONTEXT)
    yield HarnessModel(session), HFLM(model, tokenizer=tokenizer, max_length=CONTEXT, device="cpu")
    session.backend.close()


def test_likelihoods_agree_with_the_harness_own_model(pair):
    choices = [("The sky is", " blue"), ("The sky is", " not green"), ("", "Hello"), (LONG, "Yes"), (LONG[:80], "n")]
    own, expected = (model.loglikelihood(requests("loglikelihood", *choices)) for model in pair)
    assert [score for score, _ in own] == pytest.approx([score for score, _ in expected], rel=1e-4)
    assert [is_greedy for _, is_greedy in own] == [is_greedy for _, is_greedy in expected]

    own, expected = (model.loglikelihood_rolling(requests("loglikelihood_rolling", (LONG,), ("Hi",))) for model in pair)
    assert own == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_choices_and_questions_share_their_start_on_any_kind_of_cache(checkpoints, bundles, monkeypatch, family):
    choices = [(LONG + question, answer) for question in ("Why?", "How?", "Is it?") for answer in (" Yes", " No!")]
    session, rows = Session(bundles(family, "fp32"), backend="cpu"), []
    with closing(session.backend) as device:
        run = device.run
        monkeypatch.setattr(device, "run", lambda graph, parts: rows.extend(parts[0].tokens) or run(graph, parts))
        scores = HarnessModel(session).loglikelihood(requests("loglikelihood", *choices))
    # A hybrid runs the shared start again for the second question, which shows where the texts fork.
    assert len(rows) == (1 + (family == "qwen3.5")) * len(LONG) + len("WhyHowIs it") + 6 * 4
    tokens = byte_tokenizer().encode("".join(choices[-1])).ids
    expected = log_softmax(reference_logits(checkpoints(family), tokens))[range(-5, -1), tokens[-4:]].sum()
    assert scores[-1][0] == pytest.approx(expected, rel=1e-4)


def test_generation_agrees_and_stops(pair):
    def generate(model, **settings):
        return model.generate_until(requests("generate_until", ("The sky", {"max_gen_toks": 30, **settings})))[0]

    text = generate(pair[0], until=["never"])
    assert text == generate(pair[1], until=["never"])
    letter = next(letter for letter in text[2:] if letter.isascii())
    assert generate(pair[0], until=letter) == text.partition(letter)[0]
    assert generate(pair[0], temperature=5.0, do_sample=False) == text != generate(pair[0], temperature=5.0)


def test_a_task_runs_from_the_command(pair, checkpoints, bundles, tmp_path, monkeypatch):
    scores = pair[1].loglikelihood(requests("loglikelihood", ("Pick", " a"), ("Pick", " b")))
    best = int(scores[1][0] > scores[0][0])
    labels = (best, best, best, 1 - best, 1 - best)
    (tmp_path / "items.jsonl").write_text("".join(json.dumps({"label": label}) + "\n" for label in labels))
    task = {"task": "picking", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "items.jsonl")}}
    task |= {"test_split": "train", "doc_to_text": "Pick", "doc_to_choice": ["a", "b"], "doc_to_target": "label"}
    (tmp_path / "picking.yaml").write_text(json.dumps(task))
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "edgekit", "eval", bundles("llama3", "fp32"), "--source", checkpoints("llama3")]
    command += ["--task", tmp_path / "picking.yaml", "--limit=4", "--runs=1", "--tokens=32", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["bundles"][0]["tasks"]["picking"]["acc"] == 0.75


def test_an_unknown_task_is_named():
    with pytest.raises(InputError, match="'no_such_task' is neither"):
        Tasks(["no_such_task"], None)
