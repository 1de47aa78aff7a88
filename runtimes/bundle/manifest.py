"""edgekit.json: what a bundle is, where it came from, and the hash of each of its files."""

import json
import os
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from edgekit.errors import BundleError
from edgekit.profiles.files import FileRecord
from edgekit.runtimes.bundle.limits import MOST_FILES, check_nesting, check_shape, largest_size

FORMAT_VERSION = 2
"""Version 2 adds `generation`. A bundle without that is written as version 1, which earlier releases open."""

MANIFEST = "edgekit.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
RECYCLING_TABLE = "recycling.safetensors"
DRAFT_VOCABULARIES = "draft_vocabularies.safetensors"
CORPUS = "corpus.safetensors"
REFERENCE = "reference.safetensors"
GRAPH_SUFFIX = ".onnx"
TENSORRT = "tensorrt"
"""A folder of derived files, and the entry of the options that they were made with."""
WRAPPED = "wrapped"
"""Among the options: the target is a model that Optimum has exported."""
SPARSE = "2:4"
"""Among the options' ways of pruning: two of every four weights are zero."""

DEFAULT_CONTEXT = 4096

_FILE_NAME = re.compile(rf"({TENSORRT}/)?\w[\w.+-]{{0,200}}", re.ASCII)
_TEXT, _COUNT, _NUMBER = (str,), (int,), (int, float)
GENERATION_SHAPE = {
    **{"temperature?": _NUMBER, "top_k?": _COUNT, "top_p?": _NUMBER, "min_p?": _NUMBER, "repetition_penalty?": _NUMBER},
    **{"suppress_tokens?": [_COUNT], "begin_suppress_tokens?": [_COUNT], "bad_words_ids?": [[_COUNT]]},
}
_SHAPE = {
    "generation?": GENERATION_SHAPE,
    "source": {
        **{"layers?": _COUNT, "dropped_layers?": [_COUNT], "unpruned_layer?": [_COUNT] * 3, "stream_scale?": _NUMBER},
        "rope?": {"rope_type": _TEXT, "rope_theta": _NUMBER},
    },
    "options": {
        **{"quant?": _TEXT, "head_quant?": _TEXT, "group_size?": _COUNT, "prune?": [_TEXT], "imported?": _TEXT},
        "calibration?": {"text": _TEXT, "tokens": _COUNT},
        "recovery?": {"steps": _COUNT, "held_out_kl": [_NUMBER] * 2},
        f"{TENSORRT}?": {"context?": _COUNT},
    },
    **{"max_context": _COUNT, "stop_tokens": [_COUNT], "special_tokens": {}, "files": {}, "drafts": [{}]},
}


@dataclass(frozen=True)
class Manifest:
    source: dict[str, Any]
    """The checkpoint's name, revision, architecture and RoPE settings, and the identity of its weights."""
    options: dict[str, Any]
    max_context: int
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    """What the chat template may refer to, such as `bos_token`."""
    files: dict[str, FileRecord]
    drafts: list[dict[str, Any]] = field(default_factory=list)
    generation: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's sampling settings and banned tokens, under transformers' names."""

    @property
    def default_context(self) -> int:
        """An export for a device sets it."""
        return int(min(self.options.get("context", DEFAULT_CONTEXT), self.max_context))

    @property
    def has_short_rope(self) -> bool:
        rope = self.source.get("rope")
        return isinstance(rope, dict) and rope.get("rope_type") == "longrope" and not rope.get("uses_long_factor")

    def write(self, folder: Path) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION if self.generation else 1, **asdict(self)}, indent=1)
        (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            if fault := stray_or_large(folder, MANIFEST):
                raise damaged(folder, f"{MANIFEST} {fault}")
            content = json.loads((folder / MANIFEST).read_bytes())
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"The bundle {folder} has format version {version}, and this edgekit reads up to "
                    f"{FORMAT_VERSION}. Upgrade edgekit, or export the model again."
                )
            return cls._from_json(content)
        except FileNotFoundError as error:
            raise damaged(folder, f"{MANIFEST} is missing") from error
        except OSError as error:
            raise unreadable(folder / MANIFEST, error) from error
        except KeyError as error:
            raise damaged(folder, f"{MANIFEST} lacks {error}") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(folder, f"{MANIFEST} is not valid ({error})") from error

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> "Manifest":
        check_nesting(content)
        check_shape(content, _SHAPE, "it")
        if not 0 < content["max_context"] < 2**31 or not all(0 <= token < 2**31 for token in content["stop_tokens"]):
            raise ValueError("max_context must be positive and stop_tokens must be token ids")
        if len(content["files"]) > MOST_FILES:
            raise ValueError(f"it lists more than {MOST_FILES} files")
        for record in content["files"].values():
            check_shape(record, {"size": _COUNT, "sha256": _TEXT}, "a file's record")
        if type(context := content["options"].get("context", DEFAULT_CONTEXT)) is not int or context < 2:
            raise ValueError("the context in its options must be at least 2")
        if strays := [name for name in content["files"] if not _FILE_NAME.fullmatch(name)]:
            raise ValueError(f"{strays[0]!r} is not directly in the folder")
        values = {entry.name: content[entry.name] for entry in fields(cls) if entry.name != "generation"}
        generation = content.get("generation") or {}
        values["generation"] = {key: value for key, value in generation.items() if value is not None}
        values["files"] = {name: FileRecord(**record) for name, record in content["files"].items()}
        return cls(**values)


def stray_or_large(folder: Path, name: str) -> str | None:
    """In words that follow the name. The Hugging Face cache links a model's files to its `blobs`."""
    path, home = Path(os.path.realpath(folder / name)), Path(os.path.realpath(folder))
    if not path.is_relative_to(home) and (path.parent, home.parent.name) != (home.parent.parent / "blobs", "snapshots"):
        return "is a link that leaves the folder"
    if path.exists() and not path.is_file():
        return "is not a plain file"
    if path.exists() and path.stat().st_size > (limit := largest_size(name)):
        return f"is larger than the limit of {limit / 2**20:.0f} MiB"
    return None


def damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}. Delete it, and copy or export it again.")


def unreadable(path: Path, error: OSError) -> BundleError:
    return BundleError(f"Cannot read {path}: {error.strerror}.")
