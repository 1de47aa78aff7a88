"""edgekit.json: what a bundle is, where it came from, and the hash of each of its files."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from edgekit.errors import BundleError
from edgekit.profiles.files import FileRecord

FORMAT_VERSION = 1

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


@dataclass(frozen=True)
class Manifest:
    source: dict[str, Any]
    """For people to read: the checkpoint's name, revision, architecture and RoPE settings."""
    options: dict[str, Any]
    max_context: int
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    """What the chat template may refer to, such as `bos_token`."""
    files: dict[str, FileRecord]
    drafts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def default_context(self) -> int:
        """An export for a device sets it."""
        return int(min(self.options.get("context", DEFAULT_CONTEXT), self.max_context))

    @property
    def has_short_rope(self) -> bool:
        rope = self.source.get("rope")
        return isinstance(rope, dict) and rope.get("rope_type") == "longrope" and not rope.get("uses_long_factor")

    def write(self, folder: Path) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)
        (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"The bundle {folder} has format version {version}, and this edgekit reads up to "
                    f"{FORMAT_VERSION}. Upgrade edgekit, or export the model again."
                )
            return cls._from_json(content)
        except OSError as error:
            raise damaged(folder, f"{MANIFEST} cannot be read ({error.strerror})") from error
        except KeyError as error:
            raise damaged(folder, f"{MANIFEST} lacks {error}") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(folder, f"{MANIFEST} is not valid ({error})") from error

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> "Manifest":
        for entry in fields(cls):
            if type(content[entry.name]) is not (get_origin(entry.type) or entry.type):
                raise TypeError(f"{entry.name} has the wrong type")
        if content["max_context"] < 1 or not all(type(token) is int for token in content["stop_tokens"]):
            raise ValueError("max_context must be positive and stop_tokens must be token ids")
        if type(context := content["options"].get("context", DEFAULT_CONTEXT)) is not int or context < 2:
            raise ValueError("the context in its options must be at least 2")
        if strays := [name for name in content["files"] if Path(name).name != name.removeprefix(f"{TENSORRT}/")]:
            raise ValueError(f"{strays[0]!r} is not directly in the folder")
        values = {entry.name: content[entry.name] for entry in fields(cls)}
        values["files"] = {name: FileRecord(**record) for name, record in content["files"].items()}
        return cls(**values)


def damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {folder} is damaged: {cause}. Delete it, and copy or export it again.")
