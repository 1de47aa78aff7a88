"""Training on a tiny model. Where a test depends on how much is learnt, a clock that counts steps sets the budget."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import edgekit
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.model import Model
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.training import drafter, samples, trainer
from edgekit.exporters.training.student import Student
from edgekit.exporters.training.work_folder import claim
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import byte_tokenizer, edit_tensors, random_tokens, save_checkpoint
from support.counting import LEAST, count_training_steps
from support.draft_heads import KEPT
from support.drafting import ask_always

QUICK = {"minutes": LEAST, "data_minutes": LEAST, "progress": False, "threads": 1}


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    """Its next token depends mostly on the last one, which a head can learn in seconds."""
    checkpoint = save_checkpoint(
        tmp_path_factory.mktemp("in"), "llama", tie_word_embeddings=False, max_position_embeddings=96
    )
    edit_tensors(
        checkpoint,
        lambda t: [
            t[name].__imul__(gain) for name, gain in {"model.embed_tokens.weight": 150, "lm_head.weight": 2}.items()
        ],
    )
    return edgekit.export(checkpoint, tmp_path_factory.mktemp("bundle"), warm_seconds=0)


@pytest.fixture
def counted_time(monkeypatch):
    count_training_steps(monkeypatch)


def facts_of(folder):
    return json.loads((folder / "config.json").read_text())["edgekit"]


def first_guess_rate(bundle, head, folder):
    with edgekit.load(edgekit.export(bundle, folder, draft=head, warm_seconds=0)) as model:
        (drafter,) = ask_always(model, 4)
        for seed, prompt in enumerate(["one", "two", "three"] * 8):
            model.generate(prompt, max_tokens=50, temperature=0.5, seed=seed)
    return drafter.hits[0] / drafter.tries[0]


@pytest.mark.parametrize(
    ("method", "floor", "is_bf16"),
    [
        ("eagle3", 0.5, False),
        ("eagle3", 0.5, True),
        ("medusa", 0.18, False),
        ("hydra", 0.5, False),
        ("hydra++", 0.5, False),
        ("mtp", 0.5, False),
        ("draft-model", 0.18, False),
    ],
)
def test_a_trained_drafter_is_accepted(
    learnable, checkpoints, tmp_path, counted_time, monkeypatch, method, floor, is_bf16
):
    monkeypatch.setattr(drafter, "multiplies_bf16", lambda: is_bf16)
    options = {
        "method": method,
        "init": checkpoints("llama3") if method == "draft-model" else None,
        "samples": tmp_path / "text",
    }
    untrained = edgekit.train(learnable, tmp_path / "untrained", minutes=0, data_minutes=8, threads=1, **options)
    trained = edgekit.train(learnable, tmp_path / "trained", minutes=5, data_minutes=0, threads=1, **options)
    assert first_guess_rate(learnable, untrained, tmp_path / "a") < floor / 2
    assert first_guess_rate(learnable, trained, tmp_path / "b") > floor
    assert facts_of(trained)["held_out_acceptance"][0] > floor
    assert {path.suffix for path in trained.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    "kind",
    [
        "eagle3-safeailab",
        "eagle3-speculators",
        "mtp-speculators",
        "medusa",
        "hydra",
        "hydra-ungrounded",
        "hydra++",
        "draft-model",
    ],
)
def test_the_training_module_gives_the_reference_s_logits_as_the_exported_graph_does(
    deep_bundles, deep_oracle, heads, kind
):
    (folder, reference), tokens = heads(kind), random_tokens(20)
    target = Target(Model.of(Bundle(deep_bundles("fp32"))))
    draft = DraftSource(str(folder)).read("draft", target, byte_tokenizer())
    with torch.no_grad():
        stream, last = deep_oracle(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states, []
        hook = deep_oracle.model.norm.register_forward_pre_hook(lambda _, x: last.append(x[0]))
        deep_oracle(torch.tensor([tokens[:-1]]))
        hook.remove()
        residuals = [block.input for block in target.graph.blocks if block.kind in ("attention", "head")]
        by_name = dict(zip(residuals, [*stream[:-1], *last], strict=True))
        features = np.hstack([np.empty((19, 0)), *(by_name[name][0] for name, _ in target.graph.outputs)])
        sample = Sample(np.array(tokens), np.zeros((9, 8)), np.zeros((9, 8)), features)
        student = Student(draft, target)
        by_depth, strided = (
            [(guessed, values["logits"]) for guessed, values in student.levels(sample, rows)]
            for rows in (slice(None), slice(1, None, 3))
        )
    assert len(by_depth) == (1 if kind == "draft-model" else 3)
    for depth, ((guessed, logits), (some_guessed, some_logits)) in enumerate(zip(by_depth, strided, strict=True)):
        assert guessed.tolist() == list(range(-len(logits), 0))
        assert (len(some_guessed) < len(guessed)) == (kind.startswith(("eagle3", "mtp")) and depth > 0)
        np.testing.assert_allclose(some_logits, logits[some_guessed], atol=1e-4)
        for back in (1, 4):
            expected = reference(tokens[: 20 - back - depth], tokens[20 - back - depth : 20 - back])
            np.testing.assert_allclose(logits[-back], expected[KEPT] if "eagle3" in kind else expected, atol=2e-3)


@pytest.mark.parametrize("kind", ["eagle3-safeailab", "medusa", "hydra++"])
def test_it_starts_from_a_published_head_and_keeps_its_layout(deep_bundles, heads, tmp_path, kind):
    before = DraftSource(str(heads(kind)[0]))
    after = DraftSource(str(edgekit.train(deep_bundles("int4"), tmp_path / "head", init=heads(kind)[0], **QUICK)))
    assert (after.method, sorted(after.checkpoint)) == (before.method, sorted(before.checkpoint))
    changes = [
        np.abs(after.checkpoint.as_stored(n) * 1.0 - before.checkpoint.as_stored(n)).max() for n in after.checkpoint
    ]
    assert 0 < max(changes) < 0.05


@pytest.mark.parametrize("family", ["gemma2", "phi4", "granite4", "qwen3.5", "gemma4", "nemotron"])
def test_a_draft_model_is_saved_in_its_family_s_layout(learnable, checkpoints, tmp_path, monkeypatch, family):
    students = []
    monkeypatch.setattr(drafter, "Student", lambda *given: students.append(Student(*given)) or students[0])
    saved = DraftSource(str(edgekit.train(learnable, tmp_path / "head", init=checkpoints(family), **QUICK)))
    target = Target(Model.of(Bundle(learnable)))
    before, after = (each.read("d", target, None).weights for each in (DraftSource(str(checkpoints(family))), saved))
    assert len(students[0].trained) > 18
    for name, parameter in students[0].trained.items():
        np.testing.assert_allclose(after[f"d/{name}"].whole(), parameter.detach(), rtol=1e-6, atol=1e-7)
        assert not np.array_equal(after[f"d/{name}"].whole(), before[f"d/{name}"].whole())


@pytest.mark.parametrize(("ending", "saved"), [(KeyboardInterrupt, 14), (MemoryError, 10)])
def test_a_run_that_is_cut_short_resumes_to_the_same_weights(
    learnable, tmp_path, counted_time, monkeypatch, ending, saved
):
    options = {"minutes": 0.5, "data_minutes": 0, "samples": tmp_path / "text", "method": "medusa", "threads": 1}
    whole = edgekit.train(learnable, tmp_path / "whole", **options | {"data_minutes": 2})
    monkeypatch.setattr(trainer, "SAVE_SECONDS", 10)
    step, steps = trainer.Trainer._step, []

    def dying(self, *arguments):
        steps.append(self.steps)
        if len(steps) == 15:
            raise ending
        step(self, *arguments)

    monkeypatch.setattr(trainer.Trainer, "_step", dying)
    with pytest.raises(ending):
        edgekit.train(learnable, tmp_path / "cut", **options)
    with pytest.raises(edgekit.InputError, match="unfinished run, which differs from this one in its method"):
        edgekit.train(learnable, tmp_path / "cut", **options | {"method": "hydra"})
    resumed = edgekit.train(learnable, tmp_path / "cut", **options)
    assert steps == [*range(15), *range(saved, 30)]
    assert (resumed / "medusa_lm_head.safetensors").read_bytes() == (whole / "medusa_lm_head.safetensors").read_bytes()


def test_the_user_s_prompts_are_what_it_answers(learnable, tmp_path):
    (tmp_path / "prompts.txt").write_text("first question\n\n" + "a long one " * 4)
    edgekit.train(learnable, tmp_path / "head", prompts=tmp_path / "prompts.txt", samples=tmp_path / "text", **QUICK)
    folder = samples.SampleFolder(tmp_path / "text", {}, Bundle(learnable).target)
    texts = [byte_tokenizer().decode(folder.read(path).tokens.tolist()) for path in folder.paths()]
    assert {text.startswith("user:first question\nassistant:") for text in texts} == {True, False}
    assert all("a long one \nassistant:" in text or "first question" in text for text in texts)


def test_two_processes_through_accelerate(learnable, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "-m",
        "edgekit",
    ]
    options = ["train", learnable, "-o", tmp_path / "head", "--minutes", str(LEAST), "--data-minutes", str(LEAST)]
    done = subprocess.run(
        [*launch, *options], env=os.environ | {"ACCELERATE_USE_CPU": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Saved") == 1 and "Training: held-out acceptance" in done.stderr
    assert facts_of(tmp_path / "head")["processes"] == 2


def test_a_whole_vocabulary_head_is_exported_with_the_tokens_that_it_learnt(learnable, tmp_path):
    head = edgekit.train(learnable, tmp_path / "head", method="medusa", draft_vocab=100, **QUICK)
    bundle = Bundle(edgekit.export(learnable, tmp_path / "out", draft=head, warm_seconds=0))
    assert bundle.draft_vocabulary(bundle.drafts["medusa"]) == facts_of(head)["vocabulary"]
    assert len(facts_of(head)["vocabulary"]) == 100


def test_one_run_at_a_time_and_a_damaged_sample_is_named(learnable, tmp_path):
    with claim(tmp_path / "head", {}), pytest.raises(edgekit.InputError, match="Another run"):
        edgekit.train(learnable, tmp_path / "head", **QUICK)
    (tmp_path / "cut.safetensors").touch()
    with pytest.raises(edgekit.InputError, match=r"cut\.safetensors is damaged"):
        edgekit.train(learnable, tmp_path / "head", samples=tmp_path, **QUICK)


def test_refusals(learnable, bundles, deep_bundles, heads, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").touch()
    edgekit.train(learnable, tmp_path / "first", samples=tmp_path / "text", **QUICK)
    for number, (bundle, options, message) in enumerate(
        [
            (learnable, {"method": "dflash"}, "method must be one of"),
            (learnable, {"method": "draft-model"}, "Name it with --init"),
            (learnable, {"minutes": -1}, "minutes must"),
            (learnable, {"data_minutes": 0}, "too little to train on"),
            (bundles("llama"), {"samples": tmp_path / "text"}, "written by another model"),
            (deep_bundles("int4"), {"init": heads("dflash")[0]}, "exported but not trained"),
            (deep_bundles("int4"), {"init": heads("medusa")[0], "method": "hydra"}, "is a medusa drafter"),
        ]
    ):
        with pytest.raises(edgekit.InputError, match=message):
            edgekit.train(bundle, tmp_path / str(number), **QUICK | options)
    with pytest.raises(edgekit.InputError, match="not an empty folder"):
        edgekit.train(learnable, tmp_path / "taken", **QUICK)
