"""checkpoint -> Model -> precision -> bundle."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeAlias

import safetensors.numpy

from edgekit.errors import BackendError, ResourceError
from edgekit.exporters import architectures
from edgekit.exporters.checkpoint import Checkpoint
from edgekit.exporters.config import Config, read_json
from edgekit.exporters.importance import measure_importance, sample_text
from edgekit.exporters.model import Model
from edgekit.exporters.onnx_writer import write_graph
from edgekit.exporters.precision import Precision, apply_precision
from edgekit.exporters.recycling_table import CONTEXT_TEXT, make_recycling_table
from edgekit.exporters.reference_logits import PROBE_TEXT, make_reference
from edgekit.exporters.source import CONFIG, Source
from edgekit.exporters.staging import check_destination, staged_folder
from edgekit.exporters.tokenizer_files import TokenizerFiles
from edgekit.exporters.weight_writer import write_weights
from edgekit.profiles.host import default_threads
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.bundle import Bundle, note_verified
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.manifest import FileRecord, Manifest
from edgekit.runtimes.checks import check_number

Progress: TypeAlias = Callable[[str, float], AbstractContextManager[Callable[[float], None]]]
"""Given a label and a total, shows a task and yields the function that advances it."""

_MOST_RESIDENT_BYTES = 1_300_000_000
"""A larger model is run from a temporary file, so that exporting never needs memory for all of it."""

log = logging.getLogger("edgekit")


def export_bundle(name: str, folder: Path, precision: Precision, warm_seconds: float, progress: Progress) -> None:
    check_number("warm_seconds", warm_seconds, 0)
    check_destination(folder)
    source = Source(name)
    config = Config(read_json(source.require(CONFIG)))
    architecture = architectures.describe(config)
    text = TokenizerFiles.read(source, config, architecture.vocabulary)
    model = architecture.build(Checkpoint(source))

    values = sum(math.prod(weight.shape) for weight in model.weights.values())
    importance = {}
    if precision.least_bits == 4:
        with progress("Measuring activations", values) as advance:
            importance = measure_importance(model, text.encode(sample_text()), advance)
    model = apply_precision(model, precision, importance)
    size = int(sum(math.prod(weight.shape) * weight.bytes_per_value for weight in model.weights.values()))
    spills = size > _MOST_RESIDENT_BYTES and warm_seconds > 0
    origin = {"name": source.name, "revision": source.revision, "architecture": config.values["model_type"]}
    with staged_folder(folder, size * (2 if spills else 1)) as staging:
        with progress("Writing weights", values) as advance:
            _write_model(model, text, staging, advance)
        manifest = Manifest(
            source=origin | model.facts,
            options=asdict(precision),
            max_context=model.max_context,
            stop_tokens=text.stop_tokens,
            special_tokens=text.special_tokens,
            files={},
        )
        manifest = _record_new_files(manifest, staging)
        bundle = Bundle(staging)
        with progress("Computing reference logits", values) as advance:
            reference = make_reference(bundle, text.encode(PROBE_TEXT), advance)
        (staging / files.REFERENCE).write_bytes(safetensors.numpy.save(reference))
        if warm_seconds:
            _warm_drafter(bundle, text.encode(CONTEXT_TEXT), warm_seconds, spills, progress)
        _record_new_files(manifest, staging)


def _write_model(model: Model, text: TokenizerFiles, folder: Path, advance: Callable[[float], None]) -> None:
    stored = write_weights(model.weights, folder / files.WEIGHTS, advance)
    for name, graph in model.graphs.items():
        write_graph(graph, stored, folder / (name + files.GRAPH_SUFFIX))
    (folder / files.TOKENIZER).write_bytes(text.tokenizer.to_str().encode())
    if text.chat_template:
        (folder / files.CHAT_TEMPLATE).write_bytes(text.chat_template.encode())


def _record_new_files(manifest: Manifest, folder: Path) -> Manifest:
    paths = [path for path in sorted(folder.iterdir()) if path.name not in (files.MANIFEST, *manifest.files)]
    manifest = replace(manifest, files=manifest.files | {path.name: FileRecord.of(path) for path in paths})
    manifest.write(folder)
    note_verified(folder / files.WEIGHTS, manifest.files[files.WEIGHTS])
    return manifest


def _warm_drafter(bundle: Bundle, context: list[int], seconds: float, spills: bool, progress: Progress) -> None:
    try:
        backend = open_backend(
            "auto", bundle, BackendOptions(128, default_threads(), bundle.folder if spills else None)
        )
    except (BackendError, ResourceError) as error:
        log.warning("The bundle will have no warm draft table. %s", error)
        return
    with closing(backend), progress("Warming the draft table", seconds) as advance:
        table = make_recycling_table(backend, context, seconds, advance)
    (bundle.folder / files.RECYCLING_TABLE).write_bytes(safetensors.numpy.save(table))
