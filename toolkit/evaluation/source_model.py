"""The float model that bundles are compared with. It runs in NumPy, so it shares no kernel with them."""

import logging
from collections import deque

import numpy as np

from edgekit.errors import NumericalError
from edgekit.exporters.numpy_graph import evaluate
from edgekit.exporters.source_model import Original
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, graph_inputs

log = logging.getLogger("edgekit")


class SourceModel:
    def __init__(self, bundles: list[Bundle], name: str | None, adapter: str | None = None) -> None:
        """`name` defaults to the hub revision that the bundles were exported from."""
        original = Original.of(bundles, name, adapter)
        self.name, self.tokenizer, self.vocabulary = original.source.name, original.tokenizer, original.vocabulary
        if original.quant_method:
            self.name += f" (itself {original.quant_method})"
            log.warning("The source is itself quantized. To see what that cost, name the float model with --source.")
        self._model = original.build()
        self.max_context = self._model.max_context

    def logits(self, tokens: list[int], first_row: int) -> Array:
        inputs = graph_inputs(0, tokens, list(range(-1, len(tokens) - 1)), list(range(first_row, len(tokens))))
        ((_, _, logits),) = deque(evaluate(self._model.graphs[TARGET], self._model.weights, inputs), maxlen=1)
        if not np.isfinite(logits).all():
            raise NumericalError(f"The logits of {self.name} are not finite, so nothing can be compared with them.")
        return logits
