"""The reference for a mixture's bundle, and a comparison that allows for another choice of experts at a near-tie."""

import numpy as np

from edgekit.exporters.model import Model
from edgekit.exporters.numpy_graph import evaluate
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import graph_inputs


def interpreted_logits(folder, tokens):
    bundle, rows = Bundle(folder), list(range(len(tokens)))
    inputs = graph_inputs(0, tokens, [row - 1 for row in rows], rows)
    return [output for _, _, output in evaluate(bundle.target, Model.of(bundle).weights, inputs)][-1]


def typical_error(actual, expected):
    """The relative error that three rows in four stay below. A misplaced expert or weight costs over 0.2."""
    return np.quantile(np.abs(actual - expected).max(axis=1) / np.abs(expected).max(axis=1), 0.75)
