"""A prompt's KV cache in a safetensors file. A backend other than its writer can use only the tokens."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from edgekit.errors import InputError
from edgekit.profiles.atomic_files import UserFile
from edgekit.runtimes.backends.checkpoints import Checkpoint, Snapshot
from edgekit.runtimes.backends.picture_tokens import PictureToken
from edgekit.runtimes.decoding.prefix_cache import Prefix
from edgekit.runtimes.drafters.contract import DraftState
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.vision.pictures import Picture, SavedPicture

FORMAT_VERSION = 3
"""Version 1 had no checkpoints, and gives only its tokens. Version 3 may have pictures, with their pixels."""
_KEY, _TARGET = "edgekit_prefix", ""
PREFIX_FILE = UserFile("a saved prefix", rb'.{8}\{"__metadata__":\{("sha256":"\w+",)?"edgekit_prefix":')


class Origin(NamedTuple):
    tokenizer: str
    computed_by: str
    """Identifies the weights, the kernels and the device that computed the cache."""


def write_prefix(path: Path, prefix: Prefix, origin: Origin, pictures: list[Picture]) -> None:
    snapshots = {_TARGET: prefix.target} | {name: state.cache for name, state in prefix.drafts.items()}
    arrays = {f"{name}/{index}": part for name, each in snapshots.items() for index, part in enumerate(each.cache)}
    points: dict[str, list[object]] = {name: [] for name in snapshots}
    for name, snapshot in snapshots.items():
        for number, (*place, memory) in enumerate(snapshot.checkpoints):
            points[name].append([*place, len(memory)])
            arrays |= {f"{name}/checkpoint.{number}/{index}": part for index, part in enumerate(memory)}
    arrays |= {f"/picture.{number}": np.stack(picture.tiles) for number, picture in enumerate(pictures)}
    facts = {
        "format_version": FORMAT_VERSION,
        "origin": origin,
        "caches": {name: [_stored(each.tokens), len(each.cache)] for name, each in snapshots.items()},
        "checkpoints": points,
        "pictures": [picture.source for picture in pictures],
        "texts": {name: _stored(state.text) for name, state in prefix.drafts.items()},
    }
    metadata = {_KEY: json.dumps(facts), "sha256": _digest(json.dumps(facts), arrays)}
    PREFIX_FILE.write(path, safetensors.numpy.save(arrays, metadata))


def read_prefix(path: Path) -> tuple[Prefix, Origin, list[SavedPicture]]:
    try:
        path.open("rb").close()  # safetensors calls any file that it cannot open missing
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            facts = json.loads(metadata[_KEY])
            if (version := facts["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"it has format version {version}, and this edgekit reads up to {FORMAT_VERSION}")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dictionary)
        if _digest(metadata[_KEY], arrays) != metadata["sha256"]:
            raise ValueError("it does not match its hash")
        snapshots = {
            name: Snapshot(
                _tokens(tokens), [arrays[f"{name}/{at}"] for at in range(parts)], _checkpoints(name, facts, arrays)
            )
            for name, (tokens, parts) in facts["caches"].items()
        }
        drafts = {name: DraftState(snapshots[name], _tokens(text)) for name, text in facts["texts"].items()}
        origin = Origin(*facts["origin"])
        origin = origin if version > 1 else origin._replace(computed_by="")
        return Prefix(snapshots[_TARGET], drafts), origin, _pictures(facts, arrays)
    except KeyError as error:
        raise InputError(f"{path} is not a saved prefix: it lacks {error}.") from error
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot use the prefix {path}: {error}.") from error


def _stored(tokens: list[int]) -> list[object]:
    return [[int(each), each.key, each.span] if isinstance(each, PictureToken) else each for each in tokens]


def _tokens(stored: list[Any]) -> list[int]:
    return [PictureToken(*each) if isinstance(each, list) else each for each in stored]


def _checkpoints(name: str, facts: dict[str, Any], arrays: dict[str, Array]) -> tuple[Checkpoint, ...]:
    return tuple(
        Checkpoint._make([*place, [arrays[f"{name}/checkpoint.{number}/{index}"] for index in range(parts)]])
        for number, (*place, parts) in enumerate(facts.get("checkpoints", {}).get(name, ()))
    )


def _pictures(facts: dict[str, Any], arrays: dict[str, Array]) -> list[SavedPicture]:
    pictures = []
    for number, (width, height, limit) in enumerate(facts.get("pictures", ())):
        if not all(isinstance(size, int) and 0 < size < 1 << 31 for size in (width, height, limit)):
            raise ValueError("a picture's size is impossible")
        pictures.append(SavedPicture((width, height, limit), arrays[f"/picture.{number}"]))
    return pictures


def _digest(facts: str, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(facts.encode())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()
