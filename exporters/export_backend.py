"""Opens a backend for an export or a training run, whose graphs may exist only in memory."""

import copy
from contextlib import closing
from pathlib import Path

from edgekit.profiles.host import default_threads
from edgekit.runtimes.auto_backend import BackendSelector
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import Graph, only_used

CONTEXT = 192
MOST_RESIDENT_BYTES = 1_300_000_000
"""A larger model is run from a temporary file, so that exporting never needs memory for all of it."""


def with_graphs(bundle: Bundle, graphs: dict[str, Graph]) -> Bundle:
    """The bundle's weights under other graphs, and without its drafters."""
    changed = copy.copy(bundle)
    changed.graphs, changed.drafts, changed.weights = graphs, {}, only_used(bundle.weights, graphs)
    changed.matches_files = False
    return changed


def open_for_export(
    bundle: Bundle, scratch: Path | None, context: int = CONTEXT, threads: int | None = None, gpu: int | None = None
) -> closing[Backend]:
    spill_folder = scratch if bundle.resident_bytes > MOST_RESIDENT_BYTES else None
    options = BackendOptions(context, threads or default_threads(), spill_folder, gpu=gpu)
    return closing(BackendSelector(bundle, options).open("auto"))
