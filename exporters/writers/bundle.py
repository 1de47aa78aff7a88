"""Writes the files of a bundle that come from its graphs and weights."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import safetensors.numpy

from edgekit.exporters.model import Model
from edgekit.exporters.progress import Progress
from edgekit.exporters.writers.onnx import write_graph
from edgekit.exporters.writers.reference_logits import make_reference
from edgekit.exporters.writers.weights import write_weights
from edgekit.profiles.files import FileRecord
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.description import describe, state_names
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.bundle.manifest import Manifest


def count_parameters(model: Model) -> int:
    return sum(math.prod(weight.shape) for weight in model.weights.values())


def count_bytes(model: Model) -> int:
    return int(sum(weight.nbytes for weight in model.weights.values()))


def folder_bytes(folder: Path) -> int:
    """A bundle's size, without TensorRT's files, which are derived from the others and stand in for them."""
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def write_model(
    model: Model, folder: Path, progress: Progress, drafts: Collection[DraftSpec] = (), trimmed: Collection[str] = ()
) -> None:
    """`trimmed` names the drafters that have a vocabulary of their own."""
    with progress("Writing weights", count_parameters(model)) as advance:
        stored = write_weights(model.weights, folder / files.WEIGHTS, advance)
    for name, graph in model.graphs.items():
        description = describe(name, model.graphs, drafts, trimmed)
        write_graph(graph.renamed(state_names(name, graph)), description, stored, folder / (name + files.GRAPH_SUFFIX))


def write_reference(bundle: Bundle, tokens: list[int], progress: Progress) -> None:
    with progress("Computing reference logits", count_parameters(Model.of(bundle))) as advance:
        reference = make_reference(bundle, tokens, advance)
    (bundle.folder / files.REFERENCE).write_bytes(safetensors.numpy.save(reference))


def record_new_files(manifest: Manifest, folder: Path) -> Manifest:
    records = dict(manifest.files)
    for path in sorted([*folder.iterdir(), *folder.glob(f"{files.TENSORRT}/*")]):
        if path.is_file() and (name := str(path.relative_to(folder))) not in (files.MANIFEST, *records):
            records[name] = FileRecord.of(path)
    manifest = replace(manifest, files=records)
    manifest.write(folder)
    return manifest
