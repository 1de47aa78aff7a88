"""Interprets a graph in torch, so that what is calibrated or trained is the very network that a backend will run."""

from collections.abc import Callable, Mapping

import torch
from torch.nn import functional

from edgekit.exporters.model import LazyWeight
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.ir.interpreter import interpret
from edgekit.runtimes.ir.operations.attention import attention_mask
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.operations.rowwise import softcap


def run_graph(graph: Graph, weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs a graph, and returns every value by name. A cache's name gives any rows that came in, and then the new.

    In place of a matrix, `weights` may hold the function that multiplies by it, and of a table, a LazyWeight.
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


def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, *tree: Tensor, scale: float, cap: float, **mask: int
) -> Tensor:
    allowed, by_head = attention_mask(*tree, **mask), queries.unflatten(1, (-1, keys.shape[2]))
    group = by_head.shape[1] // keys.shape[1]
    parts = by_head, keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    q, k, v = (x.transpose(0, 1)[None] for x in parts)
    if cap:
        scores = softcap.reference(q @ k.mT * scale, cap)
        mixed = scores.masked_fill(~allowed, -torch.inf).softmax(-1).to(v.dtype) @ v
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, allowed, scale=scale)
    return mixed[0].transpose(0, 1).flatten(1)


KERNELS: dict[str, Callable[..., Tensor]] = {
    "Embed": _embed,
    "MappedEmbed": _embed,
    "Linear": lambda x, matrix: matrix(x) if callable(matrix) else functional.linear(x, matrix),
    "Norm": _norm,
    "Silu": functional.silu,
    "Gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "CacheWrite": _cache_write,
    "Attention": _attention,
}
"""torch's fused kernels, which keep far less for the backward pass. Any other operation runs its reference."""
