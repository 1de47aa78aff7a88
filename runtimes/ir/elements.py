"""Element types: what one weight, scale or cached value is, and how its code is packed."""

from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _small_floats(exponent_bits: int, mantissa_bits: int) -> Array:
    """Each code's value in a float type that has subnormals and no infinity."""
    exponents, mantissas = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = ((exponents > 0) + mantissas / (1 << mantissa_bits)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes])


class Element(Enum):
    """A type, under the name that users give it. Unsigned integers come with offsets. IQ4 is llama.cpp's table."""

    INT2, INT3, INT4, INT5, INT6, INT8 = "int2", "int3", "int4", "int5", "int6", "int8"
    UINT2, UINT4, UINT5, UINT6 = "uint2", "uint4", "uint5", "uint6"
    IQ4, FP4, FP8, E8M0 = "iq4", "fp4", "fp8", "e8m0"
    FP16, FP32 = "fp16", "fp32"

    def __init__(self, label: str) -> None:
        self.bits = int(label.removesuffix("m0").lstrip("uintqfpe"))
        self.is_integer, self.is_unsigned = "int" in label, label.startswith("uint")
        self.is_coded = self.bits <= 8
        """Whether it is stored as packed codes, which need a scale."""
        self.dtype = label if self.is_coded else f"float{self.bits}"
        self.middle = 1 << self.bits - 1
        """Integers are stored as unsigned codes, and in a signed type this code stands for zero."""

    @cached_property
    def values(self) -> Array:
        """Each code's value, in fp32. FP4 is E2M1 and FP8 is E4M3. The codes that mean NaN get finite values."""
        codes = np.arange(1 << self.bits)
        tables = {"iq4": _IQ4, "fp4": _small_floats(2, 1), "fp8": _small_floats(4, 3)}
        tables["e8m0"] = 2.0 ** (codes.clip(max=254) - 127)
        return np.array(tables.get(self.value, codes - self.middle * (not self.is_unsigned)), np.float32)

    @cached_property
    def integers(self) -> tuple[Array, float]:
        """A table's values as whole numbers that fit in a byte, and the unit that they count."""
        unit = 0.5 if self is Element.FP4 else 1.0
        return (self.values / unit).astype(np.int16), unit

    def pack(self, codes: Array) -> Array:
        """Packs the last axis into a stream of bits, lowest first. It is padded to whole bytes with middle codes."""
        count, run = codes.shape[-1], 8 // np.gcd(self.bits, 8)
        if count % run:
            codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -count % run)], constant_values=self.middle)
        words = np.ascontiguousarray(codes, np.uint8).view(f"<u{run}")
        for half, gap, mask in self._halves:
            words = words & mask | (words & mask << half) >> gap
        used = words.view(np.uint8).reshape(*words.shape, run)[..., : run * self.bits // 8]
        return np.ascontiguousarray(used).reshape(*codes.shape[:-1], -1)

    def unpack(self, packed: Array) -> Array:
        """The inverse of `pack`, with any padding."""
        if (run := 8 // np.gcd(self.bits, 8)) == 1:
            return packed
        runs = packed.reshape(*packed.shape[:-1], -1, run * self.bits // 8)
        words = runs[..., 0].astype(f"<u{run}", "C")
        for index in range(1, runs.shape[-1]):
            words |= runs[..., index].astype(words.dtype) << words.dtype.type(8 * index)
        for half, gap, mask in reversed(self._halves):
            words = words & mask | words << gap & mask << half
        codes: Array = words.view(np.uint8)
        return codes

    @cached_property
    def _halves(self) -> list[tuple[Any, Any, Any]]:
        """The steps that close the gaps between a word's codes: each joins the two halves of ever wider lanes.

        A step is the half's bits, the gap above its codes, and the mask of the lower halves' codes.
        """
        run = int(8 // np.gcd(self.bits, 8))
        word, steps = np.dtype(f"<u{run}").type, []
        for count in (count for count in (1, 2, 4) if count < run):
            mask = sum((1 << count * self.bits) - 1 << start for start in range(0, 8 * run, 16 * count))
            steps.append((word(8 * count), word(count * (8 - self.bits)), word(mask)))
        return steps


INT2, INT3, INT4, INT5, INT6, INT8, UINT2, UINT4, UINT5, UINT6, IQ4, FP4, FP8, E8M0, FP16, FP32 = Element
