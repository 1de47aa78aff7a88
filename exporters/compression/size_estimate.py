"""What can be known of a variant without running the model: its shapes, its formats and its least size."""

import math
from collections import Counter
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from edgekit.errors import InputError
from edgekit.exporters.calibration.stages import Network
from edgekit.exporters.model import Model
from edgekit.exporters.pruning import flap, layer_removal
from edgekit.exporters.pruning.expert_removal import choose_experts, without_experts
from edgekit.exporters.quantization.mixed_precision import candidate_formats
from edgekit.exporters.quantization.precision import choose_formats, gate_matrices
from edgekit.exporters.variant import Variant
from edgekit.exporters.writers.weights import stored_bytes
from edgekit.runtimes.bundle.manifest import SPARSE
from edgekit.runtimes.ir.elements import FP32
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET

Formats: TypeAlias = dict[str, list[WeightFormat]]

_KERNEL_CHUNK = 64


def channel_multiple(variant: Variant) -> int:
    return max(_KERNEL_CHUNK, variant.precision.group_size or 0)


def rough_shape(model: Model, variant: Variant) -> Model:
    """A model of about the pruned one's size. It refuses impossible pruning before any long work."""
    pruning = variant.pruning
    if pruning.experts:
        model = without_experts(model, choose_experts(model, pruning.experts))
    if pruning.depth:
        sizes, dropped = Counter[int](), list[int]()
        for block in model.sublayers:
            sizes[block.layer] += sum(math.prod(model.weights[name].shape) for name in block.matrices)
        for _ in range(layer_removal.count_dropped(model, pruning.depth)):  # the smallest, to err on the large side
            dropped.append(min(layer_removal.droppable(model, dropped), key=sizes.__getitem__))
        model = layer_removal.without_layers(model, sorted(dropped))
    if pruning.width:
        network = Network(model, "cpu")
        equal = {block.writer: np.ones(model.weights[block.writer].shape[1]) for block in model.sublayers}
        kept = flap.choose_units(network, pruning.width, channel_multiple(variant), equal)
        model = flap.prune_model(network, kept)
    for name in (name for block in model.sublayers for name in block.matrices):
        if pruning.sparse and (inputs := model.weights[name].shape[1]) % 4:
            raise InputError(f"{SPARSE} needs inputs in fours, and {name} has {inputs}.")
    return model


def formats_of(model: Model, variant: Variant) -> Formats:
    """The formats that each matrix may take, smallest first."""
    if variant.max_size is None:
        return {name: [format] for name, format in choose_formats(model, variant.precision).items()}
    matrices = {name: weight for name, weight in model.weights.items() if len(weight.shape) > 1}
    needs = variant.precision.for_tensorrt, variant.pruning.sparse
    formats = {name: candidate_formats(weight.shape[1], *needs) for name, weight in matrices.items()}
    formats |= {name: formats[name][-1:] for name in gate_matrices(model.graphs[TARGET])}
    formats |= {name: [WeightFormat(variant.precision.routers)] for name in model.graphs[TARGET].router_matrices}
    if variant.precision.head_quant:
        head = model.head.writer
        formats[head] = [choose_formats(replace(model, weights={head: matrices[head]}), variant.precision)[head]]
    return formats


def parameter_counts(model: Model) -> dict[str, int]:
    return {name: math.prod(weight.shape) for name, weight in model.weights.items()}


def least_bytes(counts: dict[str, int], formats: Formats) -> int:
    """The weights' size, each in its smallest format. Those without formats are fp32."""
    return sum(stored_bytes(count, formats.get(name, [WeightFormat(FP32)])[0]) for name, count in counts.items())
