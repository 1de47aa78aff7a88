"""The mixers that keep a state of fixed size: a short convolution, Gated DeltaNet and Mamba-2.

A portable body takes the state and the log, and gives its output, the new state and its rows' records.
A reference takes the state alone, and no row of the log.
"""

from typing import Any

from array_api_compat import array_namespace, device, is_torch_array

from edgekit.runtimes.ir.cache_kinds import LOG_ROWS
from edgekit.runtimes.ir.lineage import ANCESTORS, LINEAGE, MOST_TAPS
from edgekit.runtimes.ir.operations.definition import ALL_ROWS, STATE, VECTOR, Cost, Tensor, operation, require

L2_EPSILON = 1e-6
_LEVELS = 8
"""The portable delta rule takes up to 2 ** _LEVELS rows."""


def _convolution_width(x: Any, weight: Any, tail: Any, ancestors: str) -> int:
    require(tail.shape[1:] == (x.width,) and 0 < tail.shape[0] < MOST_TAPS, "its tail has the wrong shape")
    require(weight.shape[0] == (tail.shape[0] + 1) * x.width, "its weight does not fit its tail")
    return int(x.width)


@operation(
    *(ALL_ROWS, VECTOR, STATE, ANCESTORS),
    width=_convolution_width,
    cost=Cost(launches=1),
    version=2,
    onnx="""
    Convolution (x, weight, tail, log, ancestors) => (y, new_tail, records) {
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        end = Constant <value_ints = [2147483647]> ()
        tail_rows = Shape <end = 1> (tail)
        channels = Shape <start = 1> (tail)
        taps = Add (tail_rows, one)
        kernel_shape = Concat <axis = 0> (taps, channels)
        kernel = Reshape (weight, kernel_shape)
        all = Concat <axis = 0> (log, x, tail)
        first = Concat <axis = 0> (one, zero)
        last = Concat <axis = 0> (end, taps)
        sources = Slice (ancestors, first, last)
        gathered = Gather (all, sources)
        products = Mul (gathered, kernel)
        y = ReduceSum <keepdims = 0> (products, one)
        tail_first = Concat <axis = 0> (zero, zero)
        tail_last = Concat <axis = 0> (one, tail_rows)
        tail_row = Slice (ancestors, tail_first, tail_last)
        tail_sources = Reshape (tail_row, tail_rows)
        new_tail = Gather (all, tail_sources)
        records = Identity (x)
    }
    """,
)
def convolution(x: Tensor, weight: Tensor, tail: Tensor, ancestors: Tensor) -> Tensor:
    """A causal depthwise convolution. The weight is [taps, channels], and both it and the tail start at the latest."""
    xp = array_namespace(x)
    rows = xp.concat([xp.zeros((LOG_ROWS, x.shape[1]), dtype=x.dtype, device=device(x)), x, tail])
    taps = xp.unstack(xp.reshape(weight, (-1, x.shape[1])))
    return sum(rows[ancestors[1:, index]] * tap for index, tap in enumerate(taps))


def _scan_width(queries: Any, keys: Any, values: Any, *others: Any, **limits: float) -> int:
    *by_head, state, _ = others
    require(len(state.shape) == 4, "its state has the wrong shape")
    groups, members, key_size, value_size = state.shape
    require(queries.width == keys.width == groups * key_size, "its queries or keys do not fit its state")
    require(values.width == groups * members * value_size, "its values do not fit its state")
    require(all(each.shape[-1] == groups * members for each in by_head), "its gates do not fit its state")
    return int(values.width)


# Both layers run as matmuls under the ancestor mask. Tensors are [key heads, heads for each, rows, size], and `sums`
# are the logarithms of all decay since the state.
_BY_HEAD = f"""
        zero = Constant <value_ints = [0]> ()
        one = Constant <value_ints = [1]> ()
        last = Constant <value_ints = [-1]> ()
        end = Constant <value_ints = [2147483647]> ()
        log_rows = Constant <value_ints = [{LOG_ROWS}]> ()
        nought = Constant <value_float = 0.0> ()
        groups = Shape <end = 1> (state)
        members = Shape <start = 1, end = 2> (state)
        key_size = Shape <start = 2, end = 3> (state)
        value_size = Shape <start = 3> (state)
        key_shape = Concat <axis = 0> (last, groups, one, key_size)
        value_shape = Concat <axis = 0> (last, groups, members, value_size)
        gate_shape = Concat <axis = 0> (last, groups, members, one)
        member_shape = Concat <axis = 0> (one, members, one, one)
        query_rows = Reshape (queries, key_shape)
        query_heads = Transpose <perm = [1, 2, 0, 3]> (query_rows)
        key_rows = Reshape (keys, key_shape)
        key_heads = Transpose <perm = [1, 2, 0, 3]> (key_rows)
        value_rows = Reshape (values, value_shape)
        v = Transpose <perm = [1, 2, 0, 3]> (value_rows)
        biased = Add (steps, bias)
        positive = Softplus (biased)
"""
_DECAYS = """
        flat_logs = Mul (dt, rates)
        log_decay_rows = Reshape (flat_logs, gate_shape)
        log_decays = Transpose <perm = [1, 2, 0, 3]> (log_decay_rows)
        folded = Slice (lineage, zero, one, zero)
        seen = Slice (lineage, one, end, zero)
        seen_old = Slice (seen, zero, log_rows, one)
        seen_new = Slice (seen, log_rows, end, one)
        old = Transpose <perm = [1, 2, 0, 3]> (log)
        old_keys = Slice (old, zero, key_size, last)
        old_updates = Slice (old, key_size, last, last)
        old_sum_column = Slice (old, last, end, last)
        old_sums = Transpose <perm = [0, 1, 3, 2]> (old_sum_column)
        seen_sums = Mul (seen_old, old_sums)
        inherited = ReduceMin (seen_sums, last)
        own = MatMul (seen_new, log_decays)
        sums = Add (inherited, own)
        fade = Exp (sums)
        new_sums = Transpose <perm = [0, 1, 3, 2]> (sums)
        all_sums = Concat <axis = 3> (old_sums, new_sums)
        gaps = Sub (sums, all_sums)
        falling_gaps = Min (gaps, nought)
        any_decays = Exp (falling_gaps)
        decays = Mul (any_decays, seen)
        new_keys = Expand (k, member_shape)
        all_key_rows = Concat <axis = 2> (old_keys, new_keys)
        all_keys = Transpose <perm = [0, 1, 3, 2]> (all_key_rows)
"""
_RESULTS = """
        all_updates = Concat <axis = 2> (old_updates, updates)
        read = MatMul (q, state)
        from_state = Mul (read, fade)
        scores = MatMul (q, all_keys)
        weights = Mul (scores, decays)
        from_rows = MatMul (weights, all_updates)
        mixed = Add (from_state, from_rows)
        by_row = Transpose <perm = [2, 0, 1, 3]> (mixed)
        folded_sums = Mul (folded, all_sums)
        total = ReduceMin (folded_sums, last)
        rests = Sub (total, all_sums)
        falling_rests = Min (rests, nought)
        any_shares = Exp (falling_rests)
        shares = Mul (any_shares, folded)
        faded_keys = Mul (all_keys, shares)
        written = MatMul (faded_keys, all_updates)
        state_share = Exp (total)
        faded_state = Mul (state, state_share)
        new_state = Add (faded_state, written)
        later_sums = Sub (sums, total)
        record_heads = Concat <axis = 3> (new_keys, updates, later_sums)
        records = Transpose <perm = [2, 0, 1, 3]> (record_heads)
"""


def _unit_heads(heads: str, unit: str) -> str:
    return f"""
        {unit}_squares = Mul ({heads}, {heads})
        {unit}_total = ReduceSum ({unit}_squares, last)
        {unit}_padded = Add ({unit}_total, small)
        {unit}_length = Sqrt ({unit}_padded)
        {unit} = Div ({heads}, {unit}_length)
    """


def _inverse_level(level: int) -> str:
    """Inverts I + `overlaps` in blocks of 2 ** level depths, from blocks half that size. A power series is unstable."""
    return f"""
        size_{level} = Constant <value_float = {2.0**level}> ()
        shares_{level} = Div (depths, size_{level})
        blocks_{level} = Floor (shares_{level})
        block_row_{level} = Transpose <perm = [1, 0]> (blocks_{level})
        same_{level} = Equal (blocks_{level}, block_row_{level})
        inside_{level} = Cast <to = 1> (same_{level})
        joins_{level} = Sub (inside_{level}, inside_{level - 1})
        links_{level} = Mul (overlaps, joins_{level})
        half_{level} = MatMul (inverse_{level - 1}, links_{level})
        corners_{level} = MatMul (half_{level}, inverse_{level - 1})
        inverse_{level} = Sub (inverse_{level - 1}, corners_{level})
    """


@operation(
    *(ALL_ROWS, ALL_ROWS, ALL_ROWS, ALL_ROWS, ALL_ROWS, VECTOR, VECTOR, STATE, LINEAGE),
    width=_scan_width,
    cost=Cost(launches=1),
    version=2,
    onnx=f"""
    DeltaNet (queries, keys, values, steps, strengths, bias, rates, state, log, lineage) => (y, new_state, records) {{
        {_BY_HEAD}
        dt = Identity (positive)
        small = Constant <value_float = {L2_EPSILON}> ()
        {_unit_heads("key_heads", "k")}
        {_unit_heads("query_heads", "unit_q")}
        size = Cast <to = 1> (key_size)
        root = Sqrt (size)
        q = Div (unit_q, root)
        flat_betas = Sigmoid (strengths)
        beta_rows = Reshape (flat_betas, gate_shape)
        betas = Transpose <perm = [1, 2, 0, 3]> (beta_rows)
        {_DECAYS}
        key_scores = MatMul (k, all_keys)
        all_overlaps = Mul (key_scores, decays)
        old_overlaps = Slice (all_overlaps, zero, log_rows, last)
        new_overlaps = Slice (all_overlaps, log_rows, end, last)
        overlaps = Mul (new_overlaps, betas)
        stored = MatMul (k, state)
        recalled = Mul (stored, fade)
        logged = MatMul (old_overlaps, old_updates)
        expected = Add (recalled, logged)
        errors = Sub (v, expected)
        corrections = Mul (errors, betas)
        seeing = Transpose <perm = [1, 0]> (seen_new)
        inverse_0 = Mul (seen_new, seeing)
        inside_0 = Identity (inverse_0)
        above = Sub (seen_new, inverse_0)
        depths = ReduceSum (above, one)
        {"".join(map(_inverse_level, range(1, _LEVELS + 1)))}
        updates = MatMul (inverse_{_LEVELS}, corrections)
        {_RESULTS}
        y = Flatten <axis = 1> (by_row)
    }}
    """,
)
def delta_net(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    strengths: Tensor,
    bias: Tensor,
    rates: Tensor,
    state: Tensor,
    lineage: Tensor,
) -> Tensor:
    """The gated delta rule (Yang et al., 2024): S <- d S + k (beta (v - d S^T k))^T, and y = S^T q.

    Here d = exp(rates * softplus(steps + bias)), beta = sigmoid(strengths), and keys and queries are normalised.
    """
    xp, (groups, members, key_size, _) = array_namespace(values), state.shape
    q, k = (_by_head(x, groups, 1) for x in (queries, keys))
    q, k = (x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON) for x in (q, k))
    v, betas = _by_head(values, groups, members), _by_head((1 + xp.tanh(strengths / 2)) / 2, groups, members)
    fade, decays = _decays(_by_head(rates * _softplus(steps + bias), groups, members), lineage)
    eye = xp.eye(values.shape[0], dtype=values.dtype, device=device(values))
    updates = _solve_lower(eye + betas * (k @ k.mT) * decays * (1 - eye), betas * (v - fade * (k @ state)))
    return _by_row(fade * (q @ state) + (q @ k.mT * decays) @ updates) * key_size**-0.5


@operation(
    *(ALL_ROWS, ALL_ROWS, ALL_ROWS, ALL_ROWS, VECTOR, VECTOR, VECTOR, STATE, LINEAGE),
    width=_scan_width,
    cost=Cost(launches=1),
    version=2,
    onnx=f"""
    Mamba2 <least, most> (queries, keys, values, steps, skip, bias, rates, state, log, lineage) =>
    (y, new_state, records) {{
        {_BY_HEAD}
        least_step = Constant <value_float: float = @least> ()
        most_step = Constant <value_float: float = @most> ()
        raised = Max (positive, least_step)
        dt = Min (raised, most_step)
        q = Identity (query_heads)
        k = Identity (key_heads)
        {_DECAYS}
        step_rows = Reshape (dt, gate_shape)
        step_heads = Transpose <perm = [1, 2, 0, 3]> (step_rows)
        updates = Mul (v, step_heads)
        {_RESULTS}
        skip_heads = Reshape (skip, gate_shape)
        skipped = Mul (value_rows, skip_heads)
        both = Add (by_row, skipped)
        y = Flatten <axis = 1> (both)
    }}
    """,
)
def mamba2(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    skip: Tensor,
    bias: Tensor,
    rates: Tensor,
    state: Tensor,
    lineage: Tensor,
    least: float,
    most: float,
) -> Tensor:
    """Mamba-2 (Dao and Gu, 2024), whose C, B and x are q, k and v: S <- exp(rates dt) S + k (dt v)^T.

    Here dt = softplus(steps + bias), within its limits, and y = S^T q + skip v.
    """
    xp, (groups, members, *_) = array_namespace(values), state.shape
    dt = xp.clip(_softplus(steps + bias), least, most)
    q, k, v = _by_head(queries, groups, 1), _by_head(keys, groups, 1), _by_head(values, groups, members)
    fade, decays = _decays(_by_head(rates * dt, groups, members), lineage)
    mixed = fade * (q @ state) + (q @ k.mT * decays) @ (v * _by_head(dt, groups, members))
    return _by_row(mixed + v * _by_head(skip[None], groups, members))


def _solve_lower(matrix: Tensor, right: Tensor) -> Tensor:
    """torch's general solver fails on batches of large matrices once its number of threads has been set."""
    linalg = array_namespace(matrix).linalg
    return (
        linalg.solve_triangular(matrix, right, upper=False) if is_torch_array(matrix) else linalg.solve(matrix, right)
    )


def _softplus(x: Tensor) -> Tensor:
    xp = array_namespace(x)
    return xp.logaddexp(x, xp.zeros_like(x))


def _by_head(x: Tensor, groups: int, members: int) -> Tensor:
    xp = array_namespace(x)
    return xp.permute_dims(xp.reshape(x, (x.shape[0], groups, members, -1)), (1, 2, 0, 3))


def _by_row(x: Tensor) -> Tensor:
    xp = array_namespace(x)
    return xp.reshape(xp.permute_dims(x, (2, 0, 1, 3)), (x.shape[2], -1))


def _decays(logarithms: Tensor, lineage: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at each row of the state, and of each row's update."""
    xp, seen = array_namespace(logarithms), lineage[1:, LOG_ROWS:]
    sums = seen @ logarithms
    return xp.exp(sums), xp.exp((sums - sums.mT) * seen) * seen
