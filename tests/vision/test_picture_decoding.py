"""Pictures in the decode loop: every backend's logits, and the same bits with drafts, caches and company."""

import functools
import itertools

import numpy as np
import pytest

import edgekit
from edgekit.errors import InputError
from edgekit.evaluation.source_model import SourceModel
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.request_builder import encode_prompt
from edgekit.runtimes.vision import feed
from support.checkpoints import relative_error
from support.drafting import ScriptedDrafter, record_choices, use_drafter
from support.setups import NATIVE, ON_TWIN
from support.vision import VISION, logits_after, picture

WIDE, TALL = picture(70, 31), picture(23, 45, seed=1)
KINDS = ["smolvlm", "qwen3.5-vl", "gemma3-vl"]
"""Tiles with tokens between them, M-RoPE, and rows that see each other."""


@pytest.fixture(scope="module")
def seeing(bundles):
    return functools.partial(bundles, warm_seconds=0)


@pytest.fixture(scope="module")
def in_numpy(seeing, checkpoints):
    """The float model's logits. They need no backend, which a stand-in may have replaced."""

    @functools.cache
    def logits(name, tokens, first):
        return source(name).logits(list(tokens), first, placements[name, tokens])

    def find(name, tokens, placed, continuation):
        placements[name, (key := (*tokens, *continuation))] = placed
        return logits(name, key, len(tokens) - 1)

    source = functools.cache(lambda name: SourceModel([Bundle(seeing(name, "fp16"))], str(checkpoints(name))))
    placements = {}
    return find


def show(role, image, text):
    return {"role": role, "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma4-vl", "gemma4-vl-large"])
def test_every_backend_agrees_with_numpy(name, seeing, in_numpy, backend, finest):
    if name == "gemma4-vl-large" and ON_TWIN and backend == "cuda":
        name = "gemma3-vl"  # 2,500 patches take the twin minutes, and only the libraries pad a block to more rows
    images = [picture(64, 64)] if name.startswith("gemma4") else [WIDE, TALL]
    limit = 20 if name == "gemma4-vl" else None
    with edgekit.load(seeing(name, finest), backend=backend, image_tokens=limit) as model:
        logits = logits_after(model, "What?", [7, 8, 9], images=images)
        expected = in_numpy(name, *encode_prompt(model._session, "What?", images=images), [7, 8, 9])
    assert relative_error(logits, expected) < (1e-4 if finest == "fp32" else 0.03)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma4-vl", "gemma4u-vl", "mistral3-vl"])
def test_the_default_precision_is_near_floats(name, seeing, host_backend):
    def logits(**options):
        with edgekit.load(seeing(name, "fp32", **options), backend=host_backend, image_tokens=40) as model:
            return logits_after(model, "What?", [7], images=[WIDE])

    assert 0 < relative_error(logits(vision_quant="int8"), logits()) < 0.2


@pytest.mark.parametrize("native", NATIVE)
@pytest.mark.parametrize("name", KINDS)
def test_drafts_caches_and_company_change_no_bit(name, native, seeing, monkeypatch):
    monkeypatch.setattr(feed, "_SLICE_SECONDS", 1e-5)  # so that other requests come between the encoder's steps
    chat = [show("user", WIDE, "One"), {"role": "assistant", "content": "Yes"}, show("user", TALL, "Two")]
    rows, options = record_choices(monkeypatch), {"max_tokens": 10, "temperature": 0.7, "seed": 3}
    with edgekit.load(seeing(name), backend=native, image_tokens=48) as model:
        rows.clear()
        cold = model.generate(chat, draft="none", remember=False, **options)
        expected, rows[:] = list(rows), []
        together = model.generate_batch(["Hello", chat, chat[:1]], draft="none", **options)
        assert together[1].token_ids == cold.token_ids and set(expected) <= set(rows)
        use_drafter(model, ScriptedDrafter(cold.token_ids, depth=3, decoys=1), tree_size=8)
        rows.clear()
        warm = model.generate(chat, **options)
    assert rows == expected and warm.stats.accepted_tokens
    assert cold.stats.encoded_tokens == cold.stats.picture_tokens > 0 == warm.stats.encoded_tokens


@pytest.mark.parametrize("name", KINDS)
def test_a_second_question_starts_after_the_picture_and_another_picture_before_it(name, seeing):
    question = "What is in the middle of it, and what is its colour? " * 2
    changed = WIDE.copy()
    changed.putpixel((35, 15), (255, 0, 255))
    with edgekit.load(seeing(name), backend="cpu") as model:
        first = model.generate(question, images=[WIDE], max_tokens=2).stats
        second = model.generate("Why?", images=[np.asarray(WIDE)], max_tokens=2).stats
        assert second.cached_tokens > first.picture_tokens and not second.encoded_tokens
        moved = model.generate("Why?", system="Be brief.", images=[WIDE], max_tokens=2).stats
        assert moved.cached_tokens < 20 and not moved.encoded_tokens

        model.generate("Why?", images=[WIDE], max_tokens=2)
        other = model.generate("Why?", images=[changed], max_tokens=6, logprobs=1)
        assert other.stats.cached_tokens < 25 and other.stats.encoded_tokens == first.picture_tokens
        assert (
            other.logprobs
            == model.generate("Why?", images=[changed], max_tokens=6, logprobs=1, remember=False).logprobs
        )
        stranger = model.generate("Why?", images=[changed], max_tokens=1, cache_salt="other").stats
        assert (stranger.cached_tokens, stranger.encoded_tokens) == (0, first.picture_tokens)


def test_raw_ids_that_spell_a_picture_s_rows_share_nothing_with_it(seeing):
    with edgekit.load(seeing("smolvlm"), backend="cpu") as model:
        model.generate("Why?", images=[WIDE], max_tokens=1)
        tokens, (placed,) = encode_prompt(model._session, "Why?", images=[WIDE])
        assert model.generate([*map(int, tokens)], raw=True, max_tokens=1).stats.cached_tokens == placed.positions[0]


@pytest.mark.parametrize("name", KINDS)
def test_a_prefill_that_was_cut_short_resumes_with_the_same_bits(name, seeing):
    options = {"images": [picture(90, 90), TALL], "max_tokens": 4, "logprobs": 1}
    with edgekit.load(seeing(name), backend="cpu") as model:
        expected, session = model.generate("Why?", remember=False, **options), model._session
        for chunks in (1, 2, 3):
            request = model._request("Why?", options | {"cache_salt": str(chunks)})
            lengths = set()
            while len(lengths - {0}) < chunks and not request.stats.generated_tokens:
                model._scheduler.alone(functools.partial(session.engine.step, [request]))
                lengths.add(len(request.sequence.tokens))
            request.finish("cancelled")
            assert model.generate("Why?", cache_salt=str(chunks), **options).logprobs == expected.logprobs


@pytest.mark.parametrize("name", KINDS)
def test_a_saved_prefix_keeps_its_picture_apart(name, seeing, tmp_path):
    with edgekit.load(seeing(name), backend="cpu") as model:
        model.save_prefix(tmp_path / "prefix", "Look closely.", images=[WIDE])
        expected = model.generate("Why?", images=[WIDE], max_tokens=4, logprobs=1, remember=False)
    with edgekit.load(seeing(name), backend="cpu") as model:
        model.load_prefix(tmp_path / "prefix")
        same = model.generate("Why?", images=[WIDE], max_tokens=4, logprobs=1)
        assert same.logprobs == expected.logprobs and not same.stats.encoded_tokens
        assert model.generate("Why?", images=[picture(70, 31, seed=5)], max_tokens=1).stats.encoded_tokens


@pytest.mark.parametrize("name", VISION)
def test_other_weights_compute_a_saved_prefix_s_pictures_again(name, seeing, tmp_path):
    options = {"images": [WIDE, TALL, WIDE], "max_tokens": 4, "logprobs": 1}
    with edgekit.load(seeing(name), backend="cpu") as model:
        model.save_prefix(tmp_path / "prefix", "Why?", images=options["images"])
    with edgekit.load(seeing(name, "fp32"), backend="cpu") as model:
        expected = model.generate("Why?", remember=False, **options)
        model.load_prefix(tmp_path / "prefix")
        same = model.generate("Why?", **options)
    assert same.logprobs == expected.logprobs and same.stats.cached_tokens and not same.stats.encoded_tokens


def test_a_saved_picture_that_does_not_suit_the_model_is_refused(seeing, tmp_path):
    with edgekit.load(seeing("qwen3.5-vl"), backend="cpu") as model:
        model.save_prefix(tmp_path / "prefix", "Why?", images=[picture(200, 150)])
    for bundle, options, cause in [
        (seeing("qwen3.5-vl", "fp32"), {"image_tokens": 4}, "sized for another model or image_tokens"),
        (seeing("qwen3.5-vl", text_only=True), {}, "this model takes none"),
    ]:
        with edgekit.load(bundle, backend="cpu", **options) as model, pytest.raises(InputError, match=cause):
            model.load_prefix(tmp_path / "prefix")


@pytest.mark.parametrize("name", KINDS)
def test_text_gets_the_bits_of_a_bundle_without_the_encoder(name, seeing):
    with edgekit.load(seeing(name), backend="cpu") as whole, edgekit.load(seeing(name, text_only=True)) as text:
        whole.generate("Why?", images=[WIDE], max_tokens=2)  # its offsets must not outlive it
        assert np.array_equal(whole.logits(range(40)), text.logits(range(40)))
        assert whole.takes_pictures and not text.takes_pictures
        with pytest.raises(InputError, match=r"takes only text.*export it again"):
            text.generate("Why?", images=[WIDE])


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma4-vl", "mistral3-vl"])
def test_a_limit_bounds_the_tokens_of_any_shape(name, seeing):
    shapes = [(1, 1), (3000, 1), (1, 3000), (640, 480), (100, 3000)]
    for limit in (16, 50):
        with edgekit.load(seeing(name), backend="cpu", image_tokens=limit) as model:
            counts = [model.generate("?", images=[picture(*x)], max_tokens=1).stats.picture_tokens for x in shapes]
        assert min(counts) > 0 and limit / 2 < max(counts) <= limit


def test_old_turns_are_dropped_with_their_pictures(seeing):
    turns = [[show("user", picture(seed=n), "Hm"), {"role": "assistant", "content": "Yes"}] for n in range(12)]
    chat = [*itertools.chain(*turns), show("user", WIDE, "Last")]
    with edgekit.load(seeing("qwen3-vl"), backend="cpu", context=200) as model:
        with pytest.raises(InputError, match="`--image-tokens` shrinks"):
            model.generate(chat)
        result = model.generate(chat, overflow="drop", max_tokens=4)
        assert result.dropped_messages
        assert result.token_ids == model.generate(chat[result.dropped_messages :], max_tokens=4).token_ids


def test_a_chat_drops_turns_to_stay_within_the_limit_on_pictures(seeing):
    chat = [show("user", picture(8, 8, seed=n), "") for n in range(66)]
    with edgekit.load(seeing("qwen3-vl"), backend="cpu", image_tokens=1) as model:
        assert model.generate(chat[2:], max_tokens=1).stats.picture_tokens == 64
        assert model.generate(chat, overflow="drop", max_tokens=1).dropped_messages >= 2
        with pytest.raises(InputError, match="66 pictures, and the limit is 64"):
            model.generate("?", images=[WIDE] * 66, overflow="drop")


def test_pictures_that_fill_the_context_are_not_encoded_again_after_other_text(seeing):
    pictures = [{"type": "image", "image": picture(64, 64, seed=n)} for n in range(3)]
    chats = [[{"role": "user", "content": [{"type": "text", "text": text}, *pictures]}] for text in "AB"]
    with edgekit.load(seeing("qwen3-vl"), backend="cpu") as model:
        context = model.count_tokens(chats[0]) + 1
    with edgekit.load(seeing("qwen3-vl"), backend="cpu", context=context) as model:
        assert [bool(model.generate(chat).stats.encoded_tokens) for chat in chats] == [True, False]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3-vl"])
def test_offloaded_layers_take_pictures(name, seeing, in_numpy):
    try:
        model = edgekit.load(seeing(name, "fp16"), backend="cuda", offload=1)
    except InputError as error:
        pytest.skip(str(error))
    with model:
        expected = in_numpy(name, *encode_prompt(model._session, "What?", images=[WIDE]), [7])
        assert relative_error(logits_after(model, "What?", [7], images=[WIDE]), expected) < 0.03
