"""The two entry points: export a model, and load one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import InputError
from edgekit.model import Model
from edgekit.model_cache import cached_bundle_path, remove_earlier_exports
from edgekit.progress import no_progress, progress_bar
from edgekit.runtimes.backends import check_backend_choice
from edgekit.runtimes.bundle import is_bundle
from edgekit.runtimes.checks import user_path
from edgekit.runtimes.session import Session

WARM_SECONDS = 30.0

log = logging.getLogger("edgekit")


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    quant: str = "int4",
    group_size: int | None = None,
    head_quant: str | None = None,
    warm_seconds: float = WARM_SECONDS,
    progress: bool = True,
) -> Path:
    """Writes a Hugging Face model, given by hub id or folder, as a bundle in the new or empty folder `output`.

    `warm_seconds` bounds the time spent on the drafter's starting table, which affects speed and never the text.
    """
    # Imported here because the ONNX libraries take over a second, and running a bundle needs none of them.
    from edgekit.exporters.pipeline import export_bundle
    from edgekit.exporters.precision import Precision

    precision = Precision(quant, group_size, head_quant)
    with _path_errors():
        if is_bundle(user_path(model)):
            raise InputError(f"{model} is already a bundle. Export from the original checkpoint.")
        folder = Path(os.path.realpath(user_path(output)))
        export_bundle(os.fspath(model), folder, precision, warm_seconds, progress_bar if progress else no_progress)
    return folder


def load(
    model: str | os.PathLike[str],
    *,
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
    gpu: int | None = None,
) -> Model:
    """Opens a bundle. A hub id or a checkpoint folder is exported with the defaults first, once."""
    check_backend_choice(backend, gpu)
    return Model(Session(find_bundle(os.fspath(model)), backend, context, threads, memory_limit, gpu=gpu))


@contextmanager
def _path_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot use {error.filename or 'a path'}: {error.strerror}.") from error


@_path_errors()
def find_bundle(model: str) -> Path:
    if is_bundle(folder := user_path(model)):
        return folder
    if not is_bundle(cached := cached_bundle_path(model)):
        try:
            export(model, cached)
        except InputError:
            if not is_bundle(cached):  # or another process has just finished the same export
                raise
        remove_earlier_exports(cached)
        log.info("Exported %s to %s for later runs.", model, cached)
    return cached
