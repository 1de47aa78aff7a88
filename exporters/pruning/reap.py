"""REAP (Lasby et al., 2025): scores an expert by what it adds to the tokens that are routed to it."""

import torch

from edgekit.errors import NumericalError
from edgekit.exporters.calibration.stages import Batch, Network, run_stage
from edgekit.exporters.progress import Progress
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.operations.experts import expert_sum, split_routes


def measure_saliency(network: Network, batches: list[Batch], progress: Progress) -> dict[str, Array]:
    """By layer, each expert's mean over its tokens of its routing weight times its output's norm. 0 without tokens."""
    streams, saliency = network.values(batches, [network.embedding]), {}
    with progress("Scoring the experts", len(network.sublayers)) as advance:
        for stage in network.sublayers:
            weights, ids, added = network.load(stage), [], []
            for index, batch in enumerate(batches):
                values = run_stage(stage, weights, batch, streams[index])
                streams[index] = values[stage.block.output]
                for call in (call for call in stage.graph.calls if call.function == expert_sum.name):
                    chosen, shares = split_routes(values[call.inputs[1]])
                    norms = values[call.inputs[0]].unflatten(1, (chosen.shape[1], -1)).norm(dim=2)
                    ids.append(chosen.flatten().cpu())
                    added.append((shares.abs() * norms).flatten().double().cpu())
            if ids:
                experts, all_ids = next(iter(stage.graph.expert_matrices.values())).total, torch.cat(ids)
                means = all_ids.bincount(torch.cat(added), experts) / all_ids.bincount(minlength=experts).clamp(min=1)
                if not means.isfinite().all():
                    raise NumericalError(f"The model's values are not finite at {stage.name}, so it cannot be pruned.")
                saliency[str(stage.block.layer)] = means.numpy()
            advance(1)
    return saliency
