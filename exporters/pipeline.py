"""The export pipeline: from a checkpoint to a bundle for each variant, or from a bundle to one with additions."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from edgekit.errors import InputError
from edgekit.exporters.calibration.store import store_beside
from edgekit.exporters.compression.variants import BuiltVariant, VariantBuilder, too_small
from edgekit.exporters.drafts.additions import Additions, WantedDrafts
from edgekit.exporters.drafts.built_in import claims_built_in, usable_built_in
from edgekit.exporters.drafts.extension import Extension
from edgekit.exporters.drafts.measurement import best_effort
from edgekit.exporters.drafts.recycling_table import CONTEXT_TEXT, make_warm_tables
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.export_backend import MOST_RESIDENT_BYTES, open_for_export
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.progress import Progress
from edgekit.exporters.source_model import Original
from edgekit.exporters.variant import Calibration, Variants
from edgekit.exporters.vision import Vision, default_vision_quant
from edgekit.exporters.writers.bundle import count_bytes, folder_bytes, record_new_files, write_model, write_reference
from edgekit.exporters.writers.reference_logits import PROBE_TEXT
from edgekit.exporters.writers.staged_folder import staged_folder
from edgekit.exporters.writers.tensorrt import TensorRtOptions, tensorrt_options, write_tensorrt
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.option_checks import format_size

_MANIFEST_GROWTH = 4096
"""Bytes left for the manifest to list TensorRT's files."""

log = logging.getLogger("edgekit")


class _TooLargeError(Exception):
    """A bundle exceeds max_size even with its smallest model. Its argument is the bundle's size."""


class Extras(NamedTuple):
    """What every bundle of an export gets, beside its model."""

    additions: Additions
    tensorrt: TensorRtOptions | None
    warm_seconds: float
    options: dict[str, Any]
    """Options for the manifest to record."""
    text_only: bool = False
    vision_quant: str | None = None
    vision: Vision | None = None
    """In floats, once the checkpoint has been read."""


def check_context(options: dict[str, Any], longest: int, remedy: str = "") -> None:
    if options.get("context", 0) > longest:
        raise InputError(f"context is {options['context']}, but the model takes at most {longest} tokens.{remedy}")


def export_checkpoint(
    original: Original, folder: Path, variants: Variants, calibration: Calibration, extras: Extras, progress: Progress
) -> None:
    """Writes each variant's bundle to the folder of its name, within `folder`."""
    builder = VariantBuilder(original, variants, calibration, extras.warm_seconds > 0, progress)
    check_context(extras.options, builder.model.max_context)
    needs_vision = bool(extras.vision_quant) or "image_tokens" in extras.options
    extras = extras._replace(vision=None if extras.text_only else original.build_vision(needs_vision))
    if needs_vision and not extras.vision:
        raise InputError("vision_quant and image_tokens apply to a vision encoder, and this bundle would have none.")
    built_in = usable_built_in(original.base, Target(builder.model)) if extras.additions.keeps_own_drafts else None
    wanted = WantedDrafts(extras.additions.drafts, [], built_in)
    wanted.read(Target(builder.model), original.text.tokenizer)
    extras.additions.check_trial(bool(wanted), extras.warm_seconds)
    if built_in:
        log.info("The MTP layer of %s will be a drafter. `--draft none` leaves it out.", original.base.name)
    elif not wanted and extras.additions.keeps_own_drafts and claims_built_in(original.base):
        extras = _without_draft_vocab(extras)  # which a plan may have chosen for that layer

    with ExitStack() as stack:
        made = builder.make(lambda: stack.enter_context(store_beside(folder)))
        sizes = [count_bytes(_whole_model(each, extras)) for each in made.values()]
        spills = max(sizes) > MOST_RESIDENT_BYTES and extras.warm_seconds > 0
        copies = extras.tensorrt.copies if extras.tensorrt else 0
        needed = sum(sizes) + max((spills + bool(extras.additions or wanted)) * max(sizes), copies * sum(sizes))
        with staged_folder(folder, needed) as staging:
            for variant, each in made.items():
                _write_variant(original, each, extras, wanted, staging / variant, progress)
                if extras.tensorrt:
                    _add_tensorrt(staging / variant, extras.tensorrt, progress)


def _vision_of(made: BuiltVariant, extras: Extras) -> tuple[Vision | None, dict[str, Any]]:
    """The variant's encoder, and the option that records its precision."""
    if not extras.vision:
        return None, {}
    quant = extras.vision_quant or default_vision_quant(made.options["quant"])
    return extras.vision.in_precision(quant, bool(made.options.get("for_tensorrt"))), {"vision_quant": quant}


def _whole_model(made: BuiltVariant, extras: Extras) -> Model:
    vision, _ = _vision_of(made, extras)
    return vision.added_to(made.model(0)) if vision else made.model(0)


def _write_variant(
    original: Original, made: BuiltVariant, extras: Extras, wanted: WantedDrafts, folder: Path, progress: Progress
) -> None:
    try:
        _write_fitting(original, made, extras, wanted, folder, progress)
    except _TooLargeError as error:
        if not wanted.built_in:
            raise too_small(made.max_size or 0, *error.args) from None
        log.warning("The MTP layer is left out, since the bundle takes at least %s with it.", format_size(*error.args))
        shutil.rmtree(folder)
        rest = wanted.without_built_in()
        _write_variant(original, made, extras if rest else _without_draft_vocab(extras), rest, folder, progress)


def _without_draft_vocab(extras: Extras) -> Extras:
    return extras._replace(additions=replace(extras.additions, draft_vocab=None))


def _write_fitting(
    original: Original, made: BuiltVariant, extras: Extras, wanted: WantedDrafts, folder: Path, progress: Progress
) -> None:
    base = folder / "base" if extras.additions or wanted else folder
    vision, recorded = _vision_of(made, extras)
    for model in _until_it_fits(made, folder):
        bundle = original.write_bundle(model, made.options | extras.options | recorded, base, progress, vision)
        write_reference(bundle, original.text.encode(PROBE_TEXT), progress)
        if extras.warm_seconds:
            _warm_drafter(bundle, original.text.encode(CONTEXT_TEXT), extras.warm_seconds, progress)
        record_new_files(bundle.manifest, base)
        if base != folder:
            Extension(Bundle(base), extras.additions, wanted).write(folder, extras.warm_seconds, progress)
            shutil.rmtree(base)


def _until_it_fits(made: BuiltVariant, folder: Path) -> Iterator[Model]:
    """Yields smaller models to write until `folder` is within max_size. Additions' sizes show only once written."""
    reserved, model = 0, made.model(0)
    while True:
        yield model
        if made.max_size is None or (size := folder_bytes(folder) + _MANIFEST_GROWTH) <= made.max_size:
            return
        written = count_bytes(model)
        if written == (least := count_bytes(made.model(made.max_size))):
            raise _TooLargeError(size)
        while count_bytes(model) > max(least, written - (size - made.max_size)):
            reserved += max(size - made.max_size, made.max_size // 1000)
            model = made.model(reserved)
        shutil.rmtree(folder)


def extend_bundle(base: Bundle, folder: Path, extras: Extras, progress: Progress) -> None:
    base.require_own_graph()
    additions, tensorrt, warm_seconds, options, *_ = extras
    if "image_tokens" in options:
        base.require_vision()
    base.manifest = replace(base.manifest, options=base.manifest.options | options)
    wanted = WantedDrafts(additions.drafts, list(base.drafts) if additions.keeps_own_drafts else [])
    additions.check_trial(bool(wanted or (additions.keeps_own_drafts and base.drafts)), warm_seconds)
    extension = Extension(base, additions, wanted) if additions or not additions.keeps_own_drafts else None
    remedy = " For LongRoPE's long factors, export the checkpoint again." * base.manifest.has_short_rope
    check_context(options, base.manifest.max_context, remedy)
    with staged_folder(folder, base.weight_bytes * (1 + (tensorrt.copies if tensorrt else 0))) as staging:
        if extension:
            extension.write(staging, warm_seconds, progress)
        else:
            _copy_without_tensorrt(base, staging)
        _add_tensorrt(staging, tensorrt, progress)


def replace_weights(
    base: Bundle, weights: dict[str, LazyWeight], options: dict[str, Any], folder: Path, progress: Progress
) -> None:
    """Copies a bundle with these weights replaced. The copy keeps its drafters and its format."""
    model, manifest = Model.of(base), base.manifest
    tensorrt = tensorrt_options(None, None, False, manifest.options.get(files.TENSORRT))
    with staged_folder(folder, base.weight_bytes * (1 + (tensorrt.copies if tensorrt else 0))) as staging:
        drafts, trimmed = base.drafts.values(), base.read_arrays(files.DRAFT_VOCABULARIES)
        write_model(replace(model, weights=model.weights | weights), staging, progress, drafts, trimmed)
        for name in manifest.files:
            if "/" not in name and name != files.REFERENCE and not (staging / name).exists():
                shutil.copyfile(base.folder / name, staging / name)
        manifest = record_new_files(replace(manifest, options=manifest.options | options, files={}), staging)
        write_reference(Bundle(staging), base.read_arrays(files.REFERENCE)["tokens"].tolist(), progress)
        record_new_files(manifest, staging)
        _add_tensorrt(staging, tensorrt, progress)


def _copy_without_tensorrt(bundle: Bundle, folder: Path) -> None:
    records = {name: record for name, record in bundle.manifest.files.items() if "/" not in name}
    for name in records:
        shutil.copyfile(bundle.folder / name, folder / name)
    replace(bundle.manifest, files=records).write(folder)


def _add_tensorrt(folder: Path, tensorrt: TensorRtOptions | None, progress: Progress) -> None:
    """Writes and records TensorRT's files. Without options, it drops the manifest's inherited entry for them."""
    bundle = Bundle(folder)
    options = {name: value for name, value in bundle.manifest.options.items() if name != files.TENSORRT}
    if tensorrt:
        write_tensorrt(bundle, tensorrt, progress)
        options[files.TENSORRT] = asdict(tensorrt)
    record_new_files(replace(bundle.manifest, options=options), folder)


def _warm_drafter(bundle: Bundle, context: list[int], seconds: float, progress: Progress) -> None:
    with (
        best_effort("The bundle will have no warm draft table."),
        open_for_export(bundle, bundle.folder) as backend,
        progress("Warming the draft table", seconds) as advance,
    ):
        for name, table in make_warm_tables(bundle, backend, context, seconds, advance).items():
            (bundle.folder / name).write_bytes(safetensors.numpy.save(table))
