"""The entry points: export a model, train a drafter for it, and load it."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Unpack

from edgekit.errors import BackendError, CheckpointError, EdgekitError, InputError, ResourceError, extra_hint
from edgekit.exporters.export_options import AnyPath, ExportOptions, TrainOptions, VariantOptions
from edgekit.exporters.progress import no_progress
from edgekit.hub.updates import Found, find_published
from edgekit.model import Model
from edgekit.model_cache import cached_bundle_path, outdated_export, remove_earlier_exports
from edgekit.profiles.atomic_files import path_error
from edgekit.progress import progress_bar
from edgekit.prompt_files import LongText, read_questions
from edgekit.runtimes.backends import check_backend_choice
from edgekit.runtimes.bundle import Bundle, is_bundle
from edgekit.runtimes.bundle.manifest import TENSORRT
from edgekit.runtimes.option_checks import at_revision, user_path
from edgekit.runtimes.option_specs import checked, declared, lists_options
from edgekit.runtimes.options import LoadOptions
from edgekit.runtimes.session import Session
from edgekit.runtimes.vision.folders import pictures_in

if TYPE_CHECKING:
    from edgekit.exporters.drafts.trial_text import TrialFile

_T = TypeVar("_T")

log = logging.getLogger("edgekit")


@lists_options
def export(
    model: AnyPath,
    output: AnyPath,
    *,
    revision: str | None = None,
    progress: bool = True,
    **given: Unpack[ExportOptions],
) -> Path:
    """Writes a Hugging Face model, given by hub id or folder, as a bundle in the new or empty folder `output`.

    The model may be in GGUF: a file, or owner/name:TAG. It may also be a bundle, which is then copied with the
    drafters and trimming that are asked for. It may be a LoRA adapter, or have one merged in with `adapter`.
    A decoder that Optimum has exported is wrapped.
    `variants` maps names to options that replace the common ones, and each is written to `output / name`.
    `edgekit export --help` describes every option.
    """
    # Imported here because the ONNX libraries take over a second, and running a bundle needs none of them.
    from edgekit.exporters.drafts.additions import NO_DRAFT, Additions
    from edgekit.exporters.optimum_onnx import optimum_file, wrap
    from edgekit.exporters.pipeline import Extras, export_checkpoint, extend_bundle
    from edgekit.exporters.source_model import Original
    from edgekit.exporters.sources.hub import Source
    from edgekit.exporters.variant import Calibration, read_variants
    from edgekit.exporters.writers.staged_folder import check_destination
    from edgekit.exporters.writers.tensorrt import tensorrt_options
    from edgekit.planning.export_choices import choose_for

    options = checked(ExportOptions, given)
    adapter, calibrate, draft = options["adapter"], options["calibrate"], options["draft"]
    device, format, context, engines = options["device"], options["format"], options["context"], options["engines"]
    name, wanted = at_revision(os.fspath(model), revision), read_variants(options)
    is_own_text, system = calibrate is None or calibrate == "auto", _system(options["system"])
    text = None if is_own_text else LongText(user_path(calibrate or ""), system)
    calibration = Calibration(
        text.chats_and_pieces if text else None, options["calibration_tokens"], calibrate is not None
    )
    weight_options = (*declared(VariantOptions), "calibrate", "calibration_tokens", "variants", "adapter")
    changes_weights = options["text_only"] or any(options.get(x) is not None for x in (*weight_options, "vision_quant"))
    defaults = {name: value for name in ("context", "image_tokens") if (value := options.get(name)) is not None}
    sources = [os.fspath(source) for source in ([draft] if isinstance(draft, str | os.PathLike) else draft or ())]
    corpus = None if options["draft_corpus"] is None else LongText(user_path(options["draft_corpus"]), system)
    domain = None if options["vocab_from"] is None else LongText(user_path(options["vocab_from"])).pieces
    added, keeps_own = [source for source in sources if source != NO_DRAFT], NO_DRAFT not in sources
    records, trial = corpus.records if corpus else None, _trial_file(options["prompts"], text, corpus, system)
    additions = Additions(
        added,
        options["draft_vocab"],
        records,
        domain,
        options["draft_corpus_all"],
        keeps_own,
        trial,
        options["vocab_size"],
    )
    bars = progress_bar if progress else no_progress
    with _path_errors(output):
        folder = Path(os.path.realpath(user_path(output)))
        base = Bundle(user_path(model)) if is_bundle(user_path(model)) else None
        if base and changes_weights:
            raise InputError(
                f"{model} is already a bundle. Drafters or a format can be added to it, but for another precision "
                "or for pruning, export from the original checkpoint."
            )
        if base and not (additions or sources or format or defaults or engines or device):
            raise InputError(f"{model} is already a bundle, and runs as it is. Name a drafter or a format to add.")
        inherited = base.manifest.options.get(TENSORRT) if base else None
        tensorrt = tensorrt_options(format, context if device is None else None, engines, inherited)
        extras = Extras(
            additions, tensorrt, options["warm_seconds"], defaults, options["text_only"], options["vision_quant"]
        )
        check_destination(folder)
        source = None if base else Source(name)
        if source and (onnx_file := optimum_file(source)):
            if changes_weights or additions or tensorrt or device or options["image_tokens"]:
                raise InputError(f"{name} is an ONNX model, which is wrapped as it is. It takes only `context`.")
            wrap(source, onnx_file, folder, extras.options)
            return folder
        if device is not None:
            wanted, extras = choose_for(os.fspath(device), name, wanted, extras, context, bars)
        if tensorrt:
            tensorrt.check_library()  # after the device, which may be one that cannot load its engines
        if source:
            original = Original(source, os.fspath(adapter) if adapter else None, extras.options.get("context"))
            export_checkpoint(original, folder, wanted, calibration, extras, bars)
        elif base:
            extend_bundle(base, folder, extras, bars)
    return folder


@lists_options
def train(model: AnyPath, output: AnyPath, *, progress: bool = True, **given: Unpack[TrainOptions]) -> Path:
    """Trains a drafter for a bundle, and saves it in `output` for `export(..., draft=output)`.

    The method "recover" instead distils the original, `source`, into a copy of a pruned or quantized bundle.
    A run that was cut short resumes. `edgekit train --help` describes every option.
    """
    options = checked(TrainOptions, given)
    try:
        from edgekit.exporters.training.drafter import train_drafter
        from edgekit.exporters.training.recipe import RECOVER, Recipe
        from edgekit.exporters.training.recovery import recover
    except ModuleNotFoundError as error:
        raise BackendError(f"Training needs {error.name}: {extra_hint('train')}") from error

    prompts, samples = options["prompts"], options["samples"]
    paths = {"init": options["init"], "source": options["source"], "adapter": options["adapter"]}
    parsed: dict[str, Any] = {name: None if path is None else os.fspath(path) for name, path in paths.items()}
    system = _system(options["system"])
    if system is not None and prompts is None:
        raise InputError("system applies to the records of a file. Name one with --prompts.")
    parsed["prompts"] = [] if prompts is None else read_questions(user_path(prompts), system)
    parsed["samples"] = None if samples is None else user_path(samples)
    parsed["images"] = [] if options["images"] is None else pictures_in(user_path(options["images"]))
    if options["image_tokens"] and not parsed["images"]:
        raise InputError("image_tokens applies to pictures. Name a folder of them with --images.")
    recipe = Recipe(**{key: x for key, x in {**options, **parsed}.items() if key not in ("system", "image_tokens")})
    with _path_errors(output):
        bundle = Bundle(find_bundle(os.fspath(model)), image_tokens=options["image_tokens"])
        folder = user_path(output).resolve()
        if recipe.images:
            bundle.require_vision()
        run = recover if recipe.method == RECOVER else train_drafter
        run(bundle, folder, recipe, progress_bar if progress else no_progress)
    return folder


@lists_options
def load(model: AnyPath, *, revision: str | None = None, **given: Unpack[LoadOptions]) -> Model:
    """Opens a bundle. A checkpoint, by hub id or folder, or a GGUF file is exported with the defaults first, once.

    A bundle on the Hub is downloaded, or updated.

    `edgekit serve --help` describes every option.
    """
    options = checked(LoadOptions, given)  # before an export, which may take minutes
    check_backend_choice(options["backend"], options["gpu"], options["offload"])
    return Model(open_found(find(at_revision(os.fspath(model), revision)), partial(Session, **options)))


def open_found(found: Found, open_folder: Callable[[Path], _T]) -> _T:
    """An update that does not open gives way to the bundle that did."""
    try:
        opened = open_folder(found.folder)
    except EdgekitError as error:
        if not found.earlier:
            raise
        log.warning(
            "The update %s does not load, so %s stays. %s", found.folder.name[:7], found.earlier.name[:7], error
        )
    else:
        found.note_loaded()
        return opened
    return open_folder(found.earlier)


def _trial_file(
    prompts: AnyPath | None, calibration: LongText | None, corpus: LongText | None, system: str | None
) -> "TrialFile | None":
    from edgekit.exporters.drafts.trial_text import CALIBRATION_TEXT, CORPUS_TEXT, PROMPTS_TEXT, TrialFile

    if prompts is not None:
        questions = read_questions(user_path(prompts), system)
        return TrialFile(PROMPTS_TEXT, lambda has_template: iter(questions), is_required=True)
    file = calibration or corpus
    if system is not None and (not file or all(isinstance(piece, str) for piece in file.chats_and_pieces())):
        raise InputError("system applies to chats. Name a file of them with --prompts, --calibrate or --draft-corpus.")
    name, is_required = CALIBRATION_TEXT if calibration else CORPUS_TEXT, system is not None and not calibration
    return TrialFile(name, file.chats_and_pieces, is_required) if file else None


def _system(text: object) -> str | None:
    if not isinstance(text, str | None):
        raise InputError(f"system must be a string, not {type(text).__name__}.")
    return text


@contextmanager
def _path_errors(output: AnyPath = "a path") -> Iterator[None]:
    """Reports an OSError. One that names no file is a failed write."""
    try:
        yield
    except OSError as error:
        raise path_error(f"Cannot use {error.filename or output}", error) from error


def find_bundle(model: str) -> Path:
    if not (found := find(model)).earlier:  # an update must first prove that it loads
        found.note_loaded()
    return found.folder


@_path_errors()
def find(model: str) -> Found:
    """The bundle that a name stands for, which is downloaded or exported if it must be."""
    if is_bundle(folder := user_path(model)):
        return Found(folder)
    if not is_bundle(cached := cached_bundle_path(model)):
        if published := find_published(model):
            return published
        earlier = outdated_export(model, cached)
        try:
            export(earlier.model if earlier else model, cached)
        except (CheckpointError, ResourceError) as error:  # as with no network, or a read-only cache
            if not earlier:
                raise
            log.warning("Using an earlier edgekit's export, which may lack generation settings and vision. %s", error)
            return Found(earlier.folder)
        except InputError:
            if not is_bundle(cached):  # or another process has just finished the same export
                raise
        remove_earlier_exports(cached)
        log.info("Exported %s to %s for later runs.", model, cached)
    return Found(cached)
