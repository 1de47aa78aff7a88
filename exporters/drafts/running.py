"""Opens a backend on graphs that exist only in memory."""

import copy
from contextlib import closing
from typing import Any

from edgekit.errors import BackendError
from edgekit.profiles.host import default_threads
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.backends.ort_cpu import OrtCpuBackend
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import Graph


def with_graphs(bundle: Bundle, graphs: dict[str, Graph]) -> Bundle:
    """The bundle's weights under other graphs, and without its drafters."""
    changed = copy.copy(bundle)
    used = {name for graph in graphs.values() for call in graph.calls for name in call.inputs}
    changed.graphs, changed.drafts = graphs, {}
    changed.weights = {name: weight for name, weight in bundle.weights.items() if name in used}
    return changed


def open_native(bundle: Bundle, context: int, threads: int | None = None, gpu: int | None = None) -> closing[Any]:
    def refuse_files_only(backend: Backend) -> None:
        if isinstance(backend, OrtCpuBackend):
            raise BackendError("This needs the cpu or cuda backend, since ONNX Runtime runs only the bundle's files.")

    options = BackendOptions(context, threads or default_threads(), gpu=gpu)
    return closing(open_backend("auto", bundle, options, refuse_files_only))
