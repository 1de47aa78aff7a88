"""ONNX Runtime's operators for a whole mixture of experts: QMoE, and MoE for floats."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects.forms import Form
from edgekit.runtimes.dialects.interface import Port
from edgekit.runtimes.dialects.mixtures import Activation, ExpertKernel
from edgekit.runtimes.dialects.network import Network
from edgekit.runtimes.dialects.routes import Routes
from edgekit.runtimes.dialects.widening import group_scales, whole_numbers
from edgekit.runtimes.ir.elements import INT4, Array, Element
from edgekit.runtimes.ir.operations import experts, rowwise
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

_LEAST_SHARE = 1e-30
_TRIAL_EXPERTS, _TRIAL_COUNT, _TRIAL_WIDTH = 4, 2, 256


class Stack(NamedTuple):
    """One projection of all experts."""

    matrix: Weight
    bias: Array | None


def fused_experts(
    x: Value, routes: Routes, name: str, stacks: Sequence[Stack], kernel: ExpertKernel, dtype: str
) -> Value:
    """The weighted sum of the experts' outputs, in fp32. `stacks` are any gate, then up, and then down.

    The CUDA kernel ignores `router_weights`, and always takes a softmax and the best of it. So it gets the
    logarithms of the router's shares, from which it finds the same experts and shares again.
    """
    net, form, activation = routes.net, kernel.form, kernel.activation
    least = net.constant(np.array(_LEAST_SHARE, "float32"))
    total = net.op("Max", net.op("ReduceSum", routes.weights_by_expert, net.integers(1)), least)
    logits = net.op("Log", net.op("Max", net.op("Div", routes.weights_by_expert, total), least))
    first, second = (
        _operands(routes, f"{name}.{part}", own, kernel, dtype)
        for part, own in (("fc1", stacks[:-1]), ("fc2", stacks[-1:]))
    )
    settings: dict[str, Any] = {"k": routes.count, "normalize_routing_weights": 1, "activation_type": activation.name}
    if stacks[2:]:
        settings["swiglu_fusion"] = 1
    if activation.limit < math.inf:
        settings |= {"activation_alpha": activation.alpha, "activation_beta": 1.0, "swiglu_limit": activation.limit}
    if form.element.is_coded:
        settings |= {"expert_weight_bits": form.element.bits, "block_size": form.group_size, "weights_prepacked": 0}
        zeros = [None, None, None, first.zeros, second.zeros] if form.has_zero_points else []
        operator, operands = "QMoE", [*first[:3], *second[:3], *zeros]
    else:
        operator, operands = "MoE", [first.weights, first.bias, second.weights, second.bias]
    y = net.op(f"com.microsoft.{operator}", net.cast(x, dtype), net.cast(logits, dtype), *operands, **settings)
    return net.op("Mul", net.cast(y, "float32"), total)


class _Operands(NamedTuple):
    weights: Value
    scales: Value | None
    bias: Value | None
    zeros: Value | None


def _operands(routes: Routes, name: str, stacks: Sequence[Stack], kernel: ExpertKernel, dtype: str) -> _Operands:
    """The stacks' rows take turns. They are written an expert at a time."""
    net, form, (height, inputs) = routes.net, kernel.form, stacks[0].matrix.shape
    step = height // routes.experts

    def stored(part: str, dtype: str, width: int, values: Callable[[Any], Array]) -> Value:
        def blocks() -> Iterator[Array]:
            for start in range(0, height, step):
                own = [values(stack.matrix[start : start + step]).reshape(step, width) for stack in stacks]
                yield np.stack(own, axis=1).astype(dtype, copy=False)

        return net.stored(f"{name}.{part}", dtype, (routes.experts, len(stacks) * step, width), blocks())

    def by_group(matrix: QuantizedMatrix, values: Array) -> Array:
        return values.repeat(matrix.group_size // form.group_size, axis=1)

    def zeros(matrix: QuantizedMatrix) -> Array:
        return INT4.pack((INT4.middle - by_group(matrix, matrix.shifts())).astype(np.uint8))

    bias = None
    if kernel.has_bias:
        vectors = [np.zeros(height) if stack.bias is None else stack.bias for stack in stacks]
        table = np.stack(vectors, axis=1).reshape(routes.experts, -1).astype(dtype)
        bias = net.stored(f"{name}.bias", dtype, table.shape, [table])
    if not form.element.is_coded:
        return _Operands(stored("weights", dtype, inputs, as_floats), None, bias, None)
    groups = inputs // form.group_size
    return _Operands(
        stored("codes", "uint8", inputs * form.element.bits // 8, lambda matrix: _codes(matrix, form.element)),
        stored("scales", dtype, groups, lambda matrix: by_group(matrix, group_scales(matrix))),
        bias,
        stored("zeros", "uint8", -(-groups // 2), zeros) if form.has_zero_points else None,
    )


def _codes(matrix: QuantizedMatrix, element: Element) -> Array:
    if matrix.element is element:
        return matrix.codes
    numbers = whole_numbers(matrix) + matrix.shifts().astype(np.int8)[..., None]
    return element.pack(numbers.view(np.uint8) + np.uint8(element.middle))


def trial(kernel: ExpertKernel, dtype: str, opsets: dict[str, int]) -> tuple[bytes, dict[str, Array], Array]:
    """A small model with the output `y`, its inputs, and what it must give. It tests whether a build has the kernel."""
    random, sizes = np.random.default_rng(0), {"experts": _TRIAL_EXPERTS, "count": _TRIAL_COUNT}
    stacks = [_random_stack(random, kernel) for _ in range(2 if kernel.activation.name == "relu2" else 3)]
    x = random.standard_normal((_TRIAL_EXPERTS, _TRIAL_WIDTH), np.float32)
    logits, gains = x[:, :_TRIAL_EXPERTS], np.ones(_TRIAL_EXPERTS)
    routes = experts.softmax_router.reference(logits, gains, _TRIAL_COUNT, 0, 0.0)
    x = x * (kernel.activation.limit if kernel.activation.limit < math.inf else 1)  # so that a clamp shows

    def project(x: Array, stack: Stack) -> Array:
        y: Array = experts.expert_linear.reference(x, as_floats(stack.matrix), routes, **sizes)
        return y if stack.bias is None else y + experts.expert_bias.reference(routes, stack.bias, _TRIAL_EXPERTS)

    inner = _activated(kernel.activation, *(project(x, stack) for stack in stacks[:-1]))
    expected = experts.expert_sum.reference(project(inner, stacks[-1]), routes, _TRIAL_COUNT)
    inputs = {"x": x, "routes": routes}
    net = Network({name: Port("float32", array.shape) for name, array in inputs.items()}, None, opsets)
    y = fused_experts(net.inputs["x"], Routes(net, net.inputs["routes"], **sizes), "trial", stacks, kernel, dtype)
    net.add_output("y", y, Port("float32", x.shape))
    return net.serialize("experts"), inputs, expected


def _activated(activation: Activation, *inputs: Array) -> Any:
    if activation.limit < math.inf:
        return experts.clamped_swiglu.reference(*inputs, activation.alpha, activation.limit)
    operation = {"swiglu": rowwise.silu, "geglu": rowwise.gelu, "relu2": rowwise.squared_relu}[activation.name]
    return math.prod(inputs[1:], start=operation.reference(inputs[0]))


def _random_stack(random: np.random.Generator, kernel: ExpertKernel) -> Stack:
    height = _TRIAL_EXPERTS * _TRIAL_WIDTH
    bias = random.standard_normal(height, np.float32) if kernel.has_bias else None
    return Stack(_random_matrix(random, kernel.form, height), bias)


def _random_matrix(random: np.random.Generator, form: Form, height: int) -> Weight:
    """Its products are about as large as their inputs."""
    size = _TRIAL_WIDTH**-0.5
    if not form.element.is_coded:
        return random.normal(0, size, (height, _TRIAL_WIDTH))
    groups = _TRIAL_WIDTH // form.group_size
    codes = random.integers(256, size=(height, groups, form.group_size * form.element.bits // 8), dtype=np.uint8)
    scales = (2 * size / form.element.middle * random.standard_normal((height, groups))).astype(np.float16)
    zeros = random.integers(256, size=(height, groups // 2), dtype=np.uint8) if form.has_zero_points else None
    return QuantizedMatrix(codes, scales, form.element, zeros)
