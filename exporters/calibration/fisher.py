"""The diagonal of the Fisher information: how much an error in each output of a matrix moves the predictions."""

import torch

from edgekit.exporters.calibration.stages import (
    Batch,
    Network,
    Stage,
    Stream,
    advance_streams,
    first_batches,
    run_stage,
)
from edgekit.exporters.progress import Progress
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Call
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.operations.experts import expert_linear, split_routes

_TOKENS = 2048


def measure_fisher(network: Network, batches: list[Batch], progress: Progress) -> dict[str, Array]:
    """For each sublayer matrix, the KL divergence per unit of mean squared error in each of its outputs."""
    batches = first_batches(batches, _TOKENS)
    tokens, random = sum(len(batch.tokens) for batch in batches), torch.Generator().manual_seed(0)
    with progress("Measuring sensitivity", 3 * len(network.sublayers)) as advance, torch.enable_grad():
        entering = [network.values(batches, [network.embedding])]
        for stage in network.sublayers:
            entering.append(advance_streams(stage, network.load(stage), batches, entering[-1]))
            advance(1)
        gradients, weights = [], network.load(network.head)
        for batch, stream in zip(batches, entering.pop(), strict=True):
            logits = run_stage(network.head, weights, batch, stream.requires_grad_())[network.head.block.output]
            drawn = torch.multinomial(logits.detach().softmax(1).cpu(), 1, generator=random)[:, 0].to(logits.device)
            loss = torch.nn.functional.cross_entropy(logits, drawn, reduction="sum")
            gradients.append({network.head.block.input: torch.autograd.grad(loss, stream)[0]})
        found = {}
        for stage in reversed(network.sublayers):
            weights, totals = network.load(stage), [0] * len(stage.matmuls)
            for batch, stream, own in zip(batches, entering.pop(), gradients, strict=True):
                squares = _backward(stage, weights, batch, Stream.of(stream), own)
                totals = [total + each for total, each in zip(totals, squares, strict=True)]
            for name, total in zip(stage.block.matrices, totals, strict=True):
                found[name] = torch.nan_to_num(total / (2 * tokens), 0, 1e20).cpu().numpy()
            advance(2)
    return found


def _backward(
    stage: Stage, weights: dict[str, Tensor], batch: Batch, stream: Stream, gradients: dict[str, Tensor]
) -> list[Tensor]:
    """Moves `gradients` from the stage's outputs to its inputs, and returns each matmul's `_squares`."""
    read = {name for call in stage.graph.calls for name in call.inputs}
    residual = stream.residual.detach().requires_grad_()
    borrowed = {name: value.detach().requires_grad_() for name, value in stream.lent.items() if name in read}
    values = run_stage(stage, weights, batch, Stream(residual, stream.lent | borrowed))
    inputs = {stage.block.input: residual} | borrowed
    outputs = {stage.block.output: Stream.of(values[stage.block.output]).residual}
    outputs |= {name: values[name] for name in stage.lends}
    wanted = [*inputs.values(), *(values[call.output] for call in stage.matmuls)]
    slopes = torch.autograd.grad([*outputs.values()], wanted, [gradients.pop(name) for name in outputs])
    for name, slope in zip(inputs, slopes, strict=False):
        gradients[name] = gradients.get(name, 0) + slope
    return [_squares(call, slope, values) for call, slope in zip(stage.matmuls, slopes[len(inputs) :], strict=True)]


def _squares(matmul: Call, slope: Tensor, values: dict[str, Tensor]) -> Tensor:
    """For each row of the matrix, the sum of its output's squared gradients. An expert has only its own tokens'."""
    if matmul.function != expert_linear.name:
        return slope.square().sum(0)
    ids = split_routes(values[matmul.inputs[2]].detach())[0].flatten()
    slots = slope.square().reshape(len(ids), -1)
    return slots.new_zeros(matmul.attributes["experts"], slots.shape[1]).index_add_(0, ids, slots).flatten()
