"""The operations of a mixture of experts.

A router gives each row its routes: the ids of `count` experts, best first, and then their weights. A value that the
experts compute has `count` slots side by side, one for each of those. A matrix holds all experts' rows, in order.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from array_api_compat import array_namespace, device

from edgekit.runtimes.ir.operations.definition import (
    ALL_ROWS,
    MATRIX,
    ROUTES,
    ROWS_OR_VECTOR,
    VECTOR,
    Cost,
    Tensor,
    operation,
    require,
)
from edgekit.runtimes.ir.operations.rowwise import NEVER

VERSION = 4
MOST_EXPERTS, MOST_CHOSEN = 1024, 32

_CHOOSING = """
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        number = Constant <value_int: int = @count> ()
        numbers = Add (zero, number)
        best, ids = TopK <axis = 1> (keys, numbers)
        chosen = GatherElements <axis = 1> (scores, ids)
        total = ReduceSum (chosen, one)
        small = Constant <value_float: float = @epsilon> ()
        padded = Add (total, small)
        flag = Constant <value_int: int = @normalizes> ()
        divides = Cast <to = 9> (flag)
        unit = Constant <value_float = 1.0> ()
        divisor = Where (divides, padded, unit)
        shares = Div (chosen, divisor)
        own_gains = Gather (gains, ids)
        weights = Mul (shares, own_gains)
        float_ids = Cast <to = 1> (ids)
        routes = Concat <axis = 1> (float_ids, weights)
"""


def _routes_width(logits: Any, *others: Any, count: int, normalizes: int, epsilon: float) -> int:
    require(logits.width <= MOST_EXPERTS, f"it has more than {MOST_EXPERTS} experts")
    require(0 < count <= min(logits.width, MOST_CHOSEN), "its count is out of range")
    require(all(each.shape in (logits.shape, (logits.width,)) for each in others), "its inputs differ in shape")
    return 2 * count


@operation(
    *(ALL_ROWS, VECTOR),
    width=_routes_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="SoftmaxRouter <count, normalizes, epsilon> (keys, gains) => (routes) { scores = Softmax <axis = 1> (keys)"
    + _CHOOSING
    + "}",
)
def softmax_router(logits: Tensor, gains: Tensor, count: int, normalizes: int, epsilon: float) -> Tensor:
    """An expert's weight is its probability times its gain. With `normalizes`, the chosen probabilities sum to 1."""
    xp = array_namespace(logits)
    powers = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
    return _routes(logits, powers / xp.sum(powers, axis=1, keepdims=True), gains, count, normalizes, epsilon)


@operation(
    *(ALL_ROWS, ROWS_OR_VECTOR, VECTOR),
    width=_routes_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="SigmoidRouter <count, normalizes, epsilon> (logits, bias, gains) => (routes) {"
    + " scores = Sigmoid (logits)  keys = Add (scores, bias)"
    + _CHOOSING
    + "}",
)
def sigmoid_router(logits: Tensor, bias: Tensor, gains: Tensor, count: int, normalizes: int, epsilon: float) -> Tensor:
    """The bias changes which experts are chosen, and not their weights (DeepSeek-V3)."""
    scores = _sigmoid(logits)
    return _routes(scores + bias, scores, gains, count, normalizes, epsilon)


ROUTERS = (softmax_router.name, sigmoid_router.name)


def _sigmoid(x: Tensor) -> Tensor:
    """In a form that keeps small values' precision, and whose gradient does not overflow."""
    xp = array_namespace(x)
    return xp.exp(-xp.logaddexp(xp.zeros_like(x), -x))


def _routes(keys: Tensor, scores: Tensor, gains: Tensor, count: int, normalizes: int, epsilon: float) -> Tensor:
    xp = array_namespace(keys)
    ids = xp.argsort(-keys, axis=1, stable=True)[:, :count]
    chosen = scores[xp.arange(ids.shape[0], device=device(ids))[:, None], ids]
    shares = chosen / (xp.sum(chosen, axis=1, keepdims=True) + epsilon) if normalizes else chosen
    return xp.concat([xp.astype(ids, xp.float32), xp.astype(shares * gains[ids], xp.float32)], axis=1)


def split_routes(routes: Tensor) -> tuple[Tensor, Tensor]:
    """The experts' ids, as integers, and their weights. Both are [rows, count]."""
    xp, count = array_namespace(routes), routes.shape[1] // 2
    return xp.astype(routes[:, :count], xp.int64), routes[:, count:]


def _grouped_width(logits: Any, bias: Any, groups: int, count: int) -> int:
    require(bias.shape == (logits.width,) and logits.width <= MOST_EXPERTS, "its bias does not fit")
    require(0 < count <= groups <= logits.width // 2 and logits.width % groups == 0, "its groups are out of range")
    return int(logits.width)


@operation(
    *(ALL_ROWS, VECTOR),
    width=_grouped_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="""
    BestGroupsBias <groups, count> (logits, bias) => (y) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        two = Constant <value_ints = [2]> ()
        last = Constant <value_ints = [-1]> ()
        group_count = Constant <value_int: int = @groups> ()
        group_counts = Add (zero, group_count)
        number = Constant <value_int: int = @count> ()
        numbers = Add (zero, number)
        scores = Sigmoid (logits)
        keys = Add (scores, bias)
        shape = Concat <axis = 0> (zero, group_counts, last)
        by_group = Reshape (keys, shape)
        pairs, pair_places = TopK <axis = 2> (by_group, two)
        sums = ReduceSum (pairs, two)
        largest, places = TopK <axis = 1> (sums, numbers)
        least = Slice (largest, last, numbers, one)
        is_less = Less (sums, least)
        bias_shape = Concat <axis = 0> (group_counts, last)
        bias_by_group = Reshape (bias, bias_shape)
        never = Constant <value_float = -1e9> ()
        limited = Where (is_less, never, bias_by_group)
        y = Flatten <axis = 1> (limited)
    }
    """,
)
def best_groups_bias(logits: Tensor, bias: Tensor, groups: int, count: int) -> Tensor:
    """A SigmoidRouter's bias that keeps it to the `count` best groups of experts. A group scores by its best two."""
    xp = array_namespace(logits)
    by_group = xp.reshape(_sigmoid(logits) + bias, (logits.shape[0], groups, -1))
    sums = xp.sum(xp.sort(by_group, axis=2)[..., -2:], axis=2, keepdims=True)
    is_less = sums < xp.sort(sums, axis=1)[:, -count, None]
    return xp.reshape(xp.where(is_less, NEVER, xp.reshape(bias, (groups, -1))), logits.shape)


def _slots_width(routes: Any, stacked: Any, experts: int) -> int:
    require(experts == routes.experts and stacked.shape[0] % experts == 0, "its weight is for other experts")
    return int(routes.width // 2 * stacked.shape[0] // experts)


def _product_width(x: Any, weight: Any, routes: Any, experts: int, count: int) -> int:
    require(routes.width == 2 * count, "its routes have another count")
    require(x.width in (weight.shape[1], count * weight.shape[1]), f"its matrix does not take {x.width} inputs")
    return _slots_width(routes, weight, experts)


def product_body(signature: str, first_part: str, dequantizing: str) -> str:
    """ExpertLinear's portable body. It reads only the chosen experts, but multiplies every row by all of those.

    `dequantizing` has the lines that make `floats` from the matrix's rows `read`.
    """
    return f"""
    {signature} => (y) {{
        zero = Constant <value_int = 0> ()
        one = Constant <value_int = 1> ()
        same = Constant <value_ints = [0]> ()
        any = Constant <value_ints = [-1]> ()
        float_ids, weights = Split <axis = 1, num_outputs = 2> (routes)
        ids = Cast <to = 7> (float_ids)
        used = Unique (ids)
        stacked_shape = Shape ({first_part})
        height = Gather (stacked_shape, zero)
        expert_count = Constant <value_int: int = @experts> ()
        own_height = Div (height, expert_count)
        own_rows = Range (zero, own_height, one)
        used_column = Unsqueeze (used, any)
        first_rows = Mul (used_column, own_height)
        row_table = Add (first_rows, own_rows)
        read = Reshape (row_table, any)
        {dequantizing}
        inputs_shape = Shape <start = 1> (floats)
        used_shape = Shape (row_table)
        matrices_shape = Concat <axis = 0> (used_shape, inputs_shape)
        matrices = Reshape (floats, matrices_shape)
        id_columns = Unsqueeze (ids, any)
        is_own = Equal (id_columns, used)
        picks = Cast <to = 1> (is_own)
        slots_shape = Concat <axis = 0> (same, any, inputs_shape)
        given = Reshape (x, slots_shape)
        picks_shape = Shape (id_columns)
        slots = Expand (given, picks_shape)
        placing = Transpose <perm = [0, 2, 1]> (picks)
        placed = MatMul (placing, slots)
        by_expert = Transpose <perm = [1, 2, 0]> (placed)
        products = MatMul (matrices, by_expert)
        by_row = Transpose <perm = [2, 0, 1]> (products)
        picked = MatMul (picks, by_row)
        y = Flatten <axis = 1> (picked)
    }}
    """


@operation(
    *(ALL_ROWS, MATRIX, ROUTES),
    width=_product_width,
    cost=Cost(launches=1, multiplies_matrix=True),
    version=VERSION,
    onnx=product_body(
        "ExpertLinear <experts, count> (x, weight, routes)",
        "weight",
        "stored = Gather (weight, read)  floats = Cast <to = 1> (stored)",
    ),
)
def expert_linear(x: Tensor, weight: Tensor, routes: Tensor, experts: int, count: int) -> Tensor:
    """Multiplies by each slot's expert. `x` has slots itself, or is one input for them all."""
    height = weight.shape[0] // experts
    return through_experts(x, weight.shape[1], routes, lambda at, rows: rows @ weight[at * height :][:height].T)


def rows_by_expert(x: Tensor, inputs: int, routes: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each chosen expert's id, its slots as indices of row * count + slot, and their `inputs` values of `x`."""
    xp = array_namespace(x)
    ids, rows = xp.reshape(split_routes(routes)[0], (-1,)), xp.reshape(x, (-1, inputs))
    order, (experts, counts) = xp.argsort(ids, stable=True), xp.unique_counts(ids)
    used = sorted(zip(experts.tolist(), counts.tolist(), strict=True))
    for (expert, count), end in zip(used, accumulate(count for _, count in used), strict=True):
        slots = order[end - count : end]
        yield expert, slots, rows[slots // (ids.shape[0] // rows.shape[0])]


def through_experts(x: Tensor, inputs: int, routes: Tensor, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
    """ExpertLinear, from the function that multiplies some rows by one expert."""
    xp = array_namespace(x)
    results = [(slots, multiply(expert, rows)) for expert, slots, rows in rows_by_expert(x, inputs, routes)]
    slots, products = (xp.concat(list(parts)) for parts in zip(*results, strict=True))
    return xp.reshape(products[xp.argsort(slots)], (x.shape[0], -1))


@operation(
    *(ROUTES, VECTOR),
    width=_slots_width,
    version=VERSION,
    onnx="""
    ExpertBias <experts> (routes, bias) => (y) {
        zero = Constant <value_ints = [0]> ()
        any = Constant <value_ints = [-1]> ()
        number = Constant <value_int: int = @experts> ()
        numbers = Add (zero, number)
        shape = Concat <axis = 0> (numbers, any)
        table = Reshape (bias, shape)
        float_ids, weights = Split <axis = 1, num_outputs = 2> (routes)
        ids = Cast <to = 7> (float_ids)
        slots = Gather (table, ids)
        y = Flatten <axis = 1> (slots)
    }
    """,
)
def expert_bias(routes: Tensor, bias: Tensor, experts: int) -> Tensor:
    """Each slot's expert's part of the vector."""
    xp = array_namespace(routes)
    return xp.reshape(xp.reshape(bias, (experts, -1))[split_routes(routes)[0]], (routes.shape[0], -1))


def _sum_width(x: Any, routes: Any, count: int) -> int:
    require(routes.width == 2 * count and x.width % count == 0, "its routes have another count")
    return int(x.width // count)


@operation(
    *(ALL_ROWS, ROUTES),
    width=_sum_width,
    cost=Cost(launches=1),
    version=VERSION,
    onnx="""
    ExpertSum <count> (x, routes) => (y) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        any = Constant <value_ints = [-1]> ()
        number = Constant <value_int: int = @count> ()
        numbers = Add (zero, number)
        shape = Concat <axis = 0> (zero, numbers, any)
        slots = Reshape (x, shape)
        float_ids, weights = Split <axis = 1, num_outputs = 2> (routes)
        weight_columns = Reshape (weights, shape)
        weighted = Mul (slots, weight_columns)
        y = ReduceSum <keepdims = 0> (weighted, one)
    }
    """,
)
def expert_sum(x: Tensor, routes: Tensor, count: int) -> Tensor:
    """The slots' weighted sum. Kernels add them in order, which keeps a row's bits."""
    xp = array_namespace(x)
    return xp.sum(xp.reshape(x, (x.shape[0], count, -1)) * split_routes(routes)[1][..., None], axis=1)


def _gated_width(gate: Any, up: Any, alpha: float, limit: float) -> int:
    require(gate.shape == up.shape and limit > 0, "its inputs differ in shape, or its limit is not positive")
    return int(gate.width)


@operation(
    *(ALL_ROWS, ALL_ROWS),
    width=_gated_width,
    version=VERSION,
    onnx="""
    ClampedSwiglu <alpha, limit> (gate, up) => (y) {
        most = Constant <value_float: float = @limit> ()
        least = Neg (most)
        low_gate = Min (gate, most)
        slope = Constant <value_float: float = @alpha> ()
        steep = Mul (low_gate, slope)
        share = Sigmoid (steep)
        gated = Mul (low_gate, share)
        low_up = Min (up, most)
        clamped = Max (low_up, least)
        one = Constant <value_float = 1.0> ()
        raised = Add (clamped, one)
        y = Mul (gated, raised)
    }
    """,
)
def clamped_swiglu(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's activation."""
    xp = array_namespace(gate)
    gate = xp.where(gate > limit, limit, gate)
    return gate * _sigmoid(alpha * gate) * (xp.clip(up, -limit, limit) + 1)
