"""Weight formats. Other code asks these, and never takes a bit width for a type."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.runtimes.ir.elements import (
    E8M0,
    FP4,
    FP8,
    FP16,
    FP32,
    INT2,
    INT3,
    INT4,
    INT5,
    INT6,
    INT8,
    IQ4,
    UINT2,
    UINT4,
    UINT5,
    UINT6,
    Element,
)

WIDTHS = (INT2, INT3, INT4, INT5, INT6, INT8)
"""The types that edgekit quantizes to."""
GROUP_SIZES = (32, 64, 128)
"""Those that it quantizes to. An imported matrix may also have groups of 16."""
UNIT = 32
"""A quantized matrix's inputs are a multiple of this."""
SUPER_BLOCK = 256
"""The weights whose integer scales share an fp16 scale, as in llama.cpp's K-quants."""

HEAD_TILE, BEST_TILES = 16, 256
"""A head in two stages reads its lower plane for a row's best tiles, each of so many neighbouring tokens."""
MOST_STAGED_CODE = 247
"""Its planes are signed digits, 16 * upper + lower, which reach 119 and not 127."""


@dataclass(frozen=True)
class WeightFormat:
    element: Element
    group_size: int = 0
    """The weights that share a scale, or 0 for fp16 and fp32. A group of unsigned codes also has an offset."""
    has_zero_points: bool = False
    """Each group then has its own code for zero, stored in the element type."""
    scale_type: Element = FP16
    """Of scales and offsets. Integers have a scale for each SUPER_BLOCK, and small floats one in fp32 for each row."""
    has_two_stages: bool = False
    """Whether native backends read the upper four bits of every output, and the lower ones of the best alone."""

    @staticmethod
    def of(weight: Any) -> "WeightFormat":
        """The format of a float array, or of any other weight, which knows its own."""
        if isinstance(weight, np.ndarray):
            return WeightFormat(FP16 if weight.dtype == np.float16 else FP32)
        format: WeightFormat = weight.format
        return format

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def has_offsets(self) -> bool:
        return self.element.is_unsigned

    @property
    def is_plain(self) -> bool:
        """Whether ONNX Runtime's MatMulNBits describes it in full, so that the first release knows it."""
        return (
            self.element in (INT4, INT8)
            and self.group_size in GROUP_SIZES
            and self.scale_type is FP16
            and not self.has_two_stages
        )

    @property
    def input_multiple(self) -> int:
        return SUPER_BLOCK if self.scale_type.is_integer else max(self.group_size, UNIT)

    @property
    def bytes_per_weight(self) -> float:
        if not self.group_size:
            return self.bits / 8
        scale_bits = self.scale_type.bits / self.group_size + FP16.bits / SUPER_BLOCK * self.scale_type.is_integer
        zero_bits = self.bits * self.has_zero_points / self.group_size
        return (self.bits + scale_bits * (1 + self.has_offsets) + zero_bits) / 8

    @property
    def padding_per_weight(self) -> float:
        """The bytes that a native backend adds, since it gives each integer scale and offset a whole one."""
        if not self.scale_type.is_integer:
            return 0.0
        return (1 - self.scale_type.bits / 8) * (1 + self.has_offsets) / self.group_size

    @property
    def plane(self) -> "WeightFormat":
        """The format that a native backend multiplies by."""
        return WeightFormat(INT4, self.group_size) if self.has_two_stages else self

    def bytes_read(self, outputs: int, inputs: int) -> float:
        """What a native backend reads of such a matrix to multiply one row by it."""
        rows = outputs + min(outputs, HEAD_TILE * BEST_TILES) * self.has_two_stages
        return rows * inputs * self.plane.bytes_per_weight

    def __str__(self) -> str:
        groups = f", groups of {self.group_size}" if self.group_size else ""
        scales = f", {self.scale_type.value} scales" * (self.scale_type is not FP16)
        return (
            self.element.value
            + groups
            + scales
            + ", zero points" * self.has_zero_points
            + ", two stages" * self.has_two_stages
        )


def loaded_bytes(weights: Iterable[Any]) -> int:
    """What a native backend holds of these weights, which need only have a shape and a format."""
    sizes = ((math.prod(weight.shape), WeightFormat.of(weight)) for weight in weights)
    return int(sum(count * (format.bytes_per_weight + format.padding_per_weight) for count, format in sizes))


QUANTIZED_FORMATS = (
    *(WeightFormat(element, group) for element in WIDTHS for group in GROUP_SIZES),
    *(WeightFormat(INT4, group, has_zero_points=True) for group in GROUP_SIZES),
    *(WeightFormat(INT8, group, has_two_stages=True) for group in GROUP_SIZES),
    *(WeightFormat(FP8, group, scale_type=FP32) for group in GROUP_SIZES),
    WeightFormat(INT5, 32, scale_type=INT6),
    WeightFormat(FP4, 16, scale_type=FP8),  # NVFP4
    WeightFormat(FP4, 32, scale_type=E8M0),  # MXFP4
    WeightFormat(UINT4, 32),  # Q4_1
    WeightFormat(UINT5, 32),  # Q5_1
    WeightFormat(UINT2, 16, scale_type=UINT4),  # Q2_K
    WeightFormat(INT3, 16, scale_type=INT6),  # Q3_K
    WeightFormat(UINT4, 32, scale_type=UINT6),  # Q4_K
    WeightFormat(UINT5, 32, scale_type=UINT6),  # Q5_K
    WeightFormat(INT6, 16, scale_type=INT8),  # Q6_K
    WeightFormat(IQ4, 32),  # IQ4_NL
    WeightFormat(IQ4, 32, scale_type=INT6),  # IQ4_XS
)
"""All that a bundle may hold, and that every backend runs."""
