"""Reads FP8, NVFP4 and MXFP4 matrices. Tools differ in the tensors' names, and agree on their bytes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import BYTES, E4M3, EXPONENTS, Checkpoint
from edgekit.runtimes.ir.elements import E8M0, FP4, FP8, FP32, Array, Element
from edgekit.runtimes.ir.formats import GROUP_SIZES, WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix

NVFP4, MXFP4 = WeightFormat(FP4, 16, scale_type=FP8), WeightFormat(FP4, 32, scale_type=E8M0)
_NAN_BITS = {FP8: 0x7F, E8M0: 0xFF}


def fp8_format(*sizes: int) -> WeightFormat:
    """In the largest groups that divide all these numbers of inputs."""
    return WeightFormat(FP8, math.gcd(max(GROUP_SIZES), *sizes), scale_type=FP32)


def read_floats(
    checkpoint: Checkpoint, module: str, outputs: int, inputs: int, blocks: Sequence[Sequence[int]]
) -> LazyWeight | None:
    """The module's matrix, if it is in small floats. `blocks` are the config's shapes of what shares a scale."""
    reader = _Module(checkpoint, module, outputs, inputs)
    if f"{module}_blocks" in checkpoint:  # gpt-oss
        return reader.fp4(f"{module}_blocks", (outputs, inputs // 32, 16), f"{module}_scales")
    name = next((name for name in (f"{module}.weight_packed", f"{module}.weight") if name in checkpoint), None)
    scales = f"{module}.weight_scale" + "_inv" * (f"{module}.weight_scale_inv" in checkpoint)  # it multiplies too
    if name and checkpoint.dtype(name) == BYTES:
        return reader.fp4(name, (outputs, inputs // 2), scales)
    return reader.fp8(name, scales, blocks) if name and checkpoint.dtype(name).startswith("F8") else None


class _Module:
    def __init__(self, checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> None:
        self._checkpoint, self._module, self._shape = checkpoint, module, (outputs, inputs)

    def fp8(self, name: str, scale_name: str, blocks: Sequence[Sequence[int]]) -> LazyWeight:
        (outputs, inputs), codes = self._shape, self._codes(name, self._shape, FP8, E4M3)
        grid = self._scale_grid(scale_name)
        height, width = self._block(scale_name, grid.shape, blocks)
        format = fp8_format(inputs, width)
        columns = np.arange(0, inputs, format.group_size) // width

        def rows(start: int, stop: int) -> QuantizedMatrix:
            scales = grid[np.arange(start, stop) // height][:, columns]
            return QuantizedMatrix(codes(start, stop).reshape(stop - start, -1, format.group_size), scales, FP8)

        return LazyWeight((outputs, inputs), rows, format)

    def fp4(self, name: str, shape: tuple[int, ...], scale_name: str) -> LazyWeight:
        (outputs, inputs), codes = self._shape, self._codes(name, shape, FP4, BYTES)
        format = NVFP4 if self._checkpoint.dtype(scale_name) == E4M3 else MXFP4
        # Model Optimizer's NVFP4 for FP8 activations has groups of 32.
        size = 32 if self._checkpoint.shape(scale_name) == (outputs, inputs / 32) else format.group_size
        if inputs % size:
            raise CheckpointError(f"{self._module} has {inputs} inputs, which are not whole groups of {size}.")
        scale_codes = self._codes(scale_name, (outputs, inputs // size), format.scale_type, E4M3, BYTES, EXPONENTS)
        factor = self._tensor_scale() if format is NVFP4 else 1.0

        def rows(start: int, stop: int) -> QuantizedMatrix:
            by_group = scale_codes(start, stop).repeat(size // format.group_size, axis=1)[:, None]
            scales = QuantizedMatrix(by_group, np.full((stop - start, 1), factor, np.float32), format.scale_type)
            return QuantizedMatrix(codes(start, stop).reshape(stop - start, -1, format.group_size // 2), scales, FP4)

        return LazyWeight(self._shape, rows, format)

    def _codes(self, name: str, shape: tuple[int, ...], element: Element, *types: str) -> Callable[[int, int], Array]:
        tensor = self._checkpoint.take_packed(name, *shape, types=types)

        def rows(start: int, stop: int) -> Array:
            codes: Array = np.array(tensor[start:stop]).view(np.uint8)
            if (nan := _NAN_BITS.get(element)) and (codes & nan == nan).any():
                raise CheckpointError(f"The tensor {name} holds NaN.")
            return codes

        return rows

    def _tensor_scale(self) -> float:
        """Model Optimizer's multiplies, and that of compressed-tensors divides."""
        divides = (name := f"{self._module}.weight_global_scale") in self._checkpoint
        values = self._checkpoint.take_scales(name := name if divides else f"{self._module}.weight_scale_2")
        if values.size != 1 or (divides and abs(values.item()) < np.finfo(np.float32).tiny):
            raise CheckpointError(f"The tensor {name} should be one number, other than zero.")
        return float(1 / values.item() if divides else values.item())

    def _scale_grid(self, name: str) -> Array:
        """A scale for each block of rows and inputs. Model Optimizer keeps the blocks' own axes, of length 1."""
        scales = self._checkpoint.take_scales(name)
        if not scales.size:
            raise CheckpointError(f"The tensor {name} is empty.")
        return scales.reshape(scales.shape[0] if scales.ndim else 1, -1)

    def _block(self, name: str, grid: tuple[int, ...], blocks: Sequence[Sequence[int]]) -> Sequence[int]:
        """Only a block that the config names may be cut off at the matrix's edge."""
        for block in blocks:
            if tuple(-(-size // each) for size, each in zip(self._shape, block, strict=True)) == grid:
                return block
        if any(size % count for size, count in zip(self._shape, grid, strict=True)):
            raise CheckpointError(f"The scales in {name}, {list(grid)}, do not tile a matrix of {list(self._shape)}.")
        return [size // count for size, count in zip(self._shape, grid, strict=True)]
