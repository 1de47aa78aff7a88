"""llama.cpp's block types, repacked as a bundle's matrices. Every code and every scale keeps its value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from edgekit.runtimes.ir.elements import E8M0, FP4, INT3, INT4, INT5, INT6, INT8, IQ4, UINT2, UINT4, UINT5, UINT6, Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight

FLOAT_TYPES = ("F32", "F16", "BF16")


def _planes(packed: Array, bits: int, run: int) -> Array:
    """Unpacks each block's bytes, a run at a time: the lowest `bits` of all of the run's bytes, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def _nibbles(block: Any) -> Array:
    return _planes(block["low"], 4, 16)


def _five_bits(block: Any) -> Array:
    codes: Array = _nibbles(block) | _planes(block["high"], 1, 1) << 4
    return codes


def _scales_and_minima(block: Any) -> list[Array]:
    """Eight of each, in six bits. The last four have their upper two bits above the first four."""
    *firsts, lows = np.hsplit(block["scales"], 3)
    return [np.hstack([first & 63, lows >> 4 * at & 15 | first >> 6 << 4]) for at, first in enumerate(firsts)]


class BlockType(NamedTuple):
    format: WeightFormat
    fields: dict[str, int]
    """A block's parts in order, with their bytes. `scale` and `offset` are fp16, and `exponent` is E8M0."""
    codes: Callable[[Any], Array]
    group_codes: Callable[[Any], list[Array]] | None = None
    """The codes of each group's scale, and of any minimum, where those are quantized."""

    def repack(self, rows: Array) -> QuantizedMatrix:
        format, layout = self.format, np.dtype([(name, np.uint8, (size,)) for name, size in self.fields.items()])
        block = np.ascontiguousarray(rows).reshape(-1).view(layout)
        halves = [block[name].copy().view("<f2") for name in ("scale", "offset") if name in self.fields]
        factors: list[Weight] = [each.reshape(len(rows), -1) for each in halves]
        if self.group_codes:  # a minimum is subtracted
            factors = [
                QuantizedMatrix(
                    format.scale_type.pack(codes.reshape(len(rows), -1, codes.shape[1])),
                    (-half if at else half).reshape(len(rows), -1),
                    format.scale_type,
                )
                for at, (codes, half) in enumerate(zip(self.group_codes(block), halves, strict=True))
            ]
        if "exponent" in self.fields:
            exponents = block["exponent"].reshape(len(rows), 1, -1).copy()
            factors = [QuantizedMatrix(exponents, np.ones((len(rows), 1), np.float32), format.scale_type)]
        codes = format.element.pack(self.codes(block).reshape(len(rows), -1, format.group_size))
        return QuantizedMatrix(codes, factors[0], format.element, offsets=factors[1] if format.has_offsets else None)


KEPT_TYPES = {
    "Q4_0": BlockType(WeightFormat(INT4, 32), {"scale": 2, "low": 16}, _nibbles),
    "Q4_1": BlockType(WeightFormat(UINT4, 32), {"scale": 2, "offset": 2, "low": 16}, _nibbles),
    "Q5_0": BlockType(WeightFormat(INT5, 32), {"scale": 2, "high": 4, "low": 16}, _five_bits),
    "Q5_1": BlockType(WeightFormat(UINT5, 32), {"scale": 2, "offset": 2, "high": 4, "low": 16}, _five_bits),
    "Q8_0": BlockType(WeightFormat(INT8, 32), {"scale": 2, "low": 32}, lambda block: block["low"] ^ 128),
    "Q2_K": BlockType(
        WeightFormat(UINT2, 16, scale_type=UINT4),
        {"scales": 16, "low": 64, "scale": 2, "offset": 2},
        lambda block: _planes(block["low"], 2, 32),
        lambda block: [block["scales"] & 15, block["scales"] >> 4],
    ),
    "Q3_K": BlockType(
        WeightFormat(INT3, 16, scale_type=INT6),
        {"high": 32, "low": 64, "low_scales": 8, "high_scales": 4, "scale": 2},
        lambda block: _planes(block["low"], 2, 32) | _planes(block["high"], 1, 32) << 2,
        lambda block: [_planes(block["low_scales"], 4, 8) | _planes(block["high_scales"], 2, 4) << 4],
    ),
    "Q4_K": BlockType(
        WeightFormat(UINT4, 32, scale_type=UINT6),
        {"scale": 2, "offset": 2, "scales": 12, "low": 128},
        lambda block: _planes(block["low"], 4, 32),
        _scales_and_minima,
    ),
    "Q5_K": BlockType(
        WeightFormat(UINT5, 32, scale_type=UINT6),
        {"scale": 2, "offset": 2, "scales": 12, "high": 32, "low": 128},
        lambda block: _planes(block["low"], 4, 32) | _planes(block["high"], 1, 32) << 4,
        _scales_and_minima,
    ),
    "Q6_K": BlockType(
        WeightFormat(INT6, 16, scale_type=INT8),
        {"low": 128, "high": 64, "scales": 16, "scale": 2},
        lambda block: _planes(block["low"], 4, 64) | _planes(block["high"], 2, 32) << 4,
        lambda block: [block["scales"] ^ 128],
    ),
    "MXFP4": BlockType(WeightFormat(FP4, 32, scale_type=E8M0), {"exponent": 1, "low": 16}, _nibbles),
    "IQ4_NL": BlockType(WeightFormat(IQ4, 32), {"scale": 2, "low": 16}, _nibbles),
    "IQ4_XS": BlockType(
        WeightFormat(IQ4, 32, scale_type=INT6),
        {"scale": 2, "high_scales": 2, "low_scales": 4, "low": 128},
        _nibbles,
        lambda block: [_planes(block["low_scales"], 4, 1) | _planes(block["high_scales"], 2, 1) << 4],
    ),
}


def dequantize(rows: Array, kind: Any) -> Array:
    from gguf import quants

    with np.errstate(invalid="ignore", over="ignore"):  # of a damaged scale, which the caller reports
        return quants.dequantize(rows, kind)


def can_dequantize(kind: Any) -> bool:
    from gguf.constants import GGML_QUANT_SIZES

    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
