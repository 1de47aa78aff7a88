"""Matrices and bundles in any weight format, with random codes."""

from dataclasses import replace

import numpy as np

from edgekit.exporters.model import LazyWeight
from edgekit.exporters.pipeline import replace_weights
from edgekit.exporters.progress import no_progress
from edgekit.runtimes.ir.elements import E8M0, FP8
from edgekit.runtimes.ir.formats import MOST_STAGED_CODE
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats, part_layouts


def random_matrix(format, outputs, inputs, seed=0, size=1.0):
    """Its weights' root mean square is `size`."""
    random, parts = np.random.default_rng(seed), {}
    for name, (dtype, shape) in part_layouts(format, outputs, inputs).items():
        if dtype == "uint8":
            parts[name] = random.integers(256, size=shape, dtype=np.uint8)
        else:
            parts[name] = (random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape)).astype(dtype)
    for name, element in {".codes": format.element, ".scales.codes": format.scale_type}.items():
        if element is FP8:
            parts[name][parts[name] & 127 == 127] = 0  # NaN
        if element is E8M0:
            parts[name] = parts[name] % 4 + 120
    if format.scale_type is FP8:
        parts[".scales.codes"] &= 127
    if format.has_two_stages:
        parts[".codes"] = parts[".codes"].clip(max=MOST_STAGED_CODE)
    matrix = QuantizedMatrix.from_parts(format, parts.__getitem__)
    if format.has_offsets:  # which centre the codes, as a real matrix's do
        matrix = replace(matrix, offsets=_centring(matrix, random))
    return matrix.scaled(size / float(np.sqrt(np.square(as_floats(matrix), dtype=np.float64).mean())))


def _centring(matrix, random):
    scales, factor = matrix.scales, -matrix.element.middle * random.uniform(0.8, 1.1, matrix.float_scales.shape)
    if not isinstance(scales, QuantizedMatrix):
        return (scales * factor).astype(scales.dtype)
    return replace(scales.scaled(factor), codes=scales.codes ^ np.uint8(1))


def bundle_in_format(bundle, folder, format):
    """A copy of the bundle in which every matrix has the format. An embedding cannot have zero points."""
    weights = {}
    tables = {call.inputs[1] for call in bundle.target.calls if call.function.endswith("Embed")}
    for seed, (name, weight) in enumerate(bundle.weights.items()):
        if len(weight.shape) == 2:
            own = replace(format, has_zero_points=False) if name in tables else format
            size = float(as_floats(weight).std())
            weights[name] = LazyWeight.of(random_matrix(own, *weight.shape, seed, size))
    replace_weights(bundle, weights, {}, folder, no_progress)
    return folder
