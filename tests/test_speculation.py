"""Speculation never changes the text, whatever is drafted and wherever a block ends."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgekit
from support.checkpoints import byte_tokenizer
from support.drafting import ScriptedDrafter, record_choices, use_drafter

PROMPT = "one two one two one"
SAMPLINGS = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0, 0, 0.3, 1.2]), "seed": st.integers(0, 2**64 - 1)},
    optional={
        "top_k": st.integers(0, 300),
        "top_p": st.floats(0, 1),
        "min_p": st.floats(0, 1),
        "repetition_penalty": st.floats(0.8, 2),
        "presence_penalty": st.floats(-1, 2),
        "frequency_penalty": st.floats(0, 2),
    },
)


def plain_then_oracle(model, depth, **options):
    plain = model.generate(PROMPT, draft="none", remember=False, **options)
    use_drafter(model, ScriptedDrafter(plain.token_ids, depth))
    return plain


any_speculation = given(
    case=st.sampled_from([("llama3", "int4"), ("mistral", "int4"), ("qwen2", "int8"), ("qwen3", "fp16")]),
    sampling=SAMPLINGS,
    script=st.none() | st.tuples(st.integers(1, 40), st.floats(0, 1), st.integers(0, 5), st.integers()),
    tree_size=st.integers(2, 64),
    threads=st.integers(1, 3),
)


@settings(max_examples=60)
@any_speculation
def test_logits_and_tokens_equal_plain_decoding_to_the_bit(bundles, case, sampling, script, tree_size, threads):
    assert_equal_to_plain(bundles(*case), "cpu", 300, sampling, script, tree_size, threads)


@pytest.mark.cuda
@settings(max_examples=12)
@any_speculation
def test_they_do_on_a_gpu_too(bundles, case, sampling, script, tree_size, threads):
    assert_equal_to_plain(bundles(*case), "cuda", 60, sampling, script, tree_size, threads)


def assert_equal_to_plain(bundle, backend, count, sampling, script, tree_size, threads):
    with pytest.MonkeyPatch.context() as patch:
        rows = record_choices(patch)
        with edgekit.load(bundle, backend=backend) as model:
            plain = model.generate(PROMPT, max_tokens=count, draft="none", **sampling)
        with edgekit.load(bundle, backend=backend, threads=threads) as model:
            use_drafter(model, script and ScriptedDrafter(plain.token_ids, *script), tree_size)
            result = model.generate(PROMPT, max_tokens=count, **sampling)
    assert len(rows) == 2 * count
    assert rows[count:] == rows[:count]
    assert (result.token_ids, result.text) == (plain.token_ids, plain.text)
    if script and script[1] == 0 and script[2] == 0:
        assert result.stats.accepted_tokens >= count // 2 - 1


@pytest.mark.parametrize(
    "shape", [{"depth": 4}, {"depth": 4, "decoys": 2}, {"depth": 6, "error_rate": 0.5, "decoys": 1}]
)
def test_chains_and_trees_past_a_sliding_window(bundles, backend, finest, shape):
    with edgekit.load(bundles("mistral", finest), backend=backend) as model:
        plain = model.generate(PROMPT, max_tokens=40, draft="none")
        use_drafter(model, ScriptedDrafter(plain.token_ids, **shape))
        result = model.generate(PROMPT, max_tokens=40)
    assert result.token_ids == plain.token_ids
    assert result.stats.accepted_tokens > 5


@pytest.mark.parametrize("slot", range(8))
def test_an_end_token_anywhere_in_a_block(model, slot):
    options = {"max_tokens": 20, "repetition_penalty": 5}
    answer = plain_then_oracle(model, 5, **options).token_ids
    assert answer.index(answer[slot]) == slot
    model._session.stop_tokens = {answer[slot]}
    stream = model.stream(PROMPT, **options)
    assert "".join(stream) == byte_tokenizer().decode(answer[:slot])
    result = stream.result
    assert (result.token_ids, result.finish_reason) == (answer[: slot + 1], "stop")
    assert result.stats.generated_tokens == 1 + result.stats.rounds + result.stats.accepted_tokens == slot + 1
    assert model._session.engine.free_sequence().tokens[result.stats.prompt_tokens :] == answer[:slot]

    turns = [("user", PROMPT), ("assistant", result.text), ("user", "more")]
    messages = [{"role": role, "content": content} for role, content in turns]
    warm = model.generate(messages, max_tokens=20)
    assert warm.stats.cached_tokens >= result.stats.prompt_tokens
    assert warm.token_ids == model.generate(messages, max_tokens=20, draft="none", remember=False).token_ids


@pytest.mark.parametrize("cap", range(13))
def test_a_cap_anywhere_in_a_block(model, cap):
    answer = plain_then_oracle(model, 4, max_tokens=20).token_ids
    result = model.generate(PROMPT, max_tokens=cap)
    assert (result.token_ids, result.stats.generated_tokens, result.finish_reason) == (answer[:cap], cap, "length")


def test_a_stop_string_anywhere_in_or_across_blocks(model):
    options = {"max_tokens": 60, "repetition_penalty": 2}
    text = plain_then_oracle(model, 4, **options).text
    stops = [text[i : i + 2] for i in range(len(text) - 1) if text[i : i + 2].isascii()]
    assert len(stops) > 5
    for stop in stops:
        stream = model.stream(PROMPT, stop=["never", stop], **options)
        assert "".join(stream) == stream.result.text == text[: text.index(stop)]
        assert stream.result.finish_reason == "stop"
        assert stream.result.token_ids == model.generate(PROMPT, stop=stop, draft="none", **options).token_ids


@pytest.mark.parametrize("context", [32, 64, 65])
def test_trees_shrink_at_the_end_of_the_context(bundles, backend, finest, context):
    with edgekit.load(bundles("llama3", finest), backend=backend, context=context) as model:
        prompt = "x" * (context - 4)
        plain = model.generate(prompt, raw=True, draft="none")
        use_drafter(model, ScriptedDrafter(plain.token_ids, 15, decoys=3))
        result = model.generate(prompt, raw=True, max_tokens=1000)
    assert (len(result.token_ids), result.finish_reason) == (4, "length")
    assert result.token_ids == plain.token_ids


def test_requests_in_one_step_get_their_own_text(bundles, backend, finest):
    cases = {"a" * 100: {"temperature": 1, "seed": 1}, "b": {}, PROMPT: {"frequency_penalty": 1}}
    with edgekit.load(bundles("llama3", finest), backend=backend) as model:
        use_drafter(model)
        alone = [model.generate(text, max_tokens=30, remember=False, **cases[text]).token_ids for text in cases]
        requests = [model.stream(text, max_tokens=30, **cases[text])._request for text in cases]
        while unfinished := [request for request in requests if not request.finish_reason]:
            model._session.engine.step(unfinished)
    assert [request.result().token_ids for request in requests] == alone
