"""A bundle: a folder of graphs, weights, tokenizer and drafter tables, checked as it is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import safetensors.numpy
from tokenizers import Tokenizer

from edgekit.errors import BundleError, InputError
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.bundle.cache_options import with_budget, with_quantized_caches
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.bundle.format_1 import with_derived_blocks
from edgekit.runtimes.bundle.limits import check_tables
from edgekit.runtimes.bundle.manifest import (
    CHAT_TEMPLATE,
    DRAFT_VOCABULARIES,
    GRAPH_SUFFIX,
    MANIFEST,
    TEXT_FILES,
    TOKENIZER,
    WEIGHTS,
    WRAPPED,
    Manifest,
    damaged,
    stray_or_large,
    unreadable,
)
from edgekit.runtimes.bundle.onnx_reader import UnknownOperationError, parse_model, read_graph
from edgekit.runtimes.bundle.vision import DEFAULT_IMAGE_TOKENS, LEFT_OUT
from edgekit.runtimes.bundle.weight_file import WeightFile
from edgekit.runtimes.bundle.wrapped import wrapped_graph
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, VISION, Graph, mapped_weights
from edgekit.runtimes.ir.shapes import check_graph, matmul_bytes
from edgekit.runtimes.ir.weights import Weight
from edgekit.runtimes.lazy import lazy_property


def is_bundle(path: Path) -> bool:
    """Also true for a bundle that has lost its manifest, so that it is reported as damaged."""
    return any((path / name).is_file() for name in (MANIFEST, TARGET + GRAPH_SUFFIX))


@contextmanager
def _naming_faults(folder: Path, file: str) -> Iterator[None]:
    try:
        yield
    except UnknownOperationError as error:
        raise BundleError(
            f"The bundle {folder} needs a newer edgekit: {file} uses {error}. Upgrade edgekit."
        ) from error
    except (ValueError, LookupError, OverflowError) as error:
        raise damaged(folder, f"{file} is not a valid graph ({error})") from error


class Bundle:
    matches_files = True
    """False for a copy whose graphs have been changed in memory."""
    is_wrapped = False
    kv: str | None = None
    kv_budget = 0
    image_tokens = 0
    """The limit on a picture's tokens, or 0 for a model that takes only text."""
    trusts_engines = False
    """Whether the user allows the TensorRT engines inside it, which are native code, to be loaded."""

    def __init__(
        self,
        folder: Path,
        *,
        rehash: bool = False,
        kv: str | None = None,
        kv_budget: int | None = None,
        trust_engines: bool = False,
        image_tokens: int | None = None,
    ) -> None:
        """`kv` is a quantized type that replaces that of all the graphs' caches."""
        self.folder, self.kv, self.trusts_engines = folder, kv, trust_engines
        self.manifest = Manifest.read(folder)
        self.is_wrapped = WRAPPED in self.manifest.options
        self._check_files(rehash)
        self._arrays: dict[str, dict[str, Array]] = {}
        self.graphs: dict[str, Graph] = {}
        self.weights: dict[str, Weight] = {}
        self.weight_file = WeightFile(folder / WEIGHTS)
        for name in self._graph_files():
            with _naming_faults(folder, name):
                model = parse_model(folder / name)
                graph, weights = (wrapped_graph(model), {}) if self.is_wrapped else read_graph(model, self.weight_file)
            self.graphs[name.removesuffix(GRAPH_SUFFIX)] = graph
            for key, weight in weights.items():
                if self.weights.setdefault(key, weight).shape != weight.shape:
                    raise damaged(folder, f"its graphs disagree on the shape of {key}")
        for name, graph in () if self.is_wrapped else self.graphs.items():
            with _naming_faults(folder, name + GRAPH_SUFFIX):
                check_graph(graph, self.weights)
        others = (call for graph in self.graphs.values() for call in graph.calls if call.function != "MappedEmbed")
        if loaded := self.mapped_tables.intersection(name for call in others for name in call.inputs):
            raise damaged(folder, f"{min(loaded)} is a mapped table, and has another use too")
        if not self.target.blocks:
            self.graphs[TARGET] = with_derived_blocks(
                self.target, {*(self.manifest.source.get("dropped_layers") or ())}
            )
        self._use_rings()
        if kv:
            self.graphs = with_quantized_caches(self.graphs, kv)
        if not 0 < self.target.vocabulary <= self.target.token_limit:
            raise damaged(folder, "the target has no logits, or more than it has embeddings")
        if self.target.input_width:
            raise damaged(folder, "the target reads states, which nothing gives it")
        self._check_vision()
        if self.manifest.vision:
            self.image_tokens = image_tokens or self.manifest.options.get("image_tokens", DEFAULT_IMAGE_TOKENS)
        self.drafts: dict[str, DraftSpec] = {}
        for entry in self.manifest.drafts:
            try:
                spec = DraftSpec(**entry)
                spec.check(self.graphs)
            except (ValueError, TypeError) as error:
                raise damaged(folder, f"a drafter in {MANIFEST} is not valid ({error})") from error
            self.drafts[spec.name] = spec
        if kv_budget:
            self.graphs = with_budget(self.graphs, self.drafts.values(), kv_budget)
            self.kv_budget = self.target.budgeted.budget if self.target.budgeted else 0

    @property
    def target(self) -> Graph:
        return self.graphs[TARGET]

    @property
    def vision_graphs(self) -> dict[str, Graph]:
        return {name: graph for name, graph in self.graphs.items() if name.startswith(VISION)}

    @property
    def most_patches(self) -> int:
        """The most rows in a run of the vision encoder, or 0 without one."""
        return vision.most_patches(self.image_tokens) if (vision := self.manifest.vision) and self.vision_graphs else 0

    @property
    def block_rows(self) -> int:
        """The most rows of a picture, if they see each other and so must be in one step. Otherwise 0."""
        vision = self.manifest.vision
        return self.most_patches // vision.merge**2 if vision and self.target.has_picture_attention else 0

    @property
    def mapped_tables(self) -> set[str]:
        return mapped_weights(self.graphs)

    @property
    def resident_bytes(self) -> int:
        """The size of the weights that a backend loads, which are all but the mapped tables."""
        return self.weight_bytes - sum(self.weights[name].nbytes for name in self.mapped_tables)

    @property
    def weight_bytes(self) -> int:
        return self.manifest.files[WEIGHTS].size if self.is_wrapped else sum(w.nbytes for w in self.weights.values())

    @property
    def identity(self) -> str:
        """A hash of the graphs and weights."""
        hashes = [self.manifest.files[name].sha256 for name in (WEIGHTS, *self._graph_files())]
        return fingerprint(*hashes, *filter(None, [self.kv, self.kv_budget]))

    @property
    def engine_identity(self) -> str:
        """A hash of all that rewritten graphs and engines hold, which includes trimmed drafters' token ids."""
        ids = self.manifest.files.get(DRAFT_VOCABULARIES)
        return fingerprint(self.identity, ids.sha256) if ids else self.identity

    @property
    def text_identity(self) -> str:
        """A hash of the tokenizer, the chat template and the special tokens."""
        manifest = self.manifest
        texts = [manifest.files.get(name) for name in TEXT_FILES if name in manifest.files or name == CHAT_TEMPLATE]
        return fingerprint(*texts, manifest.special_tokens, manifest.stop_tokens)

    @property
    def cache_holders(self) -> list[Graph]:
        """One graph for each set of caches that a text needs."""
        return list(
            {graph.layout: graph for name, graph in self.graphs.items() if not name.startswith(VISION)}.values()
        )

    def cache_bytes(self, length: int) -> int:
        """All the memory of one text's sequences, in the target and in every drafter."""
        return sum(graph.sequence_bytes(length) for graph in self.cache_holders)

    def picture_bytes(self, rows: int) -> int:
        """The memory of so many rows of encoded pictures."""
        return 4 * rows * self.target.picture_features

    def step_bytes(self, graph: str = TARGET) -> int:
        """What a native backend reads of the matrices, to run the graph on one row."""
        return self.weight_bytes if self.is_wrapped else sum(matmul_bytes(self.graphs[graph], self.weights).values())

    def check_not_replaced(self) -> None:
        """For when all has been read, which may have been from two bundles."""
        self.weight_file.check_unchanged()
        if Manifest.read(self.folder).files != self.manifest.files:
            raise BundleError(f"The bundle {self.folder} was replaced while it was being loaded. Load it again.")

    def require_own_graph(self) -> None:
        if self.is_wrapped:
            raise InputError(f"{self.folder} wraps an ONNX model, which only runs as it is, on the ort-cpu backend.")

    def require_vision(self) -> None:
        if self.manifest.vision:
            return
        source = self.manifest.source
        remedy = " It was exported without its vision encoder: export it again." * bool(source.get(LEFT_OUT))
        raise InputError(f"{source.get('name') or self.folder} takes only text, and no pictures.{remedy}")

    def draft_vocabulary(self, spec: DraftSpec) -> list[int]:
        """The target's id for each of a trimmed head's logits. Empty if they are the same."""
        ids = self.read_arrays(DRAFT_VOCABULARIES).get(spec.name)
        if ids is None:
            return []
        sizes = {self.graphs[name].vocabulary for name in spec.graphs} - {0}
        if [ids.shape] != [(size,) for size in sizes]:
            raise damaged(self.folder, f"the vocabulary of {spec.name} does not fit its head")
        if ids.min() < 0:
            raise damaged(self.folder, f"the vocabulary of {spec.name} has tokens that the model lacks")
        return list(ids.tolist())

    @lazy_property
    def tokenizer(self) -> Tokenizer:
        text = self.read_text(TOKENIZER) or ""
        try:
            return Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(self.folder, f"{TOKENIZER} is not valid ({error})") from error

    def read_text(self, name: str) -> str | None:
        return self._read(name).decode(errors="replace") if name in self.manifest.files else None

    def read_arrays(self, name: str) -> dict[str, Array]:
        """A safetensors file's arrays, read once. Empty if the bundle has no such file."""
        if name not in self._arrays and name in self.manifest.files:
            try:
                arrays = safetensors.numpy.load(self._read(name))
                check_tables(arrays, self.target.token_limit, is_by_drafter=name == DRAFT_VOCABULARIES)
                self._arrays[name] = arrays
            except (safetensors.SafetensorError, KeyError, ValueError) as error:
                raise damaged(self.folder, f"{name} is not valid ({error})") from error
        return self._arrays.get(name, {})

    def _check_vision(self) -> None:
        try:
            if self.manifest.vision:
                self.manifest.vision.check(self.graphs)
            elif self.vision_graphs or self.target.picture_width:
                raise ValueError("they are missing")
        except ValueError as error:
            raise damaged(self.folder, f"the settings for pictures in {MANIFEST} are not valid ({error})") from error

    def _use_rings(self) -> None:
        """Makes rings of the target's sliding windows. A head's own cache stays whole, to follow it back any way."""
        stored, caches = self.target.caches, self.target.with_rings().caches
        self.graphs |= {name: replace(g, caches=caches) for name, g in self.graphs.items() if g.caches == stored}

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise unreadable(self.folder / name, error) from error

    def _graph_files(self) -> list[str]:
        return sorted(name for name in self.manifest.files if name.endswith(GRAPH_SUFFIX) and "/" not in name)

    def _check_files(self, rehash: bool) -> None:
        for name in (WEIGHTS, TOKENIZER, TARGET + GRAPH_SUFFIX):
            if name not in self.manifest.files:
                raise damaged(self.folder, f"{MANIFEST} does not list {name}")
        self.check_files([name for name in self.manifest.files if "/" not in name], rehash)

    def check_files(self, names: list[str], rehash: bool) -> None:
        """Checks sizes and hashes. Opening skips TensorRT's files, which a backend can do without or replace."""
        for name in names:
            record = self.manifest.files[name]
            try:
                fault = stray_or_large(self.folder, name) or record.damage(self.folder / name, rehash=rehash)
            except OSError as error:
                raise unreadable(self.folder / name, error) from error
            if fault:
                raise damaged(self.folder, f"{name} {fault}")
