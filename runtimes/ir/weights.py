"""A weight as a bundle holds it: a float array, or a quantized matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from edgekit.runtimes.ir.elements import FP16, FP32, Array, Element
from edgekit.runtimes.ir.formats import SUPER_BLOCK, WeightFormat

CODES, SCALES, ZEROS, OFFSETS = ".codes", ".scales", ".zeros", ".offsets"


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight = the code's value * scale + offset. The layout is that of ONNX Runtime's MatMulNBits, for any width."""

    codes: Array
    """Packed, as uint8 [outputs, groups, bytes in a group]."""
    scales: "Weight"
    """[outputs, groups], of either sign. They may be quantized themselves."""
    element: Element
    zeros: Array | None = None
    """Each row's zero points, packed as the codes are. Without them, zero is the middle code."""
    offsets: "Weight | None" = None
    """For unsigned codes, and stored as the scales are."""
    has_two_stages: bool = False

    @classmethod
    def from_parts(cls, format: WeightFormat, part: Callable[[str], Array]) -> "QuantizedMatrix":
        """The inverse of `parts`."""

        def by_group(name: str) -> Weight:
            if not format.scale_type.is_coded:
                return part(name)
            return cls(part(name + CODES), part(name + SCALES), format.scale_type)

        zeros, offsets = (
            part(ZEROS) if format.has_zero_points else None,
            by_group(OFFSETS) if format.has_offsets else None,
        )
        return cls(part(CODES), by_group(SCALES), format.element, zeros, offsets, format.has_two_stages)

    @classmethod
    def stacked(cls, blocks: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """The rows of these matrices, which have one format."""
        parts = [block.parts for block in blocks]
        return cls.from_parts(blocks[0].format, lambda name: np.concatenate([each[name] for each in parts]))

    @property
    def parts(self) -> dict[str, Array]:
        """Its arrays, by the endings of their names in a bundle. Each has a row for each output."""
        found: dict[str, Array] = {}
        for name, part in {CODES: self.codes, SCALES: self.scales, ZEROS: self.zeros, OFFSETS: self.offsets}.items():
            if isinstance(part, QuantizedMatrix):
                found |= {name + inner: array for inner, array in part.parts.items()}
            elif part is not None:
                found[name] = part
        return found

    @property
    def format(self) -> WeightFormat:
        scale_type = WeightFormat.of(self.scales).element
        return WeightFormat(self.element, self.group_size, self.zeros is not None, scale_type, self.has_two_stages)

    @property
    def group_size(self) -> int:
        return int(self.codes.shape[2]) * 8 // self.element.bits

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self.group_size

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def float_scales(self) -> Array:
        """Its scales or, if those are quantized, theirs."""
        return self.scales.float_scales if isinstance(self.scales, QuantizedMatrix) else self.scales

    def scaled(self, factors: Array | float) -> "QuantizedMatrix":
        """The matrix with `float_scales` times these, rounded to their type. Its codes stay."""

        def times(part: Weight) -> Weight:
            return part.scaled(factors) if isinstance(part, QuantizedMatrix) else (part * factors).astype(part.dtype)

        return replace(self, scales=times(self.scales), offsets=None if self.offsets is None else times(self.offsets))

    def shifts(self) -> Array:
        """float16 [outputs, groups]: how far each zero point lies below the middle code."""
        if self.zeros is None:
            return np.zeros(self.scales.shape, np.float16)
        return self.element.middle - self.element.unpack(self.zeros)[:, : self.scales.shape[1]].astype(np.float16)

    def __getitem__(self, rows: slice | list[int] | Array) -> "QuantizedMatrix":
        zeros = None if self.zeros is None else self.zeros[rows]
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros, offsets=offsets)


Weight: TypeAlias = Array | QuantizedMatrix


def part_layouts(format: WeightFormat, outputs: int, inputs: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The type and shape of each of `QuantizedMatrix.parts`."""
    groups, scale_type = inputs // format.group_size, format.scale_type
    by_group: dict[str, tuple[str, tuple[int, ...]]] = {"": (scale_type.dtype, (outputs, groups))}
    if scale_type.is_coded:
        blocks, outer = (inputs // SUPER_BLOCK, FP16) if scale_type.is_integer else (1, FP32)
        codes = outputs, blocks, groups // blocks * scale_type.bits // 8
        by_group = {CODES: ("uint8", codes), SCALES: (outer.dtype, (outputs, blocks))}
    layouts: dict[str, tuple[str, tuple[int, ...]]] = {
        CODES: ("uint8", (outputs, groups, format.group_size * format.bits // 8))
    }
    for name in (SCALES, OFFSETS)[: 1 + format.has_offsets]:
        layouts |= {name + inner: layout for inner, layout in by_group.items()}
    if format.has_zero_points:
        layouts[ZEROS] = "uint8", (outputs, -(-groups * format.bits // 8))
    return layouts


def as_floats(weight: Weight) -> Array:
    """Dequantizes to fp32."""
    if not isinstance(weight, QuantizedMatrix):
        return weight.astype(np.float32, copy=False)
    element, codes = weight.element, weight.element.unpack(weight.codes)
    # Integers need no lookup, which is several times slower.
    values: Array = (
        np.add(codes, element.values[0], dtype=np.float32) if element.is_integer else element.values.take(codes)
    )
    if weight.zeros is not None:
        values += weight.shifts()[..., None]
    values *= as_floats(weight.scales)[..., None]
    if weight.offsets is not None:
        values += as_floats(weight.offsets)[..., None]
    return values.reshape(weight.shape)
