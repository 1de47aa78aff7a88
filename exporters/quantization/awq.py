"""AWQ (Lin et al., 2023): scales up the weights of large activations, so that they lose less to quantization."""

import torch

from edgekit.exporters.calibration.expert_hessians import GroupHessians
from edgekit.exporters.calibration.hessians import Hessians
from edgekit.exporters.calibration.stages import Stage, bias_of
from edgekit.runtimes.ir.operations.definition import Tensor

_LARGEST_FACTOR = 16.0
"""A bound on the scales, since a GPU holds activations in fp16, and so does the KV cache."""
_EXPONENT = 0.125
"""Half of the optimum for the calibration data. All of it neglects inputs that are rare there, and does worse."""
_MOST_GROWTH = 2.0
"""Of the inner values of an MLP whose output is normalised. As in Gemma, those can be near fp16's limit."""


def apply_awq(stage: Stage, weights: dict[str, Tensor], hessians: Hessians) -> None:
    """Scales a sublayer in place. The inverse scales fold into what makes each input, so it computes the same."""
    if stage.block.norm:
        _scale_readers(stage, weights, hessians)
    if (factors := _fold_before_writer(stage, weights, hessians)) is not None:
        weights[stage.block.writer] *= factors
        hessians.written.div_(factors).div_(factors[:, None])


def scale_inner_channels(stage: Stage, weights: dict[str, Tensor], hessians: GroupHessians) -> None:
    """AWQ within one expert, shared or routed, in place. Its input stays as it is, since the router reads that too."""
    makers = {call.output: call for call in stage.graph.calls}
    for product in stage.matmuls:
        writer, activation = product.inputs[1], makers[product.inputs[0]]
        if (writer,) not in hessians or activation.function not in ("Multiply", "SquaredRelu"):
            continue
        up = makers[activation.inputs[-1]]
        carrier = (makers[up.inputs[0]] if up.function == "Add" else up).inputs[1]
        factors = _within_headroom(stage, _factors(hessians[writer,].diagonal(), _column_powers([weights[writer]])))
        _divide_rows(weights, carrier, factors.sqrt() if activation.function == "SquaredRelu" else factors)
        weights[writer] *= factors
        hessians[writer,].div_(factors).div_(factors[:, None])


def _scale_readers(stage: Stage, weights: dict[str, Tensor], hessians: Hessians) -> None:
    factors = _factors(hessians.read.diagonal(), _column_powers([weights[name] for name in stage.block.readers]))
    weights[stage.block.norm] /= factors
    for name in stage.block.readers:
        weights[name] *= factors
    hessians.read.div_(factors).div_(factors[:, None])


def _fold_before_writer(stage: Stage, weights: dict[str, Tensor], hessians: Hessians) -> Tensor | None:
    """Divides the writer's inputs by their scales, and returns those. None if no weight can do that exactly."""
    product, carrier = stage.matmuls[-1], stage.block.readers[-1]
    maker = next(call for call in stage.graph.calls if call.output == product.inputs[0])
    powers = hessians.written.diagonal(), _column_powers([weights[stage.block.writer]])
    if maker.function == "Multiply" and maker.inputs[1] in weights:  # as the weight of Mamba-2's last norm
        weights[maker.inputs[1]] /= (factors := _factors(*powers))
        return factors
    is_squared = maker.function == "SquaredRelu" and stage.block.readers == (carrier,)
    if not stage.block.is_linear and not is_squared:
        return None
    head_size = stage.keys.head_size if stage.keys else 1
    shape = len(weights[carrier]) // head_size, -1, head_size  # several heads can read each row of the values
    shared = _factors(*(power.reshape(shape).mean(1, keepdim=True) for power in powers))
    shared = _within_headroom(stage, shared) if stage.block.kind == "mlp" else shared
    _divide_rows(weights, carrier, shared.sqrt().flatten() if is_squared else shared.flatten())
    return shared.expand_as(powers[1].reshape(shape)).flatten()


def _within_headroom(stage: Stage, factors: Tensor) -> Tensor:
    has_output_norm = sum(call.function == "Norm" for call in stage.graph.calls) > 1
    return factors.clamp(min=1 / _MOST_GROWTH) if has_output_norm else factors


def _divide_rows(weights: dict[str, Tensor], matrix: str, divisors: Tensor) -> None:
    weights[matrix] /= divisors[:, None]
    if bias_of(matrix) in weights:
        weights[bias_of(matrix)] /= divisors


def _column_powers(matrices: list[Tensor]) -> Tensor:
    """Each column's sum of squares, with rows normalised, since each has quantization scales of its own."""
    total = 0
    for matrix in matrices:
        squares = matrix.square()
        total += (1 / squares.mean(1).clamp(min=1e-20)) @ squares
    return total


def _factors(input_powers: Tensor, weight_powers: Tensor) -> Tensor:
    """AWQ's scales s. A group's error goes as sum(w^2 s^2) * sum(x^2 / s^2), which is least at s^4 = x^2 / w^2."""
    logs = _EXPONENT * (input_powers.log() - weight_powers.clamp(min=1e-20).log())
    return torch.exp(logs - logs.median()).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
