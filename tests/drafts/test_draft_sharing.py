import numpy as np
import pytest

from edgekit.exporters.drafts.target import Target
from edgekit.exporters.model import LazyWeight, Model
from edgekit.runtimes.bundle import Bundle


@pytest.mark.parametrize(("error", "is_shared"), [(0.02, True), (0.06, False)])
def test_a_head_trained_on_another_rounding_of_the_embedding_shares_it(bundles, error, is_shared):
    target = Target(Model.of(Bundle(bundles("llama"))))
    table = target.model.weights[target.embedding].floats(0, target.vocabulary)
    noise = np.random.default_rng(0).normal(0, error * table.std(), table.shape)
    assert target.has_embedding(LazyWeight.of(table + noise)) is is_shared
