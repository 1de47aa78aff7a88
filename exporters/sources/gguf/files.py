"""Which of a folder's or a repository's files make up one GGUF model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from edgekit.errors import CheckpointError

SUFFIX = ".gguf"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_TAG = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?16|FP?32|MXFP4|NVFP4)\w*", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|(^|/)mtp-|(^|[/.])imatrix[^/.]*\.gguf$", re.IGNORECASE)
_OTHER_WEIGHTS = (".safetensors", ".bin", ".onnx")


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, from that of any one."""
    count = int(found[2]) if (found := _PART.search(name)) else 0
    return [_PART.sub(rf"-{part + 1:05}-of-\2", name) for part in range(count)] or [name]


def local_parts(path: Path) -> list[Path]:
    """The parts of the model that a file belongs to, or that a folder holds. A checkpoint's folder has none."""
    if not path.is_dir():
        return [path.with_name(name) for name in parts_of(path.name)]
    models = _models([each.name for each in path.glob("*") if each.is_file()], is_tagged=False)
    if len(models) > 1:
        raise CheckpointError(f"{path} holds several GGUF models. Name one of these files: {', '.join(models)}.")
    return [path / name for model in models for name in parts_of(model)]


def tagged_parts(repository: str, names: Iterable[str], tag: str | None) -> list[str]:
    """The parts of the repository's model that has this tag or file name. A checkpoint's repository has none."""
    models = _models(list(names), bool(tag))
    if tag and not models:
        raise CheckpointError(f"{repository} has no GGUF files, so the tag {tag} cannot apply to it.")
    matches = _matching(models, tag) if tag else models
    if len(matches) == 1 or not models:
        return [name for model in matches for name in parts_of(model)]
    listed = matches or models
    tags = [*map(_tag_of, listed)]
    lack = f"several GGUF models{f' for {tag}' * bool(tag)}" if matches else f"no GGUF model for {tag}"
    choices = ", ".join(tags if len(set(tags)) == len(tags) else listed)
    raise CheckpointError(f"{repository} has {lack}. Name one as {repository}:TAG, with one of these: {choices}.")


def _models(names: list[str], is_tagged: bool) -> list[str]:
    """Each model's first part. Unless a tag asks for GGUF, other weights beside it win."""
    if not is_tagged and any(name.endswith(_OTHER_WEIGHTS) for name in names):
        return []
    firsts = sorted({_PART.sub(r"-00001-of-\2", name) for name in names if name.lower().endswith(SUFFIX)})
    return [name for name in firsts if not _COMPANION.search(name)] or firsts


def _matching(models: list[str], tag: str) -> list[str]:
    exact = [name for name in models if tag.lower() in (name.lower(), _tag_of(name).lower())]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return exact or [name for name in models if word.search(name)]


def _tag_of(name: str) -> str:
    return str([name, *_TAG.findall(PurePosixPath(name).name)][-1])
