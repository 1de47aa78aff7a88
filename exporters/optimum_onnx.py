"""Wraps a decoder that Optimum has exported to ONNX in a bundle that runs it as it is."""

from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from edgekit.errors import BundleError, CheckpointError
from edgekit.exporters.pipeline import check_context
from edgekit.exporters.provenance import WEIGHTS_ID
from edgekit.exporters.sources.checkpoint import has_weights
from edgekit.exporters.sources.config import CONFIG, Config, read_json
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.sources.tokenizer import TokenizerFiles
from edgekit.exporters.writers.bundle import record_new_files
from edgekit.exporters.writers.reference_logits import PROBE_TEXT, as_reference
from edgekit.exporters.writers.staged_folder import check_destination, staged_folder
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.files import content_hash
from edgekit.profiles.host import default_threads
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.manifest import stray_or_large
from edgekit.runtimes.bundle.onnx_reader import data_locations, parse_model
from edgekit.runtimes.bundle.portable import find_code
from edgekit.runtimes.bundle.wrapped import wrapped_graph
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, path_to
from edgekit.runtimes.validation.reference_logits import PROBE_PARENTS, check_against_reference

_NAMES = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def optimum_file(source: Source) -> str | None:
    """The name of the source's ONNX model. None if it has none, or has weights to export instead."""
    return None if has_weights(source) else next(filter(source.has, _NAMES), None)


def wrap(source: Source, name: str, folder: Path, options: dict[str, object]) -> None:
    check_destination(folder)
    config, path = Config(read_json(source.require(CONFIG))), source.require(name)
    vocabulary, paths = _check(source, name)
    text = TokenizerFiles.read([source], config, vocabulary)
    source.note_downloaded()
    longest = next((config.integer(key) for key in _LENGTH_KEYS if config.values.get(key)), 2048)
    check_context(options, longest)
    origin = {"name": source.name, "revision": source.revision, "architecture": config.values.get("model_type")}
    origin[WEIGHTS_ID] = fingerprint(*map(content_hash, paths))
    with staged_folder(folder, sum(each.stat().st_size for each in paths)) as staging:
        ir.save(_load(path), staging / (TARGET + files.GRAPH_SUFFIX), external_data=files.WEIGHTS)
        text.write(staging)
        manifest = record_new_files(text.manifest(origin, options | {files.WRAPPED: True}, longest), staging)
        try:
            bundle = Bundle(staging)
        except BundleError as error:
            raise CheckpointError(f"{path} cannot be wrapped. {error}") from error
        with closing(open_backend("ort-cpu", bundle, BackendOptions(64, default_threads()))) as backend:
            tokens = np.resize(np.array(text.encode(PROBE_TEXT), np.int32), len(PROBE_PARENTS))
            reference = as_reference(tokens, _without_a_cache(backend, tokens))
            (staging / files.REFERENCE).write_bytes(safetensors.numpy.save(reference))
            record_new_files(manifest, staging)
            check_against_reference(backend, Bundle(staging))


def _check(source: Source, name: str) -> tuple[int, list[Path]]:
    """Checks the ONNX model and fetches its external data. Returns its vocabulary size and its files."""
    path = source.require(name)
    try:
        model = parse_model(path)
        vocabulary, parts = wrapped_graph(model).vocabulary, {entry.value for entry in data_locations(model)}
        if operator := find_code(model):
            raise ValueError(f"its operator {operator} can run code of its own")
        if strays := [part for part in parts if Path(part).name != part]:
            raise ValueError(f"its data, {strays[0]}, does not lie beside it")
    except ValueError as error:
        raise CheckpointError(
            f"{path} cannot be wrapped: {error}. Export a decoder with `--task text-generation-with-past`."
        ) from error
    data = [source.require(str(Path(name).with_name(part)), f"{name} needs it.") for part in sorted(parts)]
    return vocabulary, [path, *data]


def _load(path: Path) -> ir.Model:
    """Loads the model with links to its data resolved. The Hub's cache is made of links, which onnx-ir refuses."""
    model = ir.load(path)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            data, end = (path.parent / tensor.location).resolve(), (tensor.offset or 0) + tensor.nbytes
            fault = stray_or_large(path.parent, str(tensor.location))
            if fault or data.stat().st_size < end:
                raise CheckpointError(f"{path.parent / tensor.location} {fault or 'is cut short'}.")
            place, name = (data.name, tensor.offset, tensor.length, tensor.dtype), str(value.name)
            value.const_value = ir.ExternalTensor(*place, shape=tensor.shape, name=name, base_dir=data.parent)
    return model


def _without_a_cache(backend: Backend, tokens: Array) -> Array:
    """Reference logits, each from one run over its whole path. Checking against them then tests the KV cache."""
    paths = (tokens[path_to(row, PROBE_PARENTS)].tolist() for row in range(len(tokens)))
    return np.array([backend.extend(TARGET, backend.new_sequence(TARGET), path)[-1] for path in paths])
