"""Round-to-nearest (RTN) quantization, with each group's scale searched for the least squared error."""

import numpy as np

from edgekit.runtimes.ir.elements import INT2, INT3, INT4, INT5, INT6, INT8, Array, Element
from edgekit.runtimes.ir.formats import MOST_STAGED_CODE, WeightFormat
from edgekit.runtimes.ir.weights import QuantizedMatrix

# A group's largest value is tried at each of these codes. Beyond the lowest code it is clipped, for a finer step.
_PEAK_CODES = {
    INT2: np.linspace(-3.9, -1.5, 9),
    INT3: np.linspace(-5.9, -3.3, 9),
    INT4: np.linspace(-10.0, -6.8, 9),
    INT5: np.linspace(-17.8, -14.6, 9),
    INT6: np.linspace(-33.5, -30.5, 7),
    INT8: np.array([-128.0, -127.0, -126.0]),
}
_STAGED_PEAKS = np.linspace(-128.0, -104.0, 5, dtype=np.float32)
_GROUPS_AT_ONCE = 2048  # small enough for the processor's cache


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
    scales = np.empty(len(groups), np.float16)
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        part = slice(start, start + _GROUPS_AT_ONCE)
        columns = np.ascontiguousarray(groups[part].T)  # NumPy sums fastest down columns
        column_weights = None if weights is None else np.ascontiguousarray(weights[part].T)
        if format.has_two_stages:
            scales[part] = _staged_scales(columns, column_weights)
        else:
            scales[part] = _search_scales(columns, element, column_weights, positive)
        codes[part] = (_round(columns, scales[part].astype(np.float32), element) + element.middle).T
    codes = element.pack(codes.clip(max=MOST_STAGED_CODE) if format.has_two_stages else codes)
    parts = codes.reshape(len(rows), -1, codes.shape[1]), scales.reshape(len(rows), -1)
    return QuantizedMatrix(*parts, element, has_two_stages=format.has_two_stages)


def _by_rows(rows: Array, group_size: int) -> QuantizedMatrix:
    scales = (np.abs(rows).max(axis=1) / 127).astype(np.float16)
    codes = (_round(rows.T, scales.astype(np.float32), INT8).T + 128).astype(np.uint8)
    codes = codes.reshape(len(rows), -1, group_size)
    return QuantizedMatrix(codes, scales[:, None].repeat(codes.shape[1], axis=1), INT8)


def _search_scales(columns: Array, element: Element, importance: Array | None, positive: bool) -> Array:
    """Each group's best scale. Unless `positive`, its sign puts the largest value on the side with one code more."""
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    peaks = np.where(highest > -lowest, highest, lowest)
    if positive:
        peaks = np.minimum(lowest, -highest * element.middle / (element.middle - 1))
    best_scales: Array = np.zeros_like(peaks)
    best_gains = np.zeros_like(peaks)
    for peak_code in _PEAK_CODES[element]:
        codes = _round(columns, peaks / np.float32(peak_code), element)
        weighted = codes if importance is None else codes * importance
        # For fixed codes the best scale is a least-squares fit, and it takes `gains` off the squared error.
        agreement = np.einsum("ij,ij->j", weighted, columns)
        scales = agreement / np.maximum(np.einsum("ij,ij->j", weighted, codes), 1e-30)
        gains = scales * agreement
        best_scales = np.where(gains > best_gains, scales, best_scales)
        best_gains = np.maximum(gains, best_gains)
    return best_scales


def _staged_scales(columns: Array, importance: Array | None) -> Array:
    """Of the scales that clip nothing, the best for the upper plane alone, which is all that most tokens get."""
    highest, lowest = columns.max(axis=0), columns.min(axis=0)
    peaks, others = np.where(highest > -lowest, [highest, lowest], [lowest, highest])
    finest = np.abs(others) / (MOST_STAGED_CODE - INT8.middle)
    tried = np.copysign(np.maximum(np.abs(peaks / _STAGED_PEAKS[:, None]), finest), -peaks)
    errors = (np.square(_round(columns, 16 * scales, INT4) * (16 * scales) - columns) for scales in tried)
    totals = [(each if importance is None else each * importance).sum(axis=0) for each in errors]
    best: Array = np.choose(np.argmin(totals, axis=0), tried)
    return best


def _round(columns: Array, scales: Array, element: Element) -> Array:
    inverses = np.zeros_like(scales)
    np.divide(1, scales, out=inverses, where=np.abs(scales) > 1e-30)
    codes: Array = columns * inverses
    np.clip(np.rint(codes, out=codes), -element.middle, element.middle - 1, out=codes)
    return codes
