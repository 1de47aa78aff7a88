"""checkpoint -> Model -> precision -> bundle, and bundle -> bundle with drafters."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

import safetensors.numpy

from edgekit.exporters import architectures
from edgekit.exporters.bundle_writer import count_bytes, count_values, record_new_files, write_model, write_reference
from edgekit.exporters.checkpoint import Checkpoint
from edgekit.exporters.config import Config, read_json
from edgekit.exporters.drafts.additions import Additions, WantedDrafts
from edgekit.exporters.drafts.extending import Extension
from edgekit.exporters.drafts.heads import WHOLE_MODEL_PREFIX
from edgekit.exporters.drafts.measuring import optional
from edgekit.exporters.drafts.running import MOST_RESIDENT_BYTES, open_for_export
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.importance import measure_importance, sample_text
from edgekit.exporters.precision import Precision, apply_precision
from edgekit.exporters.progress import Progress
from edgekit.exporters.recycling_table import CONTEXT_TEXT, make_recycling_table
from edgekit.exporters.reference_logits import PROBE_TEXT
from edgekit.exporters.source import CONFIG, Source
from edgekit.exporters.staging import check_destination, staged_folder
from edgekit.exporters.tensorrt_files import TensorRtOptions, write_tensorrt
from edgekit.exporters.tokenizer_files import TokenizerFiles
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.manifest import Manifest


def export_checkpoint(
    name: str,
    folder: Path,
    precision: Precision,
    additions: Additions,
    tensorrt: TensorRtOptions | None,
    warm_seconds: float,
    progress: Progress,
) -> None:
    check_destination(folder)
    source = Source(name)
    config = Config(read_json(source.require(CONFIG)))
    architecture = architectures.describe(config)
    text = TokenizerFiles.read(source, config, architecture.vocabulary)
    checkpoint = Checkpoint(source)
    checkpoint.ignore(WHOLE_MODEL_PREFIX)
    model = architecture.build(checkpoint)
    if tensorrt:
        tensorrt.check_context(model.max_context)
    wanted = WantedDrafts(additions.drafts, [])
    wanted.read(Target(model), text.tokenizer)

    importance = {}
    if precision.least_bits == 4:
        with progress("Measuring activations", count_values(model)) as advance:
            importance = measure_importance(model, text.encode(sample_text()), advance)
    model = apply_precision(model, precision, importance)
    spills = count_bytes(model) > MOST_RESIDENT_BYTES and warm_seconds > 0
    origin = {"name": source.name, "revision": source.revision, "architecture": config.values["model_type"]}
    manifest = Manifest(
        origin | model.facts, asdict(precision), model.max_context, text.stop_tokens, text.special_tokens, {}
    )
    copies = 1 + max(spills + bool(additions), tensorrt.copies if tensorrt else 0)
    with staged_folder(folder, count_bytes(model) * copies) as staging:
        base = staging / "base" if additions else staging
        base.mkdir(exist_ok=True)
        write_model(model, base, progress)
        (base / files.TOKENIZER).write_bytes(text.tokenizer.to_str().encode())
        if text.chat_template:
            (base / files.CHAT_TEMPLATE).write_bytes(text.chat_template.encode())
        manifest = record_new_files(manifest, base)
        bundle = Bundle(base)
        write_reference(bundle, text.encode(PROBE_TEXT), progress)
        if warm_seconds:
            _warm_drafter(bundle, text.encode(CONTEXT_TEXT), warm_seconds, progress)
        record_new_files(manifest, base)
        if additions:
            Extension(Bundle(base), additions, wanted).write(staging, warm_seconds, progress)
            shutil.rmtree(base)
        if tensorrt:
            _add_tensorrt(staging, tensorrt, progress)


def extend_bundle(
    base: Bundle,
    folder: Path,
    additions: Additions,
    tensorrt: TensorRtOptions | None,
    warm_seconds: float,
    progress: Progress,
) -> None:
    check_destination(folder)
    extension = Extension(base, additions, WantedDrafts(additions.drafts, list(base.drafts))) if additions else None
    if tensorrt:
        tensorrt.check_context(base.manifest.max_context)
    with staged_folder(folder, base.weight_bytes * (1 + (tensorrt.copies if tensorrt else 0))) as staging:
        if extension:
            extension.write(staging, warm_seconds, progress)
        else:
            _copy_without_tensorrt(base, staging)
        _add_tensorrt(staging, tensorrt, progress)


def _copy_without_tensorrt(bundle: Bundle, folder: Path) -> None:
    records = {name: record for name, record in bundle.manifest.files.items() if "/" not in name}
    for name in records:
        shutil.copyfile(bundle.folder / name, folder / name)
    replace(bundle.manifest, files=records).write(folder)


def _add_tensorrt(folder: Path, tensorrt: TensorRtOptions | None, progress: Progress) -> None:
    """Without options it drops the entry that the bundle has inherited."""
    bundle = Bundle(folder)
    options = {name: value for name, value in bundle.manifest.options.items() if name != files.TENSORRT}
    if tensorrt:
        write_tensorrt(bundle, tensorrt, progress)
        options[files.TENSORRT] = asdict(tensorrt)
    record_new_files(replace(bundle.manifest, options=options), folder)


def _warm_drafter(bundle: Bundle, context: list[int], seconds: float, progress: Progress) -> None:
    with (
        optional("The bundle will have no warm draft table."),
        open_for_export(bundle, bundle.folder) as backend,
        progress("Warming the draft table", seconds) as advance,
    ):
        table = make_recycling_table(backend, context, seconds, advance)
        (bundle.folder / files.RECYCLING_TABLE).write_bytes(safetensors.numpy.save(table))
