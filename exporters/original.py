"""The checkpoint that bundles are made from, and compared with."""

from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from edgekit.errors import InputError
from edgekit.exporters import architectures
from edgekit.exporters.bundle_writer import record_new_files, write_model
from edgekit.exporters.checkpoint import Checkpoint
from edgekit.exporters.config import Config, read_json
from edgekit.exporters.drafts.heads import WHOLE_MODEL_PREFIX
from edgekit.exporters.model import Model
from edgekit.exporters.packed_layouts import layout_of
from edgekit.exporters.precision import Precision, apply_precision
from edgekit.exporters.prequantized import import_model, quantization_settings
from edgekit.exporters.progress import Progress
from edgekit.exporters.source import CONFIG, Source
from edgekit.exporters.tokenizer_files import TokenizerFiles, read_tokenizer
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.manifest import Manifest


class Original:
    def __init__(self, source: Source) -> None:
        """Reads only the config, so that a model can be refused before its weights are downloaded."""
        self.source, self._config = source, Config(read_json(source.require(CONFIG)))
        self._architecture = architectures.describe(self._config)
        self.vocabulary = self._architecture.vocabulary
        settings = quantization_settings(source, self._config)
        self._layout = layout_of(settings) if settings else None
        self.quant_method: str | None = settings.get("quant_method")

    @classmethod
    def of(cls, bundles: list[Bundle], name: str | None) -> "Original":
        """Without a name, it is the hub revision that the bundles were exported from."""
        original = cls(_recorded_source(bundles) if name is None else Source(name))
        for bundle in bundles:
            tokens = Tokenizer.from_str(bundle.read_text(files.TOKENIZER) or "").get_vocab()
            if bundle.target.vocabulary != original.vocabulary or tokens != original.tokenizer.get_vocab():
                raise InputError(
                    f"{bundle.folder} has other tokens than {original.source.name}, so they cannot be compared."
                )
        return original

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.source)

    @cached_property
    def text(self) -> TokenizerFiles:
        return TokenizerFiles.read(self.source, self._config, self.vocabulary)

    def build(self, as_floats: bool = True) -> Model:
        checkpoint = Checkpoint(self.source)
        checkpoint.ignore(WHOLE_MODEL_PREFIX)
        if self._layout:
            return import_model(self._architecture, checkpoint, self._layout, as_floats)
        return self._architecture.build(checkpoint)

    def write_bundle(self, model: Model, options: dict[str, Any], folder: Path, progress: Progress) -> Bundle:
        """The least that runs: `model`, which was made from this one, and the files for text."""
        folder.mkdir(parents=True, exist_ok=True)
        write_model(model, folder, progress)
        text, source = self.text, self.source
        (folder / files.TOKENIZER).write_bytes(text.tokenizer.to_str().encode())
        if text.chat_template:
            (folder / files.CHAT_TEMPLATE).write_bytes(text.chat_template.encode())
        origin = {"name": source.name, "revision": source.revision, "architecture": self._config.values["model_type"]}
        manifest = Manifest(origin | model.facts, options, model.max_context, text.stop_tokens, text.special_tokens, {})
        record_new_files(manifest, folder)
        return Bundle(folder)

    def fast_copy(self, folder: Path, progress: Progress) -> Bundle:
        """In INT8, which writes text much faster than the floats would, and nearly as they would."""
        if not (folder / files.MANIFEST).exists():  # which is written last
            self.write_bundle(apply_precision(self.build(), Precision("int8"), {}), {}, folder, progress)
        return Bundle(folder)


def _recorded_source(bundles: list[Bundle]) -> Source:
    origins = [(bundle.manifest.source.get("name"), bundle.manifest.source.get("revision")) for bundle in bundles]
    for bundle, (name, revision) in zip(bundles, origins, strict=True):
        if not revision:
            raise InputError(f"{bundle.folder} was exported from a folder, {name}. Give its path with --source.")
        if (name, revision) != origins[0]:
            raise InputError(
                f"{bundle.folder} and {bundles[0].folder} come from different models or revisions. "
                "Name the one to compare them with, in --source."
            )
    return Source(*map(str, origins[0]))
