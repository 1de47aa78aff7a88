"""The default mix of widths: the bytes that a head in two stages saves go to the matrices that matter most."""

import heapq
import math
from dataclasses import replace

from edgekit.exporters.model import Model
from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.elements import INT4, INT5, INT6
from edgekit.runtimes.ir.formats import WeightFormat

_MIXER, _MLP = (0.24, 0.08), (0.36, 0.32)
"""The share of a layer's KL divergence that comes from a block's readers and from its writer, whatever their sizes."""
_LAST_MLP, _EARLY_MLP_WRITER, _EARLY_SHARE = 4.0, 3.0, 1 / 8
"""Factors on those. An early writer makes the huge activations of attention sinks, and the last MLP undoes them."""
_DECLINE = 0.25
"""From the first layer to the last."""
_WIDER = {INT4: INT5, INT5: INT6}
_LEFT_BY_A_BIT = 0.25


def with_wider_matrices(model: Model, formats: dict[str, WeightFormat], spare_bytes: float) -> dict[str, WeightFormat]:
    """Adds a bit at a time where a byte saves the most. A block's readers keep one format, so that they stay fused."""
    formats, waiting = dict(formats), list[tuple[float, list[str], float]]()
    for block in model.sublayers:
        for matrices, harm in zip((block.readers, [block.writer]), _harms(model, block), strict=True):
            if names := [name for name in matrices if name in formats and formats[name].element is INT4]:
                cost = sum(math.prod(model.weights[name].shape) for name in names) / 8
                heapq.heappush(waiting, (-harm / cost, names, cost))
    while waiting:
        priority, names, cost = heapq.heappop(waiting)
        if cost <= spare_bytes and (wider := _WIDER.get(formats[names[0]].element)):
            spare_bytes -= cost
            formats |= {name: replace(formats[name], element=wider) for name in names}
            heapq.heappush(waiting, (priority * _LEFT_BY_A_BIT, names, cost))
    return formats


def _harms(model: Model, block: Block) -> tuple[float, float]:
    (readers, writer), depth = _MLP if block.kind == "mlp" else _MIXER, block.layer / model.head.layer
    factor = 1 - _DECLINE * depth
    if block.kind == "mlp":
        factor *= _LAST_MLP if block.layer == model.head.layer - 1 else 1
        writer *= _EARLY_MLP_WRITER if depth < _EARLY_SHARE else 1
    return readers * factor, writer * factor
