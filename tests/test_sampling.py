import numpy as np
import pytest
import torch
import transformers as hf

from edgekit.errors import InputError
from edgekit.runtimes.sampling.gumbel_noise import gumbel, random_bits
from edgekit.runtimes.sampling.params import SamplingParams
from edgekit.runtimes.sampling.sampler import Sampler
from edgekit.runtimes.sampling.scores import rank
from support.drafting import use_drafter

LOGITS = np.array([[1.0, 2.5, -0.5, 0.3, 2.0, -3.0, 1.4, 0.0]], np.float32)
DRAWS = 6000


def exact_probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    steps = [hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k or logits.size)]
    steps += [hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    return hf.LogitsProcessorList(steps)(None, torch.tensor(logits).double()).softmax(-1)[0].numpy()


def assert_frequencies(tokens, expected):
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    deviations = np.sqrt(len(tokens) * expected * (1 - expected))
    assert (np.abs(counts - len(tokens) * expected) <= 4 * deviations + 1).all()


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 2.0, "top_k": 3},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 0.9, "min_p": 0.1},
    {"temperature": 1.3, "top_k": 5, "top_p": 0.85, "min_p": 0.05},
]


@pytest.mark.parametrize("filters", FILTERS)
def test_frequencies_over_positions_and_over_seeds(filters):
    scores, expected = rank(LOGITS), exact_probabilities(LOGITS, **filters)
    sampler = Sampler(SamplingParams(seed=1, **filters), [0])
    assert_frequencies([sampler.choose(scores, 0) for _ in range(DRAWS)], expected)
    assert_frequencies(
        [Sampler(SamplingParams(seed=s, **filters), [0]).choose(scores, 0) for s in range(DRAWS)], expected
    )


@pytest.mark.parametrize("filters", FILTERS)
def test_shortcuts_choose_what_the_definition_does(filters):
    for seed in range(40):
        logits = np.random.default_rng(seed).normal(0, 1 + seed % 8, (1, 3000)).astype(np.float32)
        with np.errstate(divide="ignore"):
            noisy = np.log(exact_probabilities(logits, **filters)) + gumbel(random_bits(seed, 2, 3000))
        assert Sampler(SamplingParams(seed=seed, **filters), [0, 0]).choose(rank(logits), 0) == noisy.argmax()


def test_speculative_pairs_of_tokens_have_their_exact_probabilities(model):
    use_drafter(model)
    filters, prompt = {"temperature": 1.0, "top_k": 3}, model._session.codec.encode_raw("ab")
    results = [model.generate("ab", raw=True, max_tokens=3, seed=seed, **filters) for seed in range(2000)]
    assert sum(result.stats.accepted_tokens for result in results) > 500
    first = exact_probabilities(model.logits(prompt)[-1:], **filters)
    joint = np.zeros((len(first), len(first)))
    for token in np.flatnonzero(first):
        joint[token] = first[token] * exact_probabilities(model.logits([*prompt, token])[-1:], **filters)
    assert_frequencies([r.token_ids[0] * len(first) + r.token_ids[1] for r in results], joint.ravel())


def test_the_noise_is_fixed_so_that_a_seed_keeps_its_text():
    assert random_bits(1, 2, 3).tolist() == [3969051486, 1990129021, 1317941446]


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"repetition_penalty": 2.0}, [4, 6, 1, 1, 1]),  # the prompt's token counts from the start
        ({"presence_penalty": 1.2}, [1, 4, 6, 1, 1]),
        ({"frequency_penalty": 0.4}, [1, 1, 4, 1, 4]),
        ({"logit_bias": {1: -100, 6: 0.5}}, [4, 4, 4, 4, 4]),
        ({"logit_bias": {5: 7}, "frequency_penalty": 1.0}, [5, 5, 1, 4, 5]),
        ({"logit_bias": {5: 100}, "temperature": 1.0, "top_k": 2}, [5, 5, 5, 5, 5]),  # before the filters
    ],
)
def test_penalties(penalty, expected):
    sampler = Sampler(SamplingParams(**penalty), [1])
    assert [sampler.choose(rank(LOGITS), 0) for _ in expected] == expected


def test_a_biased_token_is_never_left_to_a_device():
    assert Sampler(SamplingParams(1.0), [0]).draw()
    assert Sampler(SamplingParams(1.0, logit_bias={1: 2}), [0]).draw() is None


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 0}])
def test_ties_take_the_lowest_id(options):
    assert Sampler(SamplingParams(**options), [0]).choose(rank(np.array([[0, 3, 3, 3] * 5], np.float32)), 0) == 1


@pytest.mark.parametrize("temperature", [1e-3, 1e-9, 1e-300])
def test_a_tiny_temperature_is_greedy(temperature):
    assert Sampler(SamplingParams(temperature, top_p=0.9), [0]).choose(rank(LOGITS), 0) == 1


@pytest.mark.parametrize(
    "option",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 1.5}, {"top_p": 2}, {"seed": -1}, {"min_p": "0"}],
)
def test_bad_settings_are_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        SamplingParams(**option)
