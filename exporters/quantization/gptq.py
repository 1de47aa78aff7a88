"""GPTQ (Frantar et al., 2022): quantizes column by column, and the remaining columns compensate for each error."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import torch

from edgekit.exporters.calibration.hessians import cholesky
from edgekit.exporters.quantization.rtn import quantize
from edgekit.profiles.host import default_threads
from edgekit.runtimes.ir.elements import INT8, Array, Element
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.weights import QuantizedMatrix, as_floats

_BLOCK = 64
_ROWS_AT_ONCE = 256


class Gptq:
    """Quantizes the matrices that share one input, and so one Hessian."""

    def __init__(self, hessian: Tensor, positive: bool, keeps_zeros: bool) -> None:
        self._hessian, self._positive, self._keeps_zeros = hessian, positive, keeps_zeros
        self._order = hessian.diagonal().argsort()
        """Activation order: columns go last to first, so the strongest have the most others to absorb their errors."""

    @cached_property
    def _factor(self) -> Tensor:
        """L, where H = L L^T. For errors E the loss is |E L|^2, whose term k holds only the errors from column k on."""
        return cholesky(self._hessian[self._order][:, self._order])

    def quantize(self, matrix: Tensor, format: WeightFormat) -> tuple[QuantizedMatrix, Array]:
        """The quantized matrix, and each output's mean squared error. INT8's is negligible, and counts as zero."""
        if format.element is INT8:
            return self._nearest(matrix, format, None), np.zeros(len(matrix), np.float32)
        costs = torch.empty_like(self._order, dtype=matrix.dtype)
        costs[self._order] = self._factor.diagonal().square()
        scales = self._nearest(matrix, format, (costs / costs.mean()).cpu().numpy()).scales
        steps = torch.tensor(as_floats(scales).T, device=matrix.device).contiguous()
        element, groups = format.element, (self._order // format.group_size).tolist()
        columns = matrix.T.contiguous()[self._order]
        codes, errors = self._sweep(columns, steps, groups, element)
        packed = element.pack(codes[self._order.argsort()].T.contiguous().cpu().numpy())
        return QuantizedMatrix(packed.reshape(*scales.shape, -1), scales, element), errors.cpu().numpy()

    def _nearest(self, matrix: Tensor, format: WeightFormat, importance: Array | None) -> QuantizedMatrix:
        blocks = [block.cpu().numpy() for block in matrix.split(_ROWS_AT_ONCE)]
        with ThreadPoolExecutor(default_threads()) as pool:
            parts = list(pool.map(lambda rows: quantize(rows, format, importance, self._positive), blocks))
        return QuantizedMatrix.stacked(parts)

    def _sweep(self, columns: Tensor, steps: Tensor, groups: list[int], element: Element) -> tuple[Tensor, Tensor]:
        """Returns the codes and each output's loss. Each of `columns` is overwritten by its error."""
        factor, inverses = self._factor, torch.where(steps != 0, 1 / steps, 0)
        codes, losses = torch.empty_like(columns, dtype=torch.uint8), torch.zeros_like(columns[0])
        values, middle = torch.tensor(element.values, device=columns.device), element.middle
        bounds = (values[:-1] + values[1:]) / 2
        for start in reversed(range(0, len(columns), _BLOCK)):
            end = min(start + _BLOCK, len(columns))
            sizes = factor.diagonal()[start:end]
            feedback = (factor[start:, start:end] / sizes).T.contiguous()
            targets = torch.addmm(columns[start:end], feedback[:, end - start :], columns[end:])
            for index in reversed(range(start, end)):
                target, group = targets[index - start], groups[index]
                target.addmv_(columns[index + 1 : end].T, feedback[index - start, index + 1 - start : end - start])
                if element.is_integer:
                    value = (target * inverses[group]).round_().clamp_(-middle, middle - 1)
                    if self._keeps_zeros:
                        value *= columns[index] != 0
                    codes[index] = value + middle
                else:
                    codes[index] = code = torch.bucketize(target * inverses[group], bounds)
                    value = values[code]
                value *= steps[group]
                columns[index] -= value
                target -= value
            losses += sizes.square() @ targets.square()
        return codes, losses
