"""The default mix of widths: the bytes that a head in two stages saves go to the matrices that matter most."""

import heapq
import math
from dataclasses import replace

from edgekit.exporters.calibration.matmul_groups import matmul_groups
from edgekit.exporters.model import Model
from edgekit.runtimes.ir.blocks import Block
from edgekit.runtimes.ir.elements import INT4, INT5, INT6
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET

_MIXER, _MLP = (0.24, 0.08), (0.36, 0.32)
"""The share of a layer's KL divergence that comes from a block's readers and from its writer, whatever their sizes."""
_LAST_MLP, _EARLY_MLP_WRITER, _EARLY_SHARE = 4.0, 3.0, 1 / 8
"""Factors on those. An early writer makes the huge activations of attention sinks, and the last MLP undoes them."""
_DECLINE = 0.25
"""From the first layer to the last."""
_WIDER = {INT4: INT5, INT5: INT6}
_LEFT_BY_A_BIT = 0.25


def with_wider_matrices(model: Model, formats: dict[str, WeightFormat], spare_bytes: float) -> dict[str, WeightFormat]:
    """Adds a bit at a time where a byte saves the most. A block's readers keep one format, so that they stay fused.

    Routed experts cost all their bytes, since a tree or a batch may read them all, and memory must hold them.
    """
    formats, waiting = dict(formats), list[tuple[float, list[str], float]]()
    for block in model.sublayers:
        for matrices, harm in _harms(model, block):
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


def _harms(model: Model, block: Block) -> list[tuple[tuple[str, ...], float]]:
    """Each group of the block's matrices, with its harm. A shared expert and the routed ones halve an MLP's."""
    is_mlp, depth = block.kind in ("mlp", "experts"), block.layer / model.head.layer
    (readers, writer), factor = _MLP if is_mlp else _MIXER, 1 - _DECLINE * depth
    if is_mlp:
        factor *= _LAST_MLP if block.layer == model.head.layer - 1 else 1
        writer *= _EARLY_MLP_WRITER if depth < _EARLY_SHARE else 1
    if block.kind != "experts":
        return [(block.readers, readers * factor), ((block.writer,), writer * factor)]
    groups = matmul_groups(model.graphs[TARGET].calls_of(block))
    factor /= 2 if any(group.is_inner and not group.experts for group in groups) else 1
    return [(group.matrices, (writer if group.is_inner else readers) * factor) for group in groups]
