"""Measures the KL divergence of several changed models in one pass over the weights."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from edgekit.exporters.calibration.stages import Batch, Network, Stage, advance_streams, run_stage
from edgekit.exporters.model import LazyWeight
from edgekit.runtimes.ir.operations.definition import Tensor

Change: TypeAlias = Mapping[str, LazyWeight | None]
"""Matrices to replace. A sublayer whose writer is None is skipped."""


class KlProbe:
    def __init__(self, network: Network, batches: list[Batch]) -> None:
        """Records the unchanged network's predictions, which every change is compared with."""
        self._network, self._batches = network, batches
        self._expected = [logits.log_softmax(1) for logits in network.values(batches, network.stages)]

    def divergences(self, changes: Sequence[Change]) -> list[float]:
        """The mean KL divergence of each change. Changes share the forward pass up to where they differ."""
        paths: list[Hashable] = [()] * len(changes)
        results: dict[Hashable, Tensor] = {(): [None] * len(self._batches)}
        for stage in self._network.stages:
            unchanged, entering, results = self._network.load(stage), results, {}
            loaded: dict[int, Tensor] = {}
            for index, change in enumerate(changes):
                replaced = {name: change[name] for name in stage.block.matrices if name in change}
                streams = entering[paths[index]]
                paths[index] = path = paths[index], tuple((name, id(weight)) for name, weight in replaced.items())
                if path in results or None in replaced.values():
                    results.setdefault(path, streams)
                    continue
                weights = dict(unchanged)
                if stage.block.kind == "experts":  # too large to hold in several formats
                    loaded.clear()
                for name, weight in replaced.items():
                    if weight and id(weight) not in loaded:
                        loaded[id(weight)] = self._network.loaded(name, weight)
                    weights[name] = loaded[id(weight)]
                results[path] = self._run(stage, weights, streams)
            numbers = {path: number for number, path in enumerate(results)}
            paths, results = [numbers[path] for path in paths], dict(enumerate(results.values()))
        return [results[path] for path in paths]

    def _run(self, stage: Stage, weights: dict[str, Tensor], streams: list[Tensor]) -> Tensor:
        if stage is not self._network.head:
            return advance_streams(stage, weights, self._batches, streams)
        total = 0.0
        for batch, stream, expected in zip(self._batches, streams, self._expected, strict=True):
            found = run_stage(stage, weights, batch, stream)[stage.block.output].log_softmax(1)
            total += found.neg_().add_(expected).mul_(expected.exp()).sum().nan_to_num(1e9).item()
        return total / sum(map(len, self._expected))
