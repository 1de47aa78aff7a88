"""Models with random weights in any format, to time and to sanitise. The tests check their values."""

import functools
from dataclasses import replace

import numpy as np

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.planning.random_bundle import RandomBundle
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, FP32, INT3, INT4, INT6, INT8, IQ4, UINT2, UINT4, UINT5, UINT6
from edgekit.runtimes.ir.formats import WIDTHS, WeightFormat
from edgekit.runtimes.ir.weights import CODES, QuantizedMatrix, as_floats, part_layouts

FAMILIES = {
    **{element.value: WeightFormat(element, 64) for element in WIDTHS},
    "zero-points": WeightFormat(INT4, 128, has_zero_points=True),
    "fp8": WeightFormat(FP8, 128, scale_type=FP32),
    "nvfp4": WeightFormat(FP4, 16, scale_type=FP8),
    "mxfp4": WeightFormat(FP4, 32, scale_type=E8M0),
    "Q4_1": WeightFormat(UINT4, 32),
    "Q2_K": WeightFormat(UINT2, 16, scale_type=UINT4),
    "Q3_K": WeightFormat(INT3, 16, scale_type=INT6),
    "Q4_K": WeightFormat(UINT4, 32, scale_type=UINT6),
    "Q5_K": WeightFormat(UINT5, 32, scale_type=UINT6),
    "Q6_K": WeightFormat(INT6, 16, scale_type=INT8),
    "IQ4_XS": WeightFormat(IQ4, 32, scale_type=INT6),
}
_SCALE_CODES = 0x7A  # which is a moderate scale in every type


def in_format(decoder: Decoder, format: WeightFormat) -> RandomBundle:
    """Every matrix has the format, unless its inputs do not fit it. An embedding has no zero points."""
    bundle, matrix = RandomBundle(decoder, 64, INT4), functools.cache(_random_matrix)
    for name, weight in bundle.weights.items():
        if len(weight.shape) == 2 and weight.shape[1] % format.input_multiple == 0:
            own = replace(format, has_zero_points=False) if "embed" in name else format
            bundle.weights[name] = matrix(own, *weight.shape)
    return bundle


def _random_matrix(format: WeightFormat, outputs: int, inputs: int) -> QuantizedMatrix:
    layouts = part_layouts(format, outputs, inputs)
    parts = {
        name: np.full(shape, _SCALE_CODES if kind == "uint8" else 1, kind) for name, (kind, shape) in layouts.items()
    }
    parts[CODES] = np.random.default_rng(0).integers(256, size=parts[CODES].shape, dtype=np.uint8)
    matrix = QuantizedMatrix.from_parts(format, parts.__getitem__)
    return matrix.scaled(1 / float(np.linalg.norm(as_floats(matrix[:1]))))
