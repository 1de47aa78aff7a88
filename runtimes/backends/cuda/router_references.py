"""The NumPy reference for the router's kernel."""

import numpy as np

from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.operations.experts import sigmoid_router, split_routes

_NEAR_TIE = 1e-5


def weights_by_expert(router: Instruction, inputs: list[Array], routes: Array) -> tuple[Array, Array]:
    """The expected routes and the kernel's, each as every expert's weight in every row."""
    assert router.call
    experts = np.arange(router.output.experts)

    def spread(routes: Array) -> Array:
        ids, weights = split_routes(routes)
        dense: Array = ((ids[..., None] == experts) * weights[..., None]).sum(axis=1)
        return dense

    if router.call.function == sigmoid_router.name:  # two sigmoids differ in their last bit, so the kernel wins ties
        inputs = [inputs[0], inputs[1] + _NEAR_TIE * (spread(routes) != 0), inputs[2]]
    return spread(router.call.operation.reference(*inputs, **router.call.attributes)), spread(routes)
