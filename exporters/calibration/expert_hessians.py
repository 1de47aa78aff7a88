"""The Hessians of a mixture of experts. They are too many to keep, so each is made when needed, from saved inputs."""

from collections.abc import Iterator
from typing import TypeAlias

import torch

from edgekit.exporters.calibration.hessians import (
    magnification,
    mixture_inputs,
    regularized,
    second_moments,
    trust_in,
)
from edgekit.exporters.calibration.matmul_groups import MatmulGroup, matmul_groups
from edgekit.exporters.calibration.stages import Stage
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.torch_graph import run_graph
from edgekit.runtimes.ir.operations.definition import Tensor
from edgekit.runtimes.ir.operations.experts import split_routes

GroupHessians: TypeAlias = dict[tuple[str, ...], Tensor]
"""The Hessian of each group of matrices that share an input."""

_ROWS_AT_ONCE = 1024
_LAYER_TOKENS_PER_INPUT, _EVEN_TOKENS = 0.125, 32
"""How many of an expert's own tokens the two priors count as."""
_MOST_TRUST = 0.9


class MixtureHessians:
    def __init__(self, stage: Stage, weights: dict[str, Tensor], store: Store) -> None:
        """Runs the sublayer on its saved input. If it has lost experts, the others get their tokens."""
        self._groups = matmul_groups(stage.graph.calls)
        self.experts = max(group.experts for group in self._groups)
        residual = torch.from_numpy(mixture_inputs(store, stage)).to(weights[stage.block.writer].device)
        wanted = {name for group in self._groups for name in (group.input, group.routes) if name}
        self._values: dict[str, Tensor] = {}
        self._magnification = residual.new_empty(len(residual))
        for start in range(0, len(residual), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = run_graph(stage.graph, weights, {stage.block.input: residual[rows]})
            self._magnification[rows] = magnification(values[stage.block.output])
            for name in wanted:
                if not start:
                    self._values[name] = residual.new_empty(len(residual), values[name].shape[1])
                self._values[name][rows] = values[name]
        self._widths = {group: weights[group.matrices[0]].shape[1] for group in self._groups}

    def unrouted(self) -> GroupHessians:
        """Those of the matrices that every token takes."""
        hessians = {}
        for group in (group for group in self._groups if not group.experts):
            x = self._values[group.input]
            moments = second_moments(x, self._token_weights(group))
            hessians[group.matrices] = regularized(moments, trust_in(len(moments), len(x)))
        return hessians

    def by_expert(self) -> Iterator[GroupHessians]:
        """Each expert's in turn."""
        routed = {group.matrices: self._of_experts(group) for group in self._groups if group.experts}
        return (dict(zip(routed, own, strict=True)) for own in zip(*routed.values(), strict=True))

    def _of_experts(self, group: MatmulGroup) -> Iterator[Tensor]:
        """A token counts by its routing weight squared, as its error does. The fewer tokens, the nearer a prior."""
        ids, shares = split_routes(self._values[group.routes])
        counts, width = shares.square() * self._token_weights(group)[:, None], self._widths[group]
        slots = self._values[group.input].unflatten(1, (-1, width))
        layer = None if group.is_inner else second_moments(slots[:, 0], counts.sum(1))
        for expert in range(self.experts):
            rows, places = torch.where(ids == expert)
            x, own = slots[rows, places if group.is_inner else 0], counts[rows, places]
            moments, tokens = second_moments(x, own), _effective_count(own * x.square().sum(1))
            yield _toward_even(moments, tokens) if layer is None else _toward_layer(moments, tokens, layer)

    def _token_weights(self, group: MatmulGroup) -> Tensor:
        return self._magnification if group.is_inner else torch.ones_like(self._magnification)


def _toward_layer(moments: Tensor, tokens: float, layer: Tensor) -> Tensor:
    total = tokens + _LAYER_TOKENS_PER_INPUT * len(layer)
    return regularized(torch.lerp(layer, moments, tokens / total), trust_in(len(layer), total))


def _toward_even(moments: Tensor, tokens: float) -> Tensor:
    """For an expert's inner channels, of which the layer tells nothing. Correlations need more tokens than sizes do."""
    powers = moments.diagonal()
    powers.lerp_(powers.mean(), _EVEN_TOKENS / (tokens + _EVEN_TOKENS))
    return regularized(moments, _MOST_TRUST * tokens / (tokens + max(len(moments), _EVEN_TOKENS)))


def _effective_count(weights: Tensor) -> float:
    """Kish's effective sample size: how many equal tokens would tell as much."""
    weights = weights.double()
    return float(weights.sum().square() / weights.square().sum().clamp(min=1e-300))
