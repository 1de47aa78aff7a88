"""Interprets a graph in torch, so that what is calibrated or trained is the very network that a backend will run."""

from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

from edgekit.exporters.model import LazyWeight
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.ir.interpreter import interpret
from edgekit.runtimes.ir.operations.attention import attention_mask
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.operations.experts import split_routes
from edgekit.runtimes.ir.operations.rowwise import softcap

_ALIGNMENT = 8
"""Of the head sizes that fused attention takes."""


def run_graph(graph: Graph, weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs a graph, and returns every value by name. A cache's name gives any rows that came in, and then the new.

    In place of a matrix, `weights` may hold the function that multiplies by it, and of a table, a LazyWeight. That of
    routed experts also takes the routes.
    """
    values = dict(inputs)
    for call, _, output in interpret(graph, weights, inputs, KERNELS):
        values[call.output] = output
        if call.function == "CacheWrite":
            values[call.inputs[1]] = output
    return values


def _embed(tokens: Tensor, table: Tensor | LazyWeight) -> Tensor:
    tokens = tokens.clamp(max=table.shape[0] - 1)  # a draft model's table may be shorter
    if isinstance(table, LazyWeight):
        return torch.from_numpy(table.take(tokens.tolist())).to(tokens.device)
    return table[tokens].float()


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float().unflatten(1, (-1, len(weight))), weight.shape, weight, epsilon).flatten(1)


def _cache_write(x: Tensor, cache: Tensor) -> Tensor:
    """Appends to the KV cache without rounding to its precision, which would flush small gradients to zero."""
    new = x.unflatten(1, cache.shape[1:])
    return torch.cat([cache, new]) if len(cache) else new


def by_expert(x: Tensor, inputs: int, routes: Tensor, multiply: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`through_experts` with one gather, since the gradient of each is as large as all of `x`."""
    ids, rows = split_routes(routes)[0].flatten(), x.reshape(-1, inputs)
    order = ids.argsort(stable=True)
    runs = rows.index_select(0, order // (len(ids) // len(rows))).split(ids.bincount().tolist())
    products = torch.cat([multiply(expert, run) for expert, run in enumerate(runs) if len(run)])
    return products.index_select(0, order.argsort()).reshape(len(x), -1)


def _expert_linear(x: Tensor, matrix: Tensor, routes: Tensor, experts: int, count: int) -> Tensor:
    if callable(matrix):
        return matrix(x, routes)
    parts = matrix.chunk(experts)
    return by_expert(x, matrix.shape[1], routes, lambda expert, rows: functional.linear(rows, parts[expert]))


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, *others: Tensor, scale: float, cap: float, **mask: int
) -> Tensor:
    """`others` are the mask's three inputs, and then any sinks."""
    allowed, by_head = attention_mask(*others[:3], **mask), queries.unflatten(1, (-1, keys.shape[2]))
    group = by_head.shape[1] // keys.shape[1]
    parts = by_head, keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    q, k, v = (x.transpose(0, 1)[None] for x in parts)
    sinks = [each[:, None, None].expand(*q.shape[:3], 1) for each in others[3:]]
    if cap:
        scores = softcap.reference(q @ k.mT * scale, cap).masked_fill(~allowed, -torch.inf)
        shares = torch.cat([scores, *sinks], -1).softmax(-1)[..., :-1] if sinks else scores.softmax(-1)
        mixed = shares.to(v.dtype) @ v
    elif sinks:
        mixed = _with_sinks(q, k, v, allowed, scale, sinks[0])
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, allowed, scale=scale)
    return mixed[0].transpose(0, 1).flatten(1)


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, allowed: Tensor, scale: float, sinks: Tensor) -> Tensor:
    """The sink is one more key, with no value. It alone reads a further channel of the queries, which has its score."""
    size = q.shape[-1]
    q = functional.pad(torch.cat([q, (sinks / scale).to(q.dtype)], -1), (0, _ALIGNMENT - 1))
    k, v = (functional.pad(x, (0, _ALIGNMENT, 0, 1)) for x in (k, v))
    k[..., -1, size] = 1
    allowed = functional.pad(allowed, (0, 1), value=True)
    return functional.scaled_dot_product_attention(q, k, v, allowed, scale=scale)[..., :size]


KERNELS: dict[str, Callable[..., Tensor]] = {
    "Embed": _embed,
    "MappedEmbed": _embed,
    "Linear": lambda x, matrix: matrix(x) if callable(matrix) else functional.linear(x, matrix),
    "Norm": _norm,
    "Silu": functional.silu,
    "Gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "CacheWrite": _cache_write,
    "Attention": _attention,
    "SinkAttention": _attention,
    "ExpertLinear": _expert_linear,
}
"""torch's fused kernels, which keep far less for the backward pass. Any other operation runs its reference."""
