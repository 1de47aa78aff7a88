from functools import cache

import pytest

import edgekit
from edgekit.runtimes.bundle import Bundle
from support.checkpoints import save_checkpoint
from support.formats import bundle_in_format


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Its MLP has more inputs than are transposed at once."""
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "num_hidden_layers": 1}
    source = save_checkpoint(tmp_path_factory.mktemp("source"), "llama", **sizes)
    return Bundle(edgekit.export(source, tmp_path_factory.mktemp("base"), quant="fp16", warm_seconds=0))


@pytest.fixture(scope="session")
def in_format(base, tmp_path_factory):
    return cache(lambda format: bundle_in_format(base, tmp_path_factory.mktemp("bundle"), format))
