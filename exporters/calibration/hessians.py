"""The Hessians of the float model's matrices, from calibration data. All variants share this one measurement."""

from dataclasses import dataclass

import numpy as np
import torch

from edgekit.errors import NumericalError
from edgekit.exporters.calibration.imatrix import input_importance
from edgekit.exporters.calibration.stages import Batch, Network, Stage, Stream, advance_streams, run_stage
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.progress import Progress
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.operations.definition import Tensor

_STREAMS, _HEAD, _INPUT = "streams", "head", "input"
_BLOCK = 512
_DIAGONAL_FLOOR = 1e-4
"""A share of the diagonal's median. Dead inputs get this much, so that their weights stay near their values."""
_LEAST_SHRINKAGE, _SHRINKAGE_FOR_FEW_TOKENS = 0.1, 0.1


@dataclass
class Hessians:
    """One sublayer's Hessians. The writer's weights each token by how much the next norm magnifies its error."""

    read: Tensor
    """The mean of x x^T over the readers' input: half the Hessian of their squared error."""
    written: Tensor
    """The same over the writer's input, whose mean is `mean`."""
    mean: Tensor
    trust: float
    """Off-diagonal entries are multiplied by this, since their estimates are noisy. That also cures singularity."""

    @classmethod
    def load(cls, store: Store, stage: Stage, device: object) -> "Hessians":
        found = {name: torch.from_numpy(array).to(device) for name, array in store.read(stage.name).items()}
        trust = trust_in(len(found["mean"]), int(found["tokens"]))
        read, written = (regularized(_unpack_upper(found.pop(name)), trust) for name in ("read", "written"))
        return cls(read, written, found["mean"], trust)

    def covariance(self) -> Tensor:
        """The covariance of the writer's input."""
        powers = self.written.diagonal()
        covariance = torch.addr(self.written, self.mean, self.mean, alpha=-self.trust)
        covariance.diagonal().copy_(torch.maximum(powers - self.mean.square(), _DIAGONAL_FLOOR * powers))
        return covariance


def fluctuation(store: Store, stage: Stage) -> Array:
    """FLAP's metric: the variance of the writer's input. It is unweighted, so attention sinks' channels stand out."""
    return store.read_rows(stage.name, "fluctuation")


def mixture_inputs(store: Store, stage: Stage) -> Array:
    """The residual stream that enters a mixture of experts, which is kept in place of its many Hessians."""
    return store.read(stage.name)[_INPUT]


def head_importance(store: Store) -> Array:
    return store.read(_HEAD)["importance"]


def measure_hessians(network: Network, batches: list[Batch], store: Store, progress: Progress) -> None:
    stages = network.sublayers
    if _HEAD in store and all(stage.name in store for stage in stages):
        return
    done, streams = _saved_streams(network, store) or (0, network.values(batches, [network.embedding]))
    with progress("Measuring activations", len(stages)) as advance:
        advance(done)
        for stage in stages[done:]:
            measure = _record_inputs if stage.block.kind == "experts" else _measure
            store.write(stage.name, measure(stage, network.load(stage), batches, streams))
            _save_streams(list(map(Stream.of, streams)), done := done + 1, store)
            advance(1)
    norm = network.tensor(network.model.weights[network.head.block.norm].whole())
    shares = [input_importance((stream * norm).cpu().numpy()) for stream in streams]
    store.write(_HEAD, {"importance": np.mean(shares, axis=0)})
    for name in (_STREAMS, *(name for stage in network.stages for name in stage.lends)):
        store.remove(name)


def _save_streams(streams: list[Stream], done: int, store: Store) -> None:
    """A lent value never changes, and can be far wider than the residual stream, so it is saved only once."""

    def by_batch(tensors: list[Tensor]) -> dict[str, Array]:
        return {str(index): tensor.cpu().numpy() for index, tensor in enumerate(tensors)}

    for name in (name for name in streams[0].lent if name not in store):
        store.write(name, by_batch([stream.lent[name] for stream in streams]))
    store.write(_STREAMS, by_batch([stream.residual for stream in streams]) | {"done": np.array([done])})


def _saved_streams(network: Network, store: Store) -> tuple[int, list[Tensor]] | None:
    """How many sublayers an earlier run has measured, and each batch's stream after them."""
    if not (saved := store.read(_STREAMS)):
        return None
    stages = network.sublayers[: int(saved.pop("done")[0])]
    if not all(name in store for name in (*(stage.name for stage in stages), *stages[-1].carries)):
        return None
    lent, streams = {name: store.read(name) for name in stages[-1].carries}, []
    for batch in map(str, range(len(saved))):
        residual = network.tensor(saved.pop(batch))
        own = {name: network.tensor(each.pop(batch)) for name, each in lent.items()}
        streams.append(Stream(residual, own) if own else residual)
    return len(stages), streams


def _measure(stage: Stage, weights: dict[str, Tensor], batches: list[Batch], streams: list[Tensor]) -> dict[str, Array]:
    """Accumulates one sublayer's statistics, and replaces each of `streams` with the sublayer's output."""
    hidden, width = weights[stage.block.writer].shape
    zeros = weights[stage.block.writer].new_zeros
    read, written, weighted_sum, sums = zeros(hidden, hidden), zeros(width, width), zeros(width), zeros(2, width)
    tokens, total = sum(len(batch.tokens) for batch in batches), 0.0
    for index, batch in enumerate(batches):
        values = run_stage(stage, weights, batch, streams[index])
        streams[index], x = values[stage.block.output], values[stage.matmuls[-1].inputs[0]]
        counts = magnification(Stream.of(streams[index]).residual)
        _add_upper_half(read, values[stage.matmuls[0].inputs[0]])
        _add_upper_half(written, x * counts.sqrt()[:, None])
        weighted_sum += counts @ x
        sums += torch.stack([x.sum(0), x.square().sum(0)]) / tokens
        total += counts.sum().item()
    total = total or 1.0
    results = {"read": _pack_upper(read) / tokens, "written": _pack_upper(written) / total}
    results["mean"] = weighted_sum / total
    results["fluctuation"] = (sums[1] - sums[0].square()).clamp(min=0)
    _check_finite(stage, [*results.values(), *streams])
    return {name: result.cpu().numpy() for name, result in results.items()} | {"tokens": np.array([tokens])}


def _record_inputs(
    stage: Stage, weights: dict[str, Tensor], batches: list[Batch], streams: list[Tensor]
) -> dict[str, Array]:
    """`_measure` for a mixture of experts."""
    entering = torch.cat([Stream.of(stream).residual.cpu() for stream in streams])
    streams[:] = advance_streams(stage, weights, batches, streams)
    _check_finite(stage, streams)
    return {_INPUT: entering.numpy()}


def _check_finite(stage: Stage, values: list[Tensor]) -> None:
    if not all(Stream.of(each).residual.isfinite().all() for each in values):
        raise NumericalError(f"The model's values are not finite at {stage.name}, so it cannot be calibrated.")


def magnification(residual: Tensor) -> Tensor:
    """How much the next norm magnifies each token's squared error."""
    powers = residual.square().mean(1)
    return torch.where(powers > 0, 1 / powers.clamp(min=1e-12), 0)


def second_moments(x: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of x x^T over the rows. Only its upper triangle is complete."""
    total = x.new_zeros(x.shape[1], x.shape[1])
    _add_upper_half(total, x * (weights / weights.sum().clamp(min=1e-30)).sqrt()[:, None])
    return total


def _add_upper_half(total: Tensor, x: Tensor) -> None:
    for start in range(0, len(total), _BLOCK):
        total[start : start + _BLOCK, start:].addmm_(x[:, start : start + _BLOCK].T, x[:, start:])


def _pack_upper(square: Tensor) -> Tensor:
    """The upper triangle of a symmetric matrix, which is all that is stored."""
    return torch.cat([row[index:] for index, row in enumerate(square)])


def _unpack_upper(half: Tensor) -> Tensor:
    size = int((2 * len(half)) ** 0.5)
    upper = half.new_zeros(size, size)
    for index, part in enumerate(half.split(list(range(size, 0, -1)))):
        upper[index, index:] = part
    return upper


def trust_in(inputs: int, tokens: float) -> float:
    return max(0.5, 1 - _LEAST_SHRINKAGE - _SHRINKAGE_FOR_FEW_TOKENS * inputs / tokens)


def regularized(upper: Tensor, trust: float) -> Tensor:
    """A Hessian from an upper triangle, which is overwritten: shrunk off the diagonal, and with a floor on it."""
    powers = upper.triu_().diagonal().clone()
    square = (upper + upper.T).mul_(trust)
    alive = powers[powers > 1e-30]
    square.diagonal().copy_(powers.clamp(min=_DIAGONAL_FLOOR * alive.median().item() if len(alive) else 1.0))
    return square


def cholesky(hessian: Tensor) -> Tensor:
    """The lower Cholesky factor. It factors the correlation matrix, since the diagonal spans more than fp32 can."""
    sizes = hessian.diagonal().sqrt()
    correlations = (hessian / sizes).div_(sizes[:, None])
    for damping in (0.0, 0.01, 0.1, 1.0):
        correlations.diagonal().add_(damping)
        factor, failure = torch.linalg.cholesky_ex(correlations)
        if not failure:
            return factor.mul_(sizes[:, None])
    return torch.diag(sizes)
