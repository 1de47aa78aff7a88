"""The operations of a vision encoder, and those by which a decoder takes in what it gives."""

from typing import Any

from array_api_compat import array_namespace, device

from edgekit.runtimes.ir.operations import attention
from edgekit.runtimes.ir.operations.definition import ALL_ROWS, ROWS, VECTOR, Cost, Tensor, operation, require

VERSION = 5
PICTURES = "pictures"
"""An input of the decoder. A row is 1 if it is a picture's, M-RoPE's three offsets, and features. Text has zeros."""
OFFSETS, FEATURES = 1, 4
"""The first columns of those parts."""
VISIBLE_IN_PICTURES = "visible_in_pictures"
"""An input like `visible`, in which all the rows of one picture also see each other."""

_ERF_SLOPE, _ERF_SERIES = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun's 7.1.26, which is within 2e-7."""


def _layer_norm_width(x: Any, weight: Any, epsilon: float) -> int:
    require(x.width == weight.shape[0], "its weight is not as long as the row")
    return int(x.width)


@operation(
    ROWS,
    VECTOR,
    width=_layer_norm_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="LayerNorm <epsilon> (x, weight) => (y) { y = LayerNormalization <epsilon: float = @epsilon> (x, weight) }",
)
def layer_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    xp = array_namespace(x)
    centred = x - xp.mean(x, axis=1, keepdims=True)
    return centred / xp.sqrt(xp.mean(xp.square(centred), axis=1, keepdims=True) + epsilon) * weight


@operation(
    ROWS,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="""
    ExactGelu (x) => (y) {
        root_half = Constant <value_float = 0.70710678> ()
        half = Constant <value_float = 0.5> ()
        scaled = Mul (x, root_half)
        bent = Erf (scaled)
        halved = Mul (bent, half)
        share = Add (halved, half)
        y = Mul (x, share)
    }
    """,
)
def exact_gelu(x: Tensor) -> Tensor:
    xp = array_namespace(x)
    step, series = 1 / (1 + _ERF_SLOPE * 0.5**0.5 * xp.abs(x)), 0.0
    for coefficient in _ERF_SERIES:
        series = (series + coefficient) * step
    tail = series * xp.exp(-x * x / 2) / 2
    return x * xp.where(x < 0, tail, 1 - tail)


def _clamp_width(x: Any, bounds: Any) -> int:
    require(bounds.shape == (2,), "it needs two bounds")
    return int(x.width)


@operation(
    ROWS,
    VECTOR,
    width=_clamp_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="""
    Clamp (x, bounds) => (y) {
        first = Constant <value_int = 0> ()
        second = Constant <value_int = 1> ()
        low = Gather (bounds, first)
        high = Gather (bounds, second)
        y = Clip (x, low, high)
    }
    """,
)
def clamp(x: Tensor, bounds: Tensor) -> Tensor:
    xp = array_namespace(x)
    return xp.minimum(xp.maximum(x, bounds[0]), bounds[1])


def _turned_width(x: Any, table: Any) -> int:
    require(table.width % 2 == 0 == x.width % table.width, "its table does not divide the row")
    return int(x.width)


_TURN = """
        leading = Constant <value_ints = [0, -1, 2]> ()
        half = Shape <start = 1> (cos_rows)
        halves_shape = Concat <axis = 0> (leading, half)
        halves = Reshape (x, halves_shape)
        front, back = Split <axis = 2, num_outputs = 2> (halves)
        new_axes = Constant <value_ints = [1, 2]> ()
        cos = Unsqueeze (cos_rows, new_axes)
        sin = Unsqueeze (sin_rows, new_axes)
        front_cos = Mul (front, cos)
        front_sin = Mul (front, sin)
        back_cos = Mul (back, cos)
        back_sin = Mul (back, sin)
        new_front = Sub (front_cos, back_sin)
        new_back = Add (back_cos, front_sin)
        turned = Concat <axis = 2> (new_front, new_back)
        y = Flatten <axis = 1> (turned)
    }
    """


@operation(
    ALL_ROWS,
    ALL_ROWS,
    width=_turned_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="""
    ApplyRotary (x, table) => (y) {
        cos_rows, sin_rows = Split <axis = 1, num_outputs = 2> (table)"""
    + _TURN,
)
def apply_rotary(x: Tensor, table: Tensor) -> Tensor:
    """RoPE by given angles. A row of the table is as long as a head: cosines, and then sines."""
    half = table.shape[1] // 2
    return attention.rotate(x, table[:, :half], table[:, half:])


def _full_attention_width(queries: Any, keys: Any, values: Any, scale: float, head_size: int) -> int:
    require(queries.width == keys.width == values.width, "its inputs differ in width")
    require(head_size > 0 and queries.width % head_size == 0, "its heads do not divide the row")
    return int(queries.width)


@operation(
    *(ALL_ROWS, ALL_ROWS, ALL_ROWS),
    width=_full_attention_width,
    cost=Cost(launches=3),
    version=VERSION,
    onnx="""
    FullAttention <scale, head_size> (queries, keys, values) => (y) {
        leading = Constant <value_ints = [0, -1]> ()
        zero = Constant <value_ints = [0]> ()
        size = Constant <value_int: int = @head_size> ()
        sizes = Add (zero, size)
        shape = Concat <axis = 0> (leading, sizes)
        factor = Constant <value_float: float = @scale> ()
        scaled = Mul (queries, factor)
        query_heads = Reshape (scaled, shape)
        key_heads = Reshape (keys, shape)
        value_heads = Reshape (values, shape)
        q = Transpose <perm = [1, 0, 2]> (query_heads)
        k = Transpose <perm = [1, 2, 0]> (key_heads)
        v = Transpose <perm = [1, 0, 2]> (value_heads)
        scores = MatMul (q, k)
        weights = Softmax <axis = -1> (scores)
        mixed = MatMul (weights, v)
        by_row = Transpose <perm = [1, 0, 2]> (mixed)
        y = Flatten <axis = 1> (by_row)
    }
    """,
)
def full_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float, head_size: int) -> Tensor:
    """An encoder's attention. Every row sees every row, and nothing is cached."""
    xp, heads = array_namespace(queries), []
    for head in (slice(start, start + head_size) for start in range(0, queries.shape[1], head_size)):
        scores = queries[:, head] @ keys[:, head].T * scale
        weights = xp.exp(scores - xp.max(scores, axis=1, keepdims=True))
        heads.append(weights @ values[:, head] / xp.sum(weights, axis=1, keepdims=True))
    return xp.concat(heads, axis=1)


def _added_width(x: Any, pictures: str, start: int, replaces: int) -> int:
    require(start >= FEATURES and replaces in (0, 1), "its attributes are out of range")
    return int(x.width)


@operation(
    ALL_ROWS,
    PICTURES,
    width=_added_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="""
    AddPicture <start, replaces> (x, pictures) => (y) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        column = Constant <value_int: int = @start> ()
        first = Add (zero, column)
        width = Shape <start = 1> (x)
        end = Add (first, width)
        features = Slice (pictures, first, end, one)
        is_picture = Slice (pictures, zero, one, one)
        whole_number = Constant <value_int: int = @replaces> ()
        share = Cast <to = 1> (whole_number)
        lost_share = Mul (is_picture, share)
        lost = Mul (x, lost_share)
        kept = Sub (x, lost)
        y = Add (kept, features)
    }
    """,
)
def add_picture(x: Tensor, pictures: Tensor, start: int, replaces: int) -> Tensor:
    """Adds the features from column `start` on. With `replaces`, a picture's rows get those alone."""
    return x * (1 - replaces * pictures[:, :1]) + pictures[:, start : start + x.shape[1]]


def _m_rope_width(x: Any, positions: str, frequencies: Any, pictures: str, heights: int, widths: int) -> int:
    require(0 < heights < 2**20 and 0 <= widths < 2**20, "its sections are out of range")
    return attention.rotary.width(x, positions, frequencies)


def m_rope_axes(pairs: int, heights: int, widths: int) -> list[int]:
    """Which of time, height and width turns each pair. They take turns, for as long as the last two have pairs."""
    return [pair % 3 * (pair // 3 < (0, heights, widths)[pair % 3]) for pair in range(pairs)]


@operation(
    *(ALL_ROWS, "positions", VECTOR, PICTURES),
    width=_m_rope_width,
    version=VERSION,
    onnx="""
    MRope <heights, widths> (x, positions, frequencies, pictures) => (y) {
        zero = Constant <value_int = 0> ()
        one = Constant <value_int = 1> ()
        three = Constant <value_int = 3> ()
        count = Size (frequencies)
        pairs = Range (zero, count, one)
        turns = Mod (pairs, three)
        rounds = Div (pairs, three)
        height_pairs = Constant <value_int: int = @heights> ()
        width_pairs = Constant <value_int: int = @widths> ()
        is_height = Equal (turns, one)
        limits = Where (is_height, height_pairs, width_pairs)
        is_within = Less (rounds, limits)
        axes = Where (is_within, turns, zero)
        columns = Add (axes, one)
        offsets = Gather <axis = 1> (pictures, columns)
        steps = Cast <to = 1> (positions)
        second_axis = Constant <value_ints = [1]> ()
        step_column = Unsqueeze (steps, second_axis)
        places = Add (step_column, offsets)
        angles = Mul (places, frequencies)
        cos_rows = Cos (angles)
        sin_rows = Sin (angles)"""
    + _TURN,
)
def m_rope(x: Tensor, positions: Tensor, frequencies: Tensor, pictures: Tensor, heights: int, widths: int) -> Tensor:
    """Qwen3-VL's interleaved M-RoPE. A row's time, height and width are its position plus its three offsets."""
    xp, angles = array_namespace(x), m_rope_angles(positions, frequencies, pictures, heights, widths)
    return attention.rotate(x, xp.cos(angles), xp.sin(angles))


def m_rope_angles(positions: Tensor, frequencies: Tensor, pictures: Tensor, heights: int, widths: int) -> Tensor:
    xp = array_namespace(pictures)
    axes = xp.asarray(m_rope_axes(frequencies.shape[0], heights, widths), device=device(pictures))
    return (xp.astype(positions, xp.float32)[:, None] + xp.take(pictures, OFFSETS + axes, axis=1)) * frequencies


@operation(
    *attention.attention.operands[:-1],
    VISIBLE_IN_PICTURES,
    width=attention.attention.width,
    cost=attention.attention.cost,
    version=VERSION,
    onnx=attention.attention.onnx.replace("Attention", "PictureAttention"),
)
def picture_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    key_positions: Tensor,
    visible: Tensor,
    scale: float,
    cap: float,
    window: int,
    bidirectional: int,
) -> Tensor:
    """Gemma's attention, in which the rows of a picture see each other. They must all be in one run."""
    inputs = queries, keys, values, positions, key_positions, visible
    return attention.attention.reference(*inputs, scale, cap, window, bidirectional)
