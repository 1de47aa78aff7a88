"""Rings and recurrent states cannot be truncated. Going back must still give a cold run's bits, and save work."""

import functools
from contextlib import closing

import numpy as np
import pytest

import edgekit
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.checkpoints import Checkpoint, thinned
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.backends.kernel_headers import OPERATIONS_HEADER, Declarations
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.cache_kinds import LOG_ROWS
from edgekit.runtimes.ir.graph import TARGET, path_to
from edgekit.runtimes.ir.lineage import MOST_TAPS
from edgekit.runtimes.ir.operations.rowwise import MOST_LARGEST
from support.checkpoints import edit_json, random_tokens, save_checkpoint

CONTEXT, RING = 2304, 640
STOP = 257
TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + ':' + m.content + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:<think>{% endif %}"
)
"""Like Qwen3.5's, it opens the reasoning of a new answer, and leaves it out of earlier ones."""
FAMILIES = ["qwen3.5", "gemma4", "lfm3"]


@pytest.fixture(scope="module")
def long_bundles(tmp_path_factory):
    @functools.cache
    def export(family, quant="int4"):
        folder = save_checkpoint(tmp_path_factory.mktemp(family), family, max_position_embeddings=CONTEXT)
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, eos_token="</s>")
        return edgekit.export(folder, folder / "bundle", quant=quant, warm_seconds=0.01)

    return export


def run(device, sequence, tokens):
    """The logits after the last token."""
    for start in range(0, len(tokens), device.max_rows):
        chunk = tokens[start : start + device.max_rows]
        (scores,) = device.run(TARGET, [Segment.chain(sequence, chunk, [len(chunk) - 1])])
        sequence.keep(list(range(len(chunk))))
    return scores.logits[0].copy()


def assert_as_cold(device, sequence, tokens):
    text = sequence.tokens + tokens
    actual, expected = run(device, sequence, tokens), run(device, device.new_sequence(TARGET), text)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if device.is_exact else 0.06)


def words(count, seed=0):
    return "".join(np.random.default_rng(seed).choice(list("abcdefg "), count))


@pytest.mark.parametrize("family", ["gemma4", "lfm3"])
def test_a_ring_gives_what_a_whole_cache_does(long_bundles, monkeypatch, tmp_path, family, backend, finest):
    def logits():
        with closing(open_backend(backend, Bundle(long_bundles(family, finest)), BackendOptions(1024, 2))) as device:
            run(device, sequence := device.new_sequence(TARGET), tokens[: RING - 30])
            found, parents = [], [-1, 0, 0, 2, 1, 3, 5, 6, 4, 7, 9]
            for start in range(0, 99, len(parents)):  # trees across the place where it wraps
                tree = Segment(sequence, tokens[start : start + len(parents)], parents, list(range(len(parents))))
                found.append(device.run(TARGET, [tree])[0].logits.copy())
                sequence.keep(path_to(len(parents) - 1, parents))
            return sequence.graph.ring, device.is_exact, np.vstack([*found, run(device, sequence, tokens[:90])])

    tokens = random_tokens(RING)
    ring, is_exact, actual = logits()
    monkeypatch.setattr(Bundle, "_use_rings", lambda bundle: None)
    if backend in ("tensorrt", "ort-cuda"):  # they have saved graphs with rings
        monkeypatch.setenv("EDGEKIT_CACHE", str(tmp_path))
    no_ring, _, expected = logits()
    assert (ring.ring_slots, no_ring) == (RING, None)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if is_exact else 0.06)


def test_a_ring_s_memory_stops_growing(long_bundles):
    graph = Bundle(long_bundles("mistral")).target
    assert graph.cache_bytes(100) < graph.cache_bytes(RING) == graph.cache_bytes(10**6)
    with closing(open_backend("cpu", Bundle(long_bundles("mistral")), BackendOptions(CONTEXT, 2))) as device:
        run(device, sequence := device.new_sequence(TARGET), random_tokens(2000))
        assert sequence.save().nbytes == graph.cache_bytes(RING)


@pytest.mark.parametrize(("family", "lengths"), [("gemma4", [700, 403, 290, 0]), ("qwen3.5", [403, 403, 0, 0])])
def test_rewinding_gives_the_longest_length_that_it_can(long_bundles, family, lengths, backend, finest):
    with closing(open_backend(backend, Bundle(long_bundles(family, finest)), BackendOptions(1100, 2))) as device:
        tokens, sequence, copy = random_tokens(1050), device.new_sequence(TARGET), device.new_sequence(TARGET)
        run(device, sequence, tokens[:400])
        run(device, sequence, tokens[400:403])  # these wait in the log
        sequence.checkpoint()
        run(device, sequence, tokens[403:])
        snapshot = sequence.save()
        copy.load(snapshot)
        assert_as_cold(device, copy, [1, 2])
        for wanted, expected in zip([700, 450, 290, 0], lengths, strict=True):
            copy.load(snapshot)
            assert snapshot.shared_length(tokens[:wanted]) == copy.shared_length(tokens[:wanted]) == expected
            assert copy.rewind(wanted) == expected
            assert_as_cold(device, copy, [3, 4])


def test_a_checkpoint_does_not_outlive_its_text(long_bundles):
    with closing(open_backend("cpu", Bundle(long_bundles("qwen3.5")), BackendOptions(256, 2))) as device:
        sequence = device.new_sequence(TARGET)
        for seed in (1, 2):
            run(device, sequence, random_tokens(40, seed))
            sequence.checkpoint()
        assert sequence.rewind(79) == 40
        run(device, sequence, random_tokens(50, 3))
        assert sequence.rewind(85) == 40


def test_a_chain_beyond_the_log_is_kept_whole_or_not_at_all(long_bundles):
    with closing(open_backend("cpu", Bundle(long_bundles("qwen3.5")), BackendOptions(256, 2))) as device:
        run(device, sequence := device.new_sequence(TARGET), random_tokens(40))
        with pytest.raises(ValueError, match="trees of at most 32 rows"):
            device.run(TARGET, [Segment(sequence, [1] * 33, [-1] * 33, [])])
        device.run(TARGET, [Segment.chain(sequence, [1] * 33, [])])
        with pytest.raises(ValueError, match="cannot be taken back"):
            sequence.keep([0, 1])
        assert sequence.rewind(40) == 0
        assert_as_cold(device, sequence, [5, 6])


def test_a_state_that_a_run_left_half_changed_is_not_used(long_bundles, monkeypatch):
    with edgekit.load(long_bundles("qwen3.5"), backend="cpu") as model:
        prompt, device, calls = words(200), model._session.backend, []
        first = model.generate(prompt, raw=True, max_tokens=6, draft="none")
        longer = prompt + "ab"
        expected = model.generate(longer, raw=True, max_tokens=6, draft="none", remember=False).token_ids

        def interrupted(*arguments, usual=device._run):
            scores = usual(*arguments)
            calls.append(1)
            if len(calls) == 3:
                raise MemoryError
            return scores

        monkeypatch.setattr(device, "_run", interrupted)
        with pytest.raises(MemoryError):
            model.generate(longer, raw=True, max_tokens=6, draft="none")
        sequence = model._session.engine.free_sequence()
        assert sequence.shared_length(sequence.tokens) == first.stats.prompt_tokens - 16
        assert model.generate(longer, raw=True, max_tokens=6, draft="none").token_ids == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_turn_runs_little_of_the_first_again(long_bundles, family):
    with edgekit.load(long_bundles(family), backend="cpu", context=CONTEXT) as model:
        chat = [{"role": "system", "content": words(300)}, {"role": "user", "content": words(1680, 1)}]
        first = model.generate(chat, max_tokens=120, regex="[a-z]{120}")
        assert first.stats.prompt_tokens >= 2000
        later = [*chat, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
        other = [chat[0], {"role": "user", "content": words(40, 2)}]
        for messages, least in [
            (later, first.stats.prompt_tokens - 16),
            (chat, first.stats.prompt_tokens - 16),
            (other, 309),
        ]:
            result = model.generate(messages, max_tokens=20)
            assert result.stats.cached_tokens >= least
            assert result.token_ids == model.generate(messages, max_tokens=20, draft="none", remember=False).token_ids


def test_the_place_where_prompts_fork_is_learnt(long_bundles):
    with edgekit.load(long_bundles("qwen3.5"), backend="cpu") as model:
        results = [model.generate(words(200) + letter * 100, raw=True, max_tokens=2) for letter in "xyz"]
    assert [result.stats.cached_tokens for result in results] == [0, 0, 200]


@pytest.mark.parametrize("length", [5, 10, 30, 60])
def test_a_system_prompt_is_reused_whatever_the_length_of_the_questions(long_bundles, length):
    with edgekit.load(long_bundles("qwen3.5"), backend="cpu") as model:
        results = [model.generate(letter * length, system=words(300), max_tokens=2) for letter in "xyz"]
    assert all(result.stats.cached_tokens >= 300 for result in results[1:])


@pytest.mark.parametrize(("share", "keeps_long"), [(0.99, True), (0.1, False)])
def test_a_text_too_large_for_the_prefix_cache_loses_checkpoints_or_stays_out(long_bundles, share, keeps_long):
    chat = [{"role": "system", "content": words(100)}, {"role": "user", "content": words(1100, 1)}]
    with edgekit.load(long_bundles("qwen3.5"), backend="cpu", context=CONTEXT) as model:
        length = model.generate(chat, max_tokens=2).stats.prompt_tokens
        budget = int(share * model._session.engine.free_sequence().save().nbytes)
    with edgekit.load(long_bundles("qwen3.5"), backend="cpu", context=CONTEXT, prefix_cache=budget) as model:
        for prompt in (chat, words(20, 2)):
            model.generate(prompt, max_tokens=2)
        assert model._session.engine.caches.copied_bytes <= budget
        assert model.generate(chat, max_tokens=2).stats.cached_tokens == (length - 16) * keeps_long


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_prefix_keeps_its_checkpoints(long_bundles, tmp_path, family):
    system = words(700)
    with edgekit.load(long_bundles(family), backend="cpu", context=1024) as model:
        model.save_prefix(
            tmp_path / "prefix", [{"role": "system", "content": system}, {"role": "user", "content": words(60)}]
        )
        expected = model.generate("Hello", system=system, max_tokens=12, remember=False).token_ids
    with edgekit.load(long_bundles(family), backend="cpu", context=1024) as model:
        model.load_prefix(tmp_path / "prefix")
        result = model.generate("Hello", system=system, max_tokens=12)
    assert result.token_ids == expected
    assert result.stats.cached_tokens >= 709


@pytest.mark.parametrize("family", [*FAMILIES, "nemotron"])
def test_drafts_and_batches_keep_the_text(long_bundles, family):
    prompts = [words(length, length) * 3 for length in (5, 30, 230)]
    with edgekit.load(long_bundles(family), backend="cpu", context=1024) as model:
        model._session.planner.costs = lambda length: [1.0] * 32  # so that trees are as large as they can be
        settings = {"raw": True, "max_tokens": 40, "regex": "[abc]{40}"}
        plain = [model.generate(prompt, draft="none", remember=False, **settings).token_ids for prompt in prompts]
        drafted = [model.generate(prompt, **settings) for prompt in prompts]
        assert [result.token_ids for result in drafted] == plain
        assert sum(result.stats.accepted_tokens for result in drafted) > 10
        assert [result.token_ids for result in model.generate_batch(prompts, **settings)] == plain


def test_thinning_keeps_the_latest_and_the_widest_apart():
    points = [Checkpoint(length, length, length, [], []) for length in (500, 100, 510, 130, 505)]
    assert [each.length for each in thinned(points, 3)] == [100, 500, 510]


def test_the_kernels_have_the_registry_s_limits():
    assert [*map(Declarations(OPERATIONS_HEADER).constant, ("LOG_ROWS", "MOST_TAPS", "MOST_LARGEST"))] == [
        LOG_ROWS,
        MOST_TAPS,
        MOST_LARGEST,
    ]
