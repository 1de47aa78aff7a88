"""Round-to-nearest (RTN) quantization, with each group's scale searched for the least squared error."""

import numpy as np

from edgekit.runtimes.ir.elements import INT2, INT3, INT4, INT5, INT6, INT8, IQ4, Array, Element
from edgekit.runtimes.ir.formats import MOST_STAGED_CODE, SUPER_BLOCK, WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

# A group's largest value is tried at each of these values. Beyond the lowest code it is clipped, for a finer step.
_PEAKS = {
    INT2: np.linspace(-3.9, -1.5, 9),
    INT3: np.linspace(-5.9, -3.3, 9),
    INT4: np.linspace(-10.0, -6.8, 9),
    INT5: np.linspace(-17.8, -14.6, 9),
    INT6: np.linspace(-33.5, -30.5, 7),
    INT8: np.array([-128.0, -127.0, -126.0]),
    IQ4: np.array([*np.linspace(-142.0, -112.0, 6), *np.linspace(104.0, 131.0, 4)]),
}
_STAGED_PEAKS = np.linspace(-128.0, -104.0, 5, dtype=np.float32)
_GROUPS_AT_ONCE = 2048  # small enough for the processor's cache, and whole super-blocks

_HALVES = np.arange(2 * IQ4.values[0], 2 * IQ4.values[-1] + 1)
_NEAREST_IQ4 = np.abs((_HALVES[:, None] + 0.5) / 2 - IQ4.values).argmin(axis=1).astype(np.uint8)
"""The table's nearest code, for each run of half a unit. Its values are whole, so no run has two."""


def quantize(
    rows: Array, format: WeightFormat, importance: Array | None = None, positive: bool = False
) -> QuantizedMatrix:
    """RTN. `importance` weights each input's error. With `positive` no scale is negative, and INT8 has one a row."""
    element, group_size = format.element, format.group_size
    if positive and element is INT8:
        return _by_rows(rows, group_size)
    groups = rows.reshape(-1, group_size)
    weights = None if importance is None else np.broadcast_to(importance, rows.shape).reshape(-1, group_size)
    codes: Array = np.empty(groups.shape, np.uint8)
    all_scales: list[Weight] = []
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        part = slice(start, start + _GROUPS_AT_ONCE)
        columns = np.ascontiguousarray(groups[part].T)  # NumPy sums fastest down columns
        column_weights = None if weights is None else np.ascontiguousarray(weights[part].T)
        all_scales.append(scales := _stored_scales(columns, format, column_weights, positive))
        codes[part] = _codes(columns, as_floats(scales).ravel(), element).T
    codes = element.pack(codes.clip(max=MOST_STAGED_CODE) if format.has_two_stages else codes)
    parts = codes.reshape(len(rows), -1, codes.shape[1]), _joined(all_scales, len(rows))
    return QuantizedMatrix(*parts, element, has_two_stages=format.has_two_stages)


def _by_rows(rows: Array, group_size: int) -> QuantizedMatrix:
    scales = (np.abs(rows).max(axis=1) / 127).astype(np.float16)
    codes = _codes(rows.T, scales.astype(np.float32), INT8).T.reshape(len(rows), -1, group_size)
    return QuantizedMatrix(np.ascontiguousarray(codes), scales[:, None].repeat(codes.shape[1], axis=1), INT8)


def _stored_scales(columns: Array, format: WeightFormat, importance: Array | None, positive: bool) -> Weight:
    if format.has_two_stages:
        return _staged_scales(columns, importance).astype(np.float16)
    scales = _search_scales(columns, format.element, importance, positive)
    if not (scale_type := format.scale_type).is_integer:
        return scales.astype(np.float16)
    by_block = scales.reshape(-1, SUPER_BLOCK // format.group_size)
    factors = (_extremes(by_block.T)[0] / -scale_type.middle).astype(np.float16)
    units = factors.astype(np.float32).repeat(by_block.shape[1])
    below = np.floor(scales * _inverse(units)).clip(-scale_type.middle, scale_type.middle - 2)
    tried = np.stack([below, below + 1])
    steps = np.choose(_least_error(columns, tried * units, format.element, importance), tried) + scale_type.middle
    return QuantizedMatrix(scale_type.pack(steps.reshape(len(by_block), 1, -1)), factors[:, None], scale_type)


def _joined(scales: list[Weight], rows: int) -> Weight:
    """Runs of groups' scales, as those of a matrix."""
    if not (quantized := [each for each in scales if isinstance(each, QuantizedMatrix)]):
        return np.concatenate([np.asarray(each) for each in scales]).reshape(rows, -1)
    whole = QuantizedMatrix.stacked(quantized)
    codes = whole.codes.reshape(rows, -1, whole.codes.shape[2])
    return QuantizedMatrix(codes, whole.float_scales.reshape(rows, -1), whole.element)


def _search_scales(columns: Array, element: Element, importance: Array | None, positive: bool) -> Array:
    """Each group's best scale. Unless `positive`, its sign puts the largest value on the side with one code more."""
    if positive:
        peaks = np.minimum(columns.min(axis=0), -columns.max(axis=0) * element.middle / (element.middle - 1))
    else:
        peaks, _ = _extremes(columns)
    best_scales: Array = np.zeros_like(peaks)
    best_gains = np.zeros_like(peaks)
    for peak_value in _PEAKS[element]:
        values = _round(columns, peaks / np.float32(peak_value), element)
        weighted = values if importance is None else values * importance
        # For fixed codes the best scale is a least-squares fit, and it takes `gains` off the squared error.
        agreement = np.einsum("ij,ij->j", weighted, columns)
        scales = agreement / np.maximum(np.einsum("ij,ij->j", weighted, values), 1e-30)
        gains = scales * agreement
        best_scales = np.where(gains > best_gains, scales, best_scales)
        best_gains = np.maximum(gains, best_gains)
    return best_scales


def _staged_scales(columns: Array, importance: Array | None) -> Array:
    """Of the scales that clip nothing, the best for the upper plane alone, which is all that most tokens get."""
    peaks, others = _extremes(columns)
    finest = np.abs(others) / (MOST_STAGED_CODE - INT8.middle)
    tried = np.copysign(np.maximum(np.abs(peaks / _STAGED_PEAKS[:, None]), finest), -peaks)
    best: Array = np.choose(_least_error(columns, 16 * tried, INT4, importance), tried)
    return best


def _least_error(columns: Array, tried: Array, element: Element, importance: Array | None) -> Array:
    """For each group, which of the rows of `tried` has its best scale."""
    errors = (np.square(_round(columns, scales, element) * scales - columns) for scales in tried)
    best: Array = np.argmin(
        [(each if importance is None else each * importance).sum(axis=0) for each in errors], axis=0
    )
    return best


def _extremes(columns: Array) -> Array:
    """Each column's value that is furthest from zero, and the one at its other end."""
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    return np.where(highest > -lowest, [highest, lowest], [lowest, highest])


def _round(columns: Array, scales: Array, element: Element) -> Array:
    """The values of the nearest codes."""
    if element is IQ4:
        return IQ4.values.take(_codes(columns, scales, IQ4))
    values: Array = columns * _inverse(scales)
    return np.clip(np.rint(values, out=values), -element.middle, element.middle - 1, out=values)


def _codes(columns: Array, scales: Array, element: Element) -> Array:
    if element is not IQ4:
        return (_round(columns, scales, element) + element.middle).astype(np.uint8)
    runs = columns * _inverse(scales / 2) - np.float32(_HALVES[0])
    codes: Array = _NEAREST_IQ4.take(runs.clip(0, len(_HALVES) - 1, out=runs).astype(np.intp))
    return codes


def _inverse(scales: Array) -> Array:
    inverses: Array = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    return inverses
