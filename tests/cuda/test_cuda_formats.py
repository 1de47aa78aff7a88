"""The matmuls, the embedding and the packing of each weight format, against NumPy."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from edgekit.planning.random_bundle import RandomBundle, llama_shape
from edgekit.runtimes.backends import CudaBackend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.backends.cuda import audit
from edgekit.runtimes.backends.cuda.autotune import Tuning
from edgekit.runtimes.backends.cuda.kernels import blocks_for
from edgekit.runtimes.backends.cuda.matrix_layout import Shape
from edgekit.runtimes.backends.cuda.tilings import Tiling
from edgekit.runtimes.ir.elements import INT4
from edgekit.runtimes.ir.formats import QUANTIZED_FORMATS
from support.checkpoints import VOCABULARY, random_tokens
from support.cuda import COVERING_FORMATS, logits_in_one_run
from support.formats import random_matrix
from support.setups import ON_TWIN

HALF_ROUNDING = 0.002
"""Of an output that is stored in fp16. Misreading the lowest bit of one code in 32 costs more."""


@pytest.mark.cuda
@pytest.mark.parametrize("format", COVERING_FORMATS if ON_TWIN else QUANTIZED_FORMATS, ids=str)
def test_both_forms_multiply_by_the_stored_values_and_agree(monkeypatch, format):
    """Where the format allows it, the last chunk is half empty. Splits are unequal, and cut through super-blocks."""
    hidden = blocks_for(1240, format.input_multiple) * format.input_multiple
    bundle = RandomBundle(replace(llama_shape(1, hidden, 256, 4, 1, VOCABULARY), head_size=64), 32, INT4)
    for seed, (name, weight) in enumerate(bundle.weights.items()):
        if len(weight.shape) == 2:
            own = replace(format, has_zero_points=False) if "embed" in name else format
            bundle.weights[name] = random_matrix(own, *weight.shape, seed, weight.shape[1] ** -0.5)
    monkeypatch.setenv("TWIN_PROCESSORS", "2")
    monkeypatch.setenv("EDGEKIT_CUDA_DEBUG", "1")  # which compares every output of every kernel
    monkeypatch.setattr(audit, "TOLERANCE", HALF_ROUNDING)
    tokens, found = random_tokens(11), []
    with closing(CudaBackend(bundle, BackendOptions(64, 1))) as backend:
        for tiling in (Tiling("split", 1, 1, 8), Tiling("staged", 4, 2, 16)):
            monkeypatch.setattr(Tuning, "tiling", lambda *_, tiling=tiling: tiling)
            found.append(logits_in_one_run(backend, tokens, list(range(11))))
    assert np.isfinite(found[0]).all() and found[0].tobytes() == found[1].tobytes()


@pytest.mark.parametrize("format", QUANTIZED_FORMATS, ids=str)
def test_a_packed_matrix_grows_only_by_whole_bytes_for_its_scales(format):
    bits = 8 * sum(Shape(format, 1, 64).part_bytes) / (16 * 4096)
    padding = -format.scale_type.bits % 8 * (1 + format.has_offsets) + (16 - format.bits) * format.has_zero_points
    assert bits == pytest.approx(8 * format.bytes_per_weight + padding / format.group_size, abs=0.01)
