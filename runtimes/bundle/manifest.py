"""edgekit.json: what a bundle is, where it came from, and the hash of each of its files."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from edgekit.errors import BundleError
from edgekit.profiles.files import FileRecord
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.bundle.limits import DEEPEST, MOST_FILES, largest_size, nesting
from edgekit.runtimes.bundle.vision import MOST_IMAGE_TOKENS, VisionSpec

FORMAT_VERSION = 3
"""Version 2 adds `generation`, and 3 `vision`. A bundle gets the oldest that fits, so that earlier releases open it."""

MANIFEST = "edgekit.json"
WEIGHTS = "weights.bin"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_USE_TEMPLATE = "tool_use.jinja"
RESPONSE_TEMPLATE = "response_template.json"
TEXT_FILES = (TOKENIZER, CHAT_TEMPLATE, TOOL_USE_TEMPLATE, RESPONSE_TEMPLATE)
RECYCLING_TABLE = "recycling.safetensors"
NGRAM_TABLE = "ngrams.safetensors"
WARM_TABLES = (RECYCLING_TABLE, NGRAM_TABLE)
DRAFT_VOCABULARIES = "draft_vocabularies.safetensors"
CORPUS = "corpus.safetensors"
REFERENCE = "reference.safetensors"
GRAPH_SUFFIX = ".onnx"
TENSORRT = "tensorrt"
"""The subfolder of TensorRT's files, and the key in `options` of the settings that they were made with."""
WRAPPED = "wrapped"
"""A key in `options`, present if the target is an ONNX model that Optimum has exported."""
SPARSE = "2:4"
"""A value in `options["prune"]`: two of every four weights are zero."""

DEFAULT_CONTEXT = 4096

_FILE_NAME = re.compile(rf"({TENSORRT}/)?\w[\w.+-]{{0,200}}", re.ASCII)


class Generation(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    suppress_tokens: list[int] | None
    begin_suppress_tokens: list[int] | None
    bad_words_ids: list[list[int]] | None


class _Rope(TypedDict):
    rope_type: str
    rope_theta: float


class _Source(TypedDict, total=False):
    layers: int | None
    dropped_layers: list[int] | None
    unpruned_layer: tuple[int, int, int] | None
    stream_scale: float | None
    rope: _Rope | None


class _Calibration(TypedDict):
    text: str
    tokens: int


class _Recovery(TypedDict):
    steps: int
    held_out_kl: tuple[float, float]


class _TensorRt(TypedDict, total=False):
    context: int | None


class _Options(TypedDict, total=False):
    quant: str | None
    head_quant: str | None
    group_size: int | None
    prune: list[str] | None
    imported: str | None
    context: Annotated[int, Meta(ge=2)]
    image_tokens: Annotated[int, Meta(ge=1, le=MOST_IMAGE_TOKENS)]
    calibration: _Calibration | None
    recovery: _Recovery | None
    tensorrt: _TensorRt | None


class _Schema(msgspec.Struct):
    """What Manifest's own types leave open. It only validates, so unknown keys in these sections survive."""

    format_version: int
    source: _Source
    options: _Options
    drafts: list[DraftSpec]
    generation: Generation | None = None


@dataclass(frozen=True)
class Manifest:
    source: dict[str, Any]
    """The checkpoint's name, revision, architecture and RoPE settings, and the identity of its weights."""
    options: dict[str, Any]
    max_context: Annotated[int, Meta(gt=0, lt=2**31)]
    stop_tokens: list[Annotated[int, Meta(ge=0, lt=2**31)]]
    special_tokens: dict[str, str]
    """What the chat template may refer to, such as `bos_token`."""
    files: Annotated[dict[str, FileRecord], Meta(max_length=MOST_FILES)]
    drafts: list[dict[str, Any]] = field(default_factory=list)
    generation: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's sampling settings and banned tokens, under transformers' names."""
    vision: VisionSpec | None = None

    @property
    def default_context(self) -> int:
        """The context length if the user names none. An export for a device sets its own."""
        return int(min(self.options.get("context", DEFAULT_CONTEXT), self.max_context))

    @property
    def has_short_rope(self) -> bool:
        rope = self.source.get("rope")
        return isinstance(rope, dict) and rope.get("rope_type") == "longrope" and not rope.get("uses_long_factor")

    def write(self, folder: Path) -> None:
        content = {key: value for key, value in asdict(self).items() if value is not None}
        text = json.dumps({"format_version": 3 if self.vision else 2 if self.generation else 1, **content}, indent=1)
        (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            if fault := stray_or_large(folder, MANIFEST):
                raise damaged(folder, f"{MANIFEST} {fault}")
            # msgspec's own parser would refuse the NaN and the lone surrogates that json may have written.
            content = msgspec.convert(json.loads((folder / MANIFEST).read_bytes()), dict)
            if isinstance(version := content.get("format_version"), int) and version > FORMAT_VERSION:
                raise BundleError(
                    f"The bundle {folder} has format version {version}, and this edgekit reads up to "
                    f"{FORMAT_VERSION}. Upgrade edgekit, or export the model again."
                )
            return cls._from_json(content)
        except FileNotFoundError as error:
            raise damaged(folder, f"{MANIFEST} is missing") from error
        except OSError as error:
            raise unreadable(folder / MANIFEST, error) from error
        except (ValueError, RecursionError) as error:
            raise damaged(folder, f"{MANIFEST} is not valid ({error})") from error

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> "Manifest":
        if nesting(content) > DEEPEST:
            raise ValueError(f"it is nested more than {DEEPEST} deep")
        msgspec.convert(content, _Schema)
        generation = {key: value for key, value in (content.get("generation") or {}).items() if value is not None}
        manifest = msgspec.convert(content | {"generation": generation}, cls)
        if strays := [name for name in manifest.files if not _FILE_NAME.fullmatch(name)]:
            raise ValueError(f"{strays[0]!r} is not directly in the folder")
        return manifest


def stray_or_large(folder: Path, name: str) -> str | None:
    """Why a file is unsafe to read, in words that follow its name. Links to the Hub cache's `blobs` are safe."""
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
