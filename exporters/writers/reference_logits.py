"""The logits that backends are checked against. No backend takes part, so none is compared with itself."""

import math
from collections.abc import Callable

import numpy as np

from edgekit.errors import NumericalError
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.numpy_graph import evaluate
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import graph_inputs
from edgekit.runtimes.validation.reference_logits import PROBE_PARENTS, log_softmax

PROBE_TEXT = "The river rises in the hills, and it reaches the sea after three days. In 1887, a bridge was built there."


def make_reference(bundle: Bundle, text_tokens: list[int], advance: Callable[[float], None]) -> dict[str, Array]:
    """Computes the logits in NumPy. Calls `advance` with the number of weights in each matrix that is done."""
    rows = list(range(len(PROBE_PARENTS)))
    tokens = np.resize(np.array(text_tokens, np.int32), len(rows))
    weights = {name: LazyWeight.of(weight) for name, weight in bundle.weights.items()}
    named = {*weights, *(cache.name for cache in bundle.target.caches)}
    place = None
    for call, _, output in evaluate(bundle.target, weights, graph_inputs(0, tokens.tolist(), PROBE_PARENTS, rows)):
        place = next((name for name in call.inputs if name in named), place)
        if not np.isfinite(output).all():
            raise NumericalError(
                f"The exported model's values are not finite at {place}. They may overflow fp16: try `--quant fp32`."
            )
        if call.operation.cost.multiplies_matrix:
            bundle.weight_file.release_pages()
            advance(math.prod(weights[call.inputs[1]].shape))
    return as_reference(tokens, output)


def as_reference(tokens: Array, logits: Array) -> dict[str, Array]:
    return {"tokens": tokens, "log_probabilities": np.maximum(log_softmax(logits), -1000).astype(np.float16, "C")}
