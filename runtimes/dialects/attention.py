"""Attention over a KV cache of fixed size, in each of the forms that runtimes take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects.interface import LAST, NEW, SPAN, START, UPDATED, CacheForm, Interface, Mask
from edgekit.runtimes.dialects.network import TO_THE_END, Network
from edgekit.runtimes.ir.cache_kinds import Cache
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Call


@dataclass
class NewRows:
    net: Network
    cache: Cache
    flat: Value

    @cached_property
    def by_head(self) -> Value:
        return _by_head(self.net, self.flat, self.cache.heads, self.cache.head_size)


class Layer(NamedTuple):
    queries: Value
    heads: int
    keys: NewRows
    values: NewRows
    mask: Mask
    scale: float
    cap: float
    sinks: Array | None


def _appended(net: Network, interface: Interface, layer: Layer) -> Value:
    """Attention in primitive operators. Cached and new rows are scored apart, as a Concat would copy the cache."""
    shared, size, dtype = layer.keys.cache.heads, layer.keys.cache.head_size, interface.dtype
    old_mask, new_mask = net.inputs[layer.mask.name], net.inputs[layer.mask.name + NEW]
    span, old_keys, old_values = _cached(net, interface, layer.mask, layer.keys.cache, layer.values.cache)
    queries = _grouped_queries(net, layer.queries, layer.heads, layer.keys.cache, layer.scale)
    parts = []
    for keys, mask in ((old_keys, old_mask), (layer.keys.by_head, new_mask)):
        scores = net.op("MatMul", queries, net.op("Transpose", keys, perm=[0, 1, 3, 2]))
        by_head = net.reshape(net.cast(scores, "float32"), 1, layer.heads, -1, 0)
        capped = net.softcap(by_head, layer.cap) if layer.cap else by_head
        parts.append(net.op("Add", capped, net.cast(mask, "float32")))
    if layer.sinks is not None:  # one more column, which gets its rows from the mask
        blank = net.op("Mul", net.cast(net.slice(new_mask, 3, 0, 1), "float32"), net.constant(np.zeros((), "float32")))
        parts.append(net.op("Add", blank, net.constant(layer.sinks.reshape(1, -1, 1, 1))))
    weights = net.cast(net.op("Softmax", net.op("Concat", *parts, axis=3), axis=3), dtype)
    weights = net.reshape(weights, 1, shared, -1, 0)
    from_old = net.op("MatMul", net.slice(weights, 3, 0, span), old_values)
    end = TO_THE_END if layer.sinks is None else -1
    from_new = net.op("MatMul", net.slice(weights, 3, span, end), layer.values.by_head)
    return _by_row(net, net.reshape(net.op("Add", from_old, from_new), 1, layer.heads, -1, size), layer.heads * size)


def crossing(net: Network, interface: Interface, queries: Value, heads: int, attention: Call) -> Value:
    """CrossAttention, which has no new rows."""
    caches, mask = interface.caches_of(attention), interface.mask_of(attention)
    (_, keys, values), size = _cached(net, interface, mask, *caches), caches[0].head_size
    grouped = _grouped_queries(net, queries, heads, caches[0], attention.attributes["scale"])
    scores = net.cast(net.op("MatMul", grouped, net.op("Transpose", keys, perm=[0, 1, 3, 2])), "float32")
    masked = net.op("Add", net.reshape(scores, 1, heads, -1, 0), net.cast(net.inputs[mask.name], "float32"))
    weights = net.reshape(net.cast(net.op("Softmax", masked, axis=3), interface.dtype), 1, caches[0].heads, -1, 0)
    return _by_row(net, net.reshape(net.op("MatMul", weights, values), 1, heads, -1, size), heads * size)


def _cached(
    net: Network, interface: Interface, mask: Mask, keys: Cache, values: Cache
) -> tuple[int | Value, Value, Value]:
    """The number of slots that the mask covers, and their keys and values."""
    if mask.ring_slots or not interface.has_span:
        return mask.ring_slots or interface.capacity, net.inputs[keys.name], net.inputs[values.name]
    span = _span_of(net, net.inputs[mask.name])
    return span, net.slice(net.inputs[keys.name], 2, 0, span), net.slice(net.inputs[values.name], 2, 0, span)


def _grouped_queries(net: Network, queries: Value, heads: int, keys: Cache, scale: float) -> Value:
    """The queries that share a key head become rows of one product, so that keys are read once."""
    scaled = net.op("Mul", net.cast(queries, "float32"), net.constant(np.array(scale, "float32")))
    by_head = _by_head(net, net.cast(scaled, keys.element.dtype), heads, keys.head_size)
    return net.reshape(by_head, 1, keys.heads, -1, keys.head_size)


def _scattered(net: Network, interface: Interface, layer: Layer) -> Value:
    mask, size, whole = net.inputs[layer.mask.name], layer.keys.cache.head_size, []
    for rows in (layer.keys, layer.values):
        name = rows.cache.name
        updated = net.op("TensorScatter", net.inputs[name], rows.by_head, net.inputs[START], axis=-2)
        net.add_output(name + UPDATED, updated, interface.caches[name])
        whole.append(net.slice(updated, 2, 0, _span_of(net, mask)))
    queries = _by_head(net, net.cast(layer.queries, interface.dtype), layer.heads, size)
    return _by_row(net, net.op("Attention", queries, *whole, mask, scale=layer.scale), layer.heads * size)


def _grouped(net: Network, interface: Interface, layer: Layer) -> Value:
    """GroupQueryAttention. RoPE is applied outside it, since some builds ignore the positions that it is given."""
    caches, size = (layer.keys.cache, layer.values.cache), layer.keys.cache.head_size
    inputs: list[Value | None] = [net.reshape(net.cast(layer.queries, interface.dtype), 1, -1, layer.heads * size)]
    inputs += [net.reshape(rows.flat, 1, -1, rows.cache.heads * size) for rows in (layer.keys, layer.values)]
    inputs += [net.inputs[name] for name in (caches[0].name, caches[1].name, LAST, SPAN)]
    if interface.masks or layer.sinks is not None:
        inputs += [None, None, None, net.inputs.get(layer.mask.name)]
    if layer.sinks is not None:
        inputs.append(net.constant(layer.sinks.astype(interface.dtype)))
    heads = {"num_heads": layer.heads, "kv_num_heads": caches[0].heads}
    mixed, *updated = net.ops("com.microsoft.GroupQueryAttention", inputs, 3, None, scale=layer.scale, **heads)
    for cache, value in zip(caches, updated, strict=True):
        net.add_output(cache.name + UPDATED, value, interface.caches[cache.name])
    return net.reshape(mixed, -1, layer.heads * size)


FORMS: dict[CacheForm, Callable[[Network, Interface, Layer], Value]] = {
    CacheForm.APPENDED: _appended,
    CacheForm.SCATTERED: _scattered,
    CacheForm.GROUPED: _grouped,
    CacheForm.GROUPED_CHAINS: _grouped,
}


def _span_of(net: Network, mask: Value) -> Value:
    return net.slice(net.op("Shape", mask, dtype="int64"), 0, 3, 4)


def _by_head(net: Network, x: Value, heads: int, size: int) -> Value:
    return net.op("Transpose", net.reshape(x, 1, -1, heads, size), perm=[0, 2, 1, 3])


def _by_row(net: Network, x: Value, width: int) -> Value:
    return net.reshape(net.op("Transpose", x, perm=[0, 2, 1, 3]), -1, width)
