"""Depth pruning: greedily drops the layer whose removal adds the least KL divergence."""

import numpy as np

from edgekit.exporters.calibration.kl_probe import KlProbe
from edgekit.exporters.calibration.stages import Batch, Network, first_batches
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.progress import Progress
from edgekit.exporters.pruning.layer_removal import droppable

_TOKENS = 1024
_TRIED_AGAIN = 4
"""The cheapest layers, which alone are measured again after a drop. A drop seldom makes another cheaper."""
_SEARCH = "depth"


def choose_layers(network: Network, count: int, batches: list[Batch], store: Store, progress: Progress) -> list[int]:
    blocks, layers, saved = network.model.sublayers, network.model.head.layer, store.read(_SEARCH)
    dropped: list[int] = saved["dropped"].tolist() if saved else []
    added_kl, divergence = (saved["harms"], saved["divergence"][0]) if saved else (np.zeros(layers), 0.0)
    if len(dropped) >= count:
        return sorted(dropped[:count])
    with progress("Choosing layers to drop", count) as advance:
        advance(len(dropped))
        probe = KlProbe(network, first_batches(batches, _TOKENS))
        while len(dropped) < count:
            remaining = sorted(droppable(network.model, dropped), key=added_kl.__getitem__)
            tried = remaining[:_TRIED_AGAIN] if dropped else remaining
            skips = [[block.writer for block in blocks if block.layer in (*dropped, layer)] for layer in tried]
            added_kl[tried] = np.array(probe.divergences([dict.fromkeys(skip) for skip in skips])) - divergence
            dropped.append(min(tried, key=lambda layer: added_kl[layer]))
            divergence += added_kl[dropped[-1]]
            state = {"dropped": np.array(dropped), "harms": added_kl, "divergence": np.array([divergence])}
            store.write(_SEARCH, state)
            advance(1)
    return sorted(dropped)
