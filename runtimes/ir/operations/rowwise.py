"""The operations that work on each row by itself."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from edgekit.runtimes.ir.operations.definition import (
    ALL_ROWS,
    ROWS,
    ROWS_OR_VECTOR,
    VECTOR,
    Cost,
    Tensor,
    operation,
    require,
)

NEVER = -1e9
"""The logit of a token that a trimmed head lacks."""
MOST_LARGEST = 256
GELU_SLOPE, GELU_BEND = 1.5957691216, 0.044715
"""GELU's tanh form is x * sigmoid(slope * x * (1 + bend * x ** 2))."""


def _norm_width(x: Any, weight: Any, epsilon: float) -> int:
    require(x.width % weight.shape[0] == 0, "its weight does not divide the row")
    return int(x.width)


@operation(
    ROWS,
    VECTOR,
    width=_norm_width,
    cost=Cost(launches=1),
    onnx="""
    Norm <epsilon> (x, weight) => (y) {
        rows_and_runs = Constant <value_ints = [0, -1]> ()
        run_length = Shape (weight)
        run_shape = Concat <axis = 0> (rows_and_runs, run_length)
        runs = Reshape (x, run_shape)
        squares = Mul (runs, runs)
        last_axis = Constant <value_ints = [-1]> ()
        mean = ReduceMean (squares, last_axis)
        small = Constant <value_float: float = @epsilon> ()
        padded = Add (mean, small)
        root = Sqrt (padded)
        unit = Div (runs, root)
        weighted = Mul (unit, weight)
        y = Flatten <axis = 1> (weighted)
    }
    """,
)
def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMSNorm of each run of the weight's length: the whole row, or one head."""
    xp = array_namespace(x)
    runs = xp.reshape(x, (x.shape[0], -1, weight.shape[0]))
    return xp.reshape(runs / xp.sqrt(xp.mean(xp.square(runs), axis=-1, keepdims=True) + epsilon) * weight, x.shape)


@operation(ROWS, onnx="Silu (x) => (y) { gate = Sigmoid (x)  y = Mul (x, gate) }")
def silu(x: Tensor) -> Tensor:
    return x / (1 + array_namespace(x).exp(-x))


@operation(ROWS, onnx='Gelu (x) => (y) { y = Gelu <approximate = "tanh"> (x) }')
def gelu(x: Tensor) -> Tensor:
    # With exp, the gradient is NaN from about -10, which Gemma 4's per-layer gates reach.
    return x * (1 + array_namespace(x).tanh(GELU_SLOPE / 2 * x * (1 + GELU_BEND * x * x))) / 2


@operation(
    ROWS, cost=Cost(launches=1), version=2, onnx="SquaredRelu (x) => (y) { kept = Relu (x)  y = Mul (kept, kept) }"
)
def squared_relu(x: Tensor) -> Tensor:
    return x * x * (x > 0)


def _softcap_width(x: Any, cap: float) -> int:
    require(cap > 0, "its cap is not positive")
    return int(x.width)


@operation(
    ROWS,
    width=_softcap_width,
    onnx="""
    Softcap <cap> (x) => (y) {
        limit = Constant <value_float: float = @cap> ()
        share = Div (x, limit)
        bent = Tanh (share)
        y = Mul (bent, limit)
    }
    """,
)
def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * array_namespace(x).tanh(x / cap)


def _same_width(a: Any, b: Any) -> int:
    require(b.shape in (a.shape, (a.width,)), "its inputs differ in shape")
    return int(a.width)


@operation(ROWS, ROWS_OR_VECTOR, width=_same_width, onnx="Multiply (a, b) => (y) { y = Mul (a, b) }")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@operation(ROWS, ROWS_OR_VECTOR, width=_same_width, onnx="Add (a, b) => (y) { y = Add (a, b) }")
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@operation(
    ROWS,
    ROWS,
    width=_same_width,
    cost=Cost(launches=1),
    version=2,
    onnx="SigmoidGate (x, gate) => (y) { share = Sigmoid (gate)  y = Mul (x, share) }",
)
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * (1 + array_namespace(x).tanh(gate / 2)) / 2  # in this form, no gate overflows


@operation(
    ALL_ROWS, "selected", width=lambda x, rows: x.width, onnx="GatherRows (x, rows) => (y) { y = Gather (x, rows) }"
)
def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows]


def _columns_width(states: str, start: int, width: int) -> int:
    require(start >= 0 and width > 0, "its span is out of range")
    return width


@operation(
    "states",
    width=_columns_width,
    onnx="""
    Columns <start, width> (states) => (y) {
        first = Constant <value_int: int = @start> ()
        count = Constant <value_int: int = @width> ()
        one = Constant <value_int = 1> ()
        end = Add (first, count)
        columns = Range (first, end, one)
        y = Gather <axis = 1> (states, columns)
    }
    """,
)
def columns(states: Tensor, start: int, width: int) -> Tensor:
    return states[:, start : start + width]


def _span_width(x: Any, start: int, width: int) -> int:
    require(0 <= start < start + width <= x.width, "its span is out of range")
    return width


@operation(ALL_ROWS, width=_span_width, version=2, onnx=columns.onnx.replace("Columns", "Span"))
def span(x: Tensor, start: int, width: int) -> Tensor:
    """Some of a value's columns, such as the keys within a fused projection."""
    return columns.reference(x, start, width)


@operation(
    ALL_ROWS,
    ALL_ROWS,
    width=lambda a, b: a.width + b.width,
    onnx="Concatenate (a, b) => (y) { y = Concat <axis = 1> (a, b) }",
)
def concatenate(a: Tensor, b: Tensor) -> Tensor:
    return array_namespace(a).concat([a, b], axis=1)


@operation(
    ALL_ROWS,
    cost=Cost(launches=1),
    version=2,
    onnx="""
    PreviousRow (x) => (y) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        last = Constant <value_ints = [-1]> ()
        first_row = Slice (x, zero, one, zero)
        blank = Sub (first_row, first_row)
        padded = Concat <axis = 0> (blank, x)
        y = Slice (padded, zero, last, zero)
    }
    """,
)
def previous_row(x: Tensor) -> Tensor:
    """For each of a chain's rows in this run, the one before it, or zeros."""
    xp = array_namespace(x)
    return xp.concat([xp.zeros_like(x[:1]), x[:-1]])


def _largest_width(x: Any, count: int) -> int:
    require(0 < count <= min(x.width, MOST_LARGEST), "its count is out of range")
    return int(x.width)


@operation(
    ROWS,
    width=_largest_width,
    cost=Cost(launches=1),
    version=2,
    onnx="""
    KeepLargest <count> (x) => (y) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        last = Constant <value_ints = [-1]> ()
        number = Constant <value_int: int = @count> ()
        numbers = Add (zero, number)
        largest, places = TopK <axis = 1> (x, numbers)
        least = Slice (largest, last, numbers, one)
        is_less = Less (x, least)
        never = Constant <value_float = -1e9> ()
        y = Where (is_less, never, x)
    }
    """,
)
def keep_largest(x: Tensor, count: int) -> Tensor:
    """All but each row's `count` largest become a logit that is never chosen."""
    xp = array_namespace(x)
    return xp.where(x < xp.sort(x, axis=1)[:, -count, None], NEVER, x)


def _spread_width(x: Any, places: Any) -> int:
    if isinstance(places, np.ndarray):  # as in a bundle, whose values a kernel will trust
        require(((places >= -1) & (places < x.width)).all(), "a place is out of range")
    return int(places.shape[0])


@operation(
    ROWS,
    VECTOR,
    width=_spread_width,
    onnx="""
    Spread (x, places) => (y) {
        columns = Cast <to = 7> (places)
        gathered = Gather <axis = 1> (x, columns)
        zero = Constant <value_float = 0.0> ()
        absent = Less (places, zero)
        never = Constant <value_float = -1e9> ()
        y = Where (absent, never, gathered)
    }
    """,
)
def spread(x: Tensor, places: Tensor) -> Tensor:
    """Each output takes the column that `places` names. A place of -1 gives a logit that is never chosen."""
    xp = array_namespace(x)
    return xp.where(places < 0, NEVER, x[:, xp.astype(places, xp.int64)])
