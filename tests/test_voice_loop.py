"""What a voice loop needs: a warm cache from a partial transcript, a count of dropped messages, and barging in."""

import asyncio
from functools import partial

import numpy as np
import pytest

import edgekit
from edgekit import streams
from support.checkpoints import HAS_TORCH

PARTIAL = "Please go to the kitchen, look on the second shelf, and bring me the red"


@pytest.mark.parametrize("family", ["llama3", *["qwen3.5"] * HAS_TORCH])
def test_a_prefill_warms_the_cache_and_changes_no_text(bundles, family):
    options = {"system": "You are a robot.", "max_tokens": 8, "cache_salt": "Ada"}
    with edgekit.load(bundles(family), backend="cpu") as model:
        cold = model.generate(f"{PARTIAL} cup.", remember=False, **options)
        assert model.prefill(PARTIAL, **options | {"max_tokens": 0, "regex": "a"}) is None
        warm = model.generate(f"{PARTIAL} cup.", **options)
    assert warm.token_ids == cold.token_ids
    assert cold.stats.cached_tokens == 0 and warm.stats.cached_tokens >= len(PARTIAL)


def test_a_result_counts_the_messages_that_were_dropped(model):
    turn = [{"role": "user", "content": "a" * 60}, {"role": "assistant", "content": "b" * 60}]
    messages = [{"role": "system", "content": "Rules"}, *turn * 6, turn[0]]
    result = model.generate(messages, overflow="drop", max_tokens=1)
    kept = [messages[0], *messages[1 + result.dropped_messages :]]
    assert result.dropped_messages > 0 and result.stats.prompt_tokens == model.count_tokens(kept)
    assert model.generate(kept, overflow="drop", max_tokens=1).dropped_messages == 0


def test_leaving_a_stream_cancels_it_unless_it_has_ended(model):
    with model.stream("Hi") as stream:
        next(stream)
    with model.stream("Hi", max_tokens=2) as whole:
        list(whole)
    assert (stream.result.finish_reason, whole.result.finish_reason) == ("cancelled", "length")


@pytest.mark.parametrize("pieces", [0, 1])
def test_leaving_an_async_stream_cancels_it(model, monkeypatch, pieces):
    monkeypatch.setattr(streams, "Ticket", partial(streams.Ticket, pauses=True))  # so that it cannot end by itself

    async def barge_in():
        async with model.astream("Hi") as stream:
            for _ in range(pieces):
                await anext(stream)
        return stream.result

    assert asyncio.run(barge_in()).finish_reason == "cancelled"


@pytest.mark.parametrize("start", [0, 3, 70, 99])
def test_logits_may_start_later(model, start):
    np.testing.assert_array_equal(model.logits(range(100), start), model.logits(range(100))[start:])
