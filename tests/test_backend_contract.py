"""What every backend must do. The native ones must do it to the bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgekit.errors import InputError
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import FP32
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.sampling.scores import CANDIDATES
from edgekit.runtimes.validation.reference_logits import log_softmax
from support.checkpoints import VOCABULARY, random_tokens
from support.setups import use_setup

CONTEXT = 256
CASES = [
    ("cpu", "llama", "int4"),
    ("cpu", "mistral", "int8"),
    ("cpu", "qwen2", "fp16"),
    ("cpu", "qwen3", "fp32"),
    ("cpu", "mistral", "int4", "int4"),
    ("cpu", "llama3", "int8", "int4"),
    ("cpu", "qwen3", "fp16", "int8"),
    ("cpu", "qwen3.5", "int4"),
    ("cpu", "nemotron", "int8", "int8"),
    ("cpu", "lfm3", "fp32"),
    ("cpu", "gemma4", "int4"),
    ("cpu", "gpt-oss", "int4"),
    ("cpu", "nemotron-moe", "fp16"),
    ("ort-cpu", "qwen3.5", "fp32"),
    ("ort-cpu", "nemotron", "fp32"),
    ("ort-cpu", "mistral", "fp32"),
    ("ort-cpu", "qwen3", "fp32"),
    pytest.param(("cuda", "llama", "int4"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "mistral", "int8"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "qwen2", "fp16"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "qwen3-moe", "int4"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "lfm2-moe", "int4", "", "experts,2"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "qwen3.5", "int4"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "nemotron", "int8"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "gemma4", "int4", "int8"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "llama3", "fp16", "int4"), marks=pytest.mark.cuda),
    pytest.param(("cuda", "llama", "int8", "int8"), marks=pytest.mark.cuda),
    *(
        pytest.param(case, marks=pytest.mark.cuda)
        for runtime in ("tensorrt", "ort-cuda")
        for case in [(runtime, "mistral", "fp32"), (runtime, "qwen2", "int8"), (runtime, "qwen3", "int4")]
    ),
    pytest.param(("tensorrt", "qwen3.5", "fp32"), marks=pytest.mark.cuda),
    pytest.param(("ort-cuda", "nemotron", "fp32"), marks=pytest.mark.cuda),
    pytest.param(("tensorrt-10.3", "qwen2", "int4"), marks=pytest.mark.twin),
    pytest.param(("ort-cuda-1.23", "mistral", "int4"), marks=pytest.mark.twin),
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def device(request, bundles):
    name, family, quant, kv, offload = (*request.param, None, None)[:5]
    with pytest.MonkeyPatch.context() as patch:
        options = BackendOptions(CONTEXT, threads=2, offload=offload or "none")
        opened = open_backend(use_setup(name, patch), Bundle(bundles(family, quant), kv=kv or None), options)
        yield opened
        opened.close()


def assert_same(device, actual, expected):
    if device.is_exact:
        assert actual.tobytes() == expected.tobytes()
    else:  # logits spread over about 10, and one wrong key or position moves them by 1
        np.testing.assert_allclose(
            actual, expected, atol=2e-4 if device.graphs[TARGET].caches[0].element is FP32 else 0.06
        )


def extend(device, sequence, tokens, chunk=64):
    """The logits after each token."""
    logits = [np.empty((0, VOCABULARY), np.float32)]
    for start in range(0, len(tokens), chunk):
        rows = list(range(len(tokens[start : start + chunk])))
        logits += [device.run(TARGET, [Segment.chain(sequence, tokens[start : start + chunk], rows)])[0].logits.copy()]
        sequence.keep(rows)
    return np.concatenate(logits)


def cold(device, tokens):
    """The last token's logits, by way of the largest chunks."""
    sequence = device.new_sequence(TARGET)
    for start in range(0, len(tokens), device.max_rows):
        chunk = tokens[start : start + device.max_rows]
        (scores,) = device.run(TARGET, [Segment.chain(sequence, chunk, [len(chunk) - 1])])
        sequence.keep(list(range(len(chunk))))
    return scores.logits[0].copy()


@settings(max_examples=15)
@given(st.data())
def test_a_node_depends_on_its_own_path_alone(device, data):
    prefix = random_tokens(data.draw(st.sampled_from([0, 1, 7, 55, 63, 64, 65, 125])))
    size = data.draw(st.integers(1, 24))
    parents = [data.draw(st.integers(-1, row - 1) | st.just(row - 1)) for row in range(size)]
    tokens, split = random_tokens(size, seed=1), data.draw(st.integers(0, size - 1))
    sequence = device.new_sequence(TARGET)
    extend(device, sequence, prefix)
    logits, paths = [], []
    for rows in filter(None, (range(split), range(split, size))):  # rows stay provisional between runs
        segment = Segment(sequence, [tokens[r] for r in rows], [parents[r] for r in rows], list(range(len(rows))))
        logits += list(device.run(TARGET, [segment])[0].logits.copy())
    for row, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), row])
        assert_same(device, logits[row], cold(device, prefix + [tokens[r] for r in paths[row]]))

    path = data.draw(st.sampled_from(paths))
    sequence.keep(path)
    assert sequence.tokens == prefix + [tokens[r] for r in path]
    expected = cold(device, [*sequence.tokens, 5])
    assert_same(device, extend(device, sequence, [5])[0], expected)


@pytest.mark.parametrize("chunk", [1, 5, 63])
def test_prefill_does_not_depend_on_chunks(device, chunk):
    tokens = random_tokens(192)
    whole = extend(device, device.new_sequence(TARGET), tokens)
    assert_same(device, extend(device, device.new_sequence(TARGET), tokens, chunk), whole)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_threads_change_nothing(bundles, threads):
    bundle = Bundle(bundles("qwen3"))
    devices = [open_backend("cpu", bundle, BackendOptions(CONTEXT, count)) for count in (2, threads)]
    assert_same(devices[0], *(extend(device, device.new_sequence(TARGET), random_tokens(90), 9) for device in devices))


def test_a_long_branch_is_kept(device):
    tokens, sequence = random_tokens(100), device.new_sequence(TARGET)
    half = min(50, (sequence.tree_room - 1) // 2)
    device.run(TARGET, [Segment(sequence, [7, *tokens[:half]], [-1, -1, *range(1, half)], [])])
    device.run(TARGET, [Segment(sequence, tokens[half : 2 * half], list(range(half, 2 * half)), [])])
    sequence.keep(list(range(1, 2 * half + 1)))
    assert_same(device, extend(device, sequence, [5])[0], cold(device, [*tokens[: 2 * half], 5]))


def test_segments_share_a_run_without_mixing(device):
    texts = [random_tokens(length, seed=length) for length in (70, 9, 30)]
    sequences = [device.new_sequence(TARGET) for _ in texts]
    for sequence, text in zip(sequences, texts, strict=True):
        extend(device, sequence, text[:-4])
    selections = ([3], [], [1, 3])
    segments = [Segment.chain(s, text[-4:], rows) for s, text, rows in zip(sequences, texts, selections, strict=True)]
    first, second, third = (scores.logits.copy() for scores in device.run(TARGET, segments))
    assert len(second) == 0
    assert_same(device, first[0], cold(device, texts[0]))
    assert_same(device, third, np.stack([cold(device, texts[2][:-2]), cold(device, texts[2])]))


def test_rewind_save_and_load(device):
    tokens, sequence, copy = random_tokens(100), device.new_sequence(TARGET), device.new_sequence(TARGET)
    expected = [extend(device, sequence, tokens[:70])]
    sequence.checkpoint()
    expected = np.vstack([*expected, extend(device, sequence, tokens[70:])])
    assert sequence.rewind(70) == 70
    snapshot = sequence.save()
    assert_same(device, extend(device, sequence, tokens[70:]), expected[70:])
    sequence.fill(100)
    copy.load(snapshot)
    assert_same(device, extend(device, copy, tokens[70:]), expected[70:])


def test_candidates_are_the_best_logits(device):
    (scores,) = device.run(TARGET, [Segment.chain(device.new_sequence(TARGET), random_tokens(9), list(range(9)))])
    best = np.argsort(-scores.logits, axis=1, kind="stable")[:, :CANDIDATES]
    assert scores.candidates == best.tolist()
    np.testing.assert_allclose(scores.probs, np.take_along_axis(np.exp(log_softmax(scores.logits)), best, 1), 1e-4)


def test_bad_segments_never_reach_a_kernel(device):
    sequence = device.new_sequence(TARGET)
    extend(device, sequence, random_tokens(CONTEXT - 3))
    for segment, error, message in [
        (Segment.chain(sequence, [1] * 4, [0]), InputError, "do not fit"),
        (Segment.chain(sequence, [VOCABULARY], [0]), InputError, "outside the model's vocabulary"),
        (Segment.chain(sequence, [-1], [0]), InputError, "outside the model's vocabulary"),
        (Segment.chain(sequence, [1], [1]), ValueError, "cannot be selected"),
        (Segment(sequence, [1, 2], [1, -1], [0]), ValueError, "cannot follow"),
        (Segment.chain(device.new_sequence(TARGET), [1] * (device.max_rows + 1), [0]), ValueError, "takes at most"),
        (Segment.chain(device.new_sequence(TARGET), [1] * 65, [0] * 65), ValueError, "64 of them selected"),
    ]:
        with pytest.raises(error, match=message):
            device.run(TARGET, [segment])
    device.run(TARGET, [Segment(sequence, [1, 2, 3], [-1, 0, 0], [])])
    with pytest.raises(ValueError, match="not a path"):
        sequence.keep([0, 1, 2])


def test_chores_are_done_once_and_in_order_by_the_next_run(device):
    done = []
    device.chores += [lambda: done.append(1), lambda: done.append(2)]
    for _ in range(2):
        device.run(TARGET, [Segment.chain(device.new_sequence(TARGET), [5], [0])])
        assert done == [1, 2]
