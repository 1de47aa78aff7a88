"""Mixed precision, searched as in EvoPress (Sieberling et al., 2025): the formats with the least KL within a size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from edgekit.exporters.calibration.kl_probe import KlProbe
from edgekit.exporters.calibration.stages import Batch, Network, first_batches
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.progress import Progress
from edgekit.runtimes.ir.elements import FP16, INT3, INT4, INT5, INT6, INT8, IQ4, Array
from edgekit.runtimes.ir.formats import GROUP_SIZES, SUPER_BLOCK, WIDTHS, WeightFormat

_GROUP = 64
_IN_SUPER_BLOCKS = {
    INT3: WeightFormat(INT3, 16, scale_type=INT6),
    INT4: WeightFormat(IQ4, 32, scale_type=INT6),
    INT5: WeightFormat(INT5, 32, scale_type=INT6),
}
"""Quantized scales pay for smaller groups, and the table suits weights better than even steps do. It has no zero."""
_CELLS = 1 << 16
_TOKENS = 1024
_LEAST_TOKENS = 16_384
"""A search runs more tokens than this through the model, and is left out where calibration has fewer."""
_GENERATIONS, _OFFSPRING = 3, 4
_MUTATION = 0.4
_DEPTHS = 3


@dataclass(frozen=True)
class Option:
    weights: dict[str, LazyWeight]
    size: int
    kl: float
    """The KL divergence that it is expected to add."""


def candidate_formats(inputs: int, for_tensorrt: bool, keeps_zeros: bool) -> list[WeightFormat]:
    """A matrix's possible formats, smallest first. Beyond INT8 there is little to gain, and much speed to lose."""
    groups = [size for size in reversed(GROUP_SIZES) if inputs % size == 0]
    if not groups:
        return [WeightFormat(FP16)]
    if for_tensorrt:  # which would widen the others
        return [*(WeightFormat(INT4, group) for group in groups), WeightFormat(INT8, groups[0])]
    group = min(groups[0], _GROUP)
    finer = {} if inputs % SUPER_BLOCK or keeps_zeros else _IN_SUPER_BLOCKS
    return [*(finer.get(each, WeightFormat(each, group)) for each in WIDTHS[:-1]), WeightFormat(INT8, groups[0])]


def together(matrices: list[list[Option]]) -> list[Option]:
    """The options of matrices that must all take the same one of their formats."""
    return [
        Option(weights_of(same), sum(option.size for option in same), sum(option.kl for option in same))
        for same in zip(*matrices, strict=True)
    ]


def weights_of(options: Iterable[Option]) -> dict[str, LazyWeight]:
    return {name: weight for option in options for name, weight in option.weights.items()}


def allocate(options: dict[str, list[Option]], factors: dict[str, float], size: int) -> dict[str, Option]:
    """The options with the least total KL within `size`, by dynamic programming. `factors` weight the matrices."""
    spare = size - sum(choices[0].size for choices in options.values())
    cell = max(1, -(-spare // _CELLS))
    least = np.zeros(max(spare, 0) // cell + 1)
    """The least KL so far, by the cells of size that may be spent."""
    steps = []
    for name, choices in options.items():
        costs = [-(-(choice.size - choices[0].size) // cell) for choice in choices]
        totals = np.full((len(choices), len(least)), np.inf)
        for total, cost, choice in zip(totals, costs, choices, strict=True):
            total[cost:] = least[: max(0, len(least) - cost)] + choice.kl * factors.get(name, 1.0)
        least = totals.min(axis=0)
        steps.append((name, costs, totals.argmin(axis=0).astype(np.int8)))
    chosen, left = {}, len(least) - 1
    for name, costs, best in reversed(steps):
        chosen[name] = options[name][best[left]]
        left -= costs[best[left]]
    return chosen


def search_factors(
    network: Network, options: dict[str, list[Option]], size: int, batches: list[Batch], progress: Progress
) -> dict[str, Array]:
    """Evolves `allocate`'s factors by running each allocation, since predicted KL misses how errors combine.

    A gene is a factor on the KL of one kind of matrix, or of one third of the depth. Every child fits the size.
    """
    if sum(len(batch.tokens) for batch in batches) < _LEAST_TOKENS:
        return {}
    genes_of = _genes(network)
    random, count = np.random.default_rng(0), 1 + max(gene for genes in genes_of.values() for gene in genes)

    def factors(genome: Array) -> dict[str, float]:
        return {name: math.exp(genome[genes].sum()) for name, genes in genes_of.items()}

    def fittest(probe: KlProbe, genomes: list[Array]) -> Array:
        allocations = [allocate(options, factors(genome), size) for genome in genomes]
        changes = [weights_of(each.values()) for each in allocations]
        return genomes[int(np.argmin(probe.divergences(changes)))]

    parent = predicted = np.zeros(count)
    searched = first_batches(batches, _TOKENS)
    with progress("Searching for the best precisions", _GENERATIONS + 1) as advance:
        probe = KlProbe(network, searched)
        for _ in range(_GENERATIONS):
            parent = fittest(probe, [parent, *(parent + random.normal(0, _MUTATION, (_OFFSPRING, count)))])
            advance(1)
        if parent.any():  # it must also win on text that did not select it
            others = first_batches(batches[len(searched) :] or batches, 2 * _TOKENS)
            parent = fittest(KlProbe(network, others), [predicted, parent])
    return {name: np.array([factor]) for name, factor in factors(parent).items()}


def _genes(network: Network) -> dict[str, list[int]]:
    genes = {name: [_DEPTHS] for stage in (network.embedding, network.head) for name in stage.block.matrices}
    kinds: dict[tuple[str, int], int] = {}
    for index, stage in enumerate(network.sublayers):
        for place, name in enumerate(stage.block.matrices):
            kind = kinds.setdefault((stage.block.kind, place), _DEPTHS + 1 + len(kinds))
            genes[name] = [index * _DEPTHS // len(network.sublayers), kind]
    return genes
