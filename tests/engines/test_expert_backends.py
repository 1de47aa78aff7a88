"""tensorrt and ort-cuda run mixtures of experts. On the twin, stand-ins play their libraries."""

from contextlib import closing

import numpy as np
import pytest

import edgekit
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions, Segment
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import TARGET
from support.checkpoints import random_tokens
from support.mixtures import interpreted_logits, typical_error
from support.setups import stand_in, use_setup

pytestmark = pytest.mark.usefixtures("empty_cache")
TOKENS = random_tokens(40)


def assert_matches(name, folder):
    """A chunk, which is longer than a window, a tree whose first branch is wrong, and single rows."""
    with closing(open_backend(name, Bundle(folder), BackendOptions(128, 1))) as backend:
        sequence = backend.new_sequence(TARGET)
        found = [backend.extend(TARGET, sequence, TOKENS[:28]).copy()]
        tree = Segment(sequence, [TOKENS[28], 7, *TOKENS[29:34]], [-1, 0, 0, 2, 3, 4, 5], [0, 2, 3, 4, 5, 6])
        found.append(backend.run(TARGET, [tree])[0].logits.copy())
        sequence.keep(tree.selected)
        found += [backend.extend(TARGET, sequence, [token]).copy() for token in TOKENS[34:]]
    expected = np.split(interpreted_logits(folder, TOKENS), [28, 34])
    parts = found[0], found[1], np.vstack(found[2:])
    assert max(typical_error(*pair) for pair in zip(parts, expected, strict=True)) < 0.05


def last_operators(ort):
    return [node.op_type for node in ort.state.sessions[-1].nodes]


@pytest.mark.cuda
@pytest.mark.parametrize("library", ["tensorrt", "ort-cuda"])
@pytest.mark.parametrize("family", ["granite-moe", "gpt-oss", "nemotron-moe"])
def test_they_match_the_reference_and_pass_the_first_check(bundles, monkeypatch, library, family):
    assert_matches(use_setup(library, monkeypatch), bundles(family))
    with edgekit.load(bundles(family), backend=library, context=128) as model:
        assert len(model.generate("Hi", max_tokens=8).token_ids) == 8


@pytest.mark.twin
@pytest.mark.parametrize(("version", "is_fused"), [("1.32", True), ("1.23", False)])
def test_an_old_build_gets_standard_operators_and_a_warning(bundles, monkeypatch, caplog, version, is_fused):
    ort = stand_in("ort-cuda", version, monkeypatch)
    with edgekit.load(bundles("qwen3-moe"), backend="ort-cuda", context=128) as model:
        assert typical_error(model.logits(TOKENS), interpreted_logits(bundles("qwen3-moe"), TOKENS)) < 0.05
    assert last_operators(ort).count("QMoE") == 2 * is_fused
    assert ("6 of the 6 matrices of experts are read whole" in caplog.text) != is_fused
    assert ("a newer one may" in caplog.text) != is_fused


@pytest.mark.twin
@pytest.mark.parametrize(("version", "is_fused"), [("1.32", True), ("1.29", False)])
def test_sinks_are_fused_where_a_build_takes_them_with_a_mask(bundles, monkeypatch, version, is_fused):
    ort = stand_in("ort-cuda", version, monkeypatch)
    assert_matches("ort-cuda", bundles("gpt-oss", "fp16"))
    assert ("GroupQueryAttention" in last_operators(ort)) == is_fused and "MoE" in last_operators(ort)
