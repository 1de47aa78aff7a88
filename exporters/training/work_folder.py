"""A training run's hidden folder, from which it resumes, and files that appear whole or not at all."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgekit.errors import InputError
from edgekit.exporters.config import read_json

WORK = ".training"
STATE, FRESH_HEAD, SAMPLES = "state.pt", "fresh", "samples"


@contextmanager
def claim(folder: Path, recipe: dict[str, object]) -> Iterator[None]:
    """Holds `folder` for one run, and removes its work if the block succeeds."""
    work, record = folder / WORK, folder / WORK / "recipe.json"
    is_taken = folder.exists() and (not folder.is_dir() or any(path != work for path in folder.iterdir()))
    if is_taken and not record.exists():
        raise InputError(f"{folder} exists and is not an empty folder. Choose another, or remove it.")
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another run is training in {folder}.") from error
        begun = read_json(record) if (work / FRESH_HEAD).exists() or (work / STATE).exists() else {}
        for key, value in begun.items():
            if recipe.get(key) != value:
                raise InputError(
                    f"{folder} holds an unfinished run with another {key}: {value}. Repeat it, or use another folder."
                )
        with replacing(record) as partial:
            partial.write_text(json.dumps(recipe), encoding="utf-8")
        yield
        shutil.rmtree(work)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
