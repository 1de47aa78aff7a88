"""Recognises what kind of drafter a folder or a hub id holds."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edgekit.errors import CheckpointError
from edgekit.exporters import architectures
from edgekit.exporters.architectures.stored_values import build_as_stored
from edgekit.exporters.drafts import assistant, dflash, eagle, medusa_hydra, mtp
from edgekit.exporters.drafts.draft import Draft, DraftReader
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.drafts.vocab_trim import trim_draft
from edgekit.exporters.sources.checkpoint import MTP_PREFIX, Checkpoint
from edgekit.exporters.sources.config import MODEL_FILES, Config
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.sources.tokenizer import read_tokenizer
from edgekit.exporters.sources.wrappers import read_text_config, text_model_name
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.ir.graph import TARGET

FILES = {"medusa": "medusa_lm_head.safetensors", "hydra": "hydra_lm_head.safetensors"}
"""File names, for the methods whose tensors are not in model.safetensors."""
_FILE_NAMES = (*FILES.values(), "medusa_lm_head.pt", "hydra_lm_head.pt", *MODEL_FILES)


def _read_model(reader: DraftReader, as_floats: bool = True) -> Draft:
    if reader.config.section("quantization_config"):
        raise CheckpointError("It is already quantized. Export it by itself, and name that bundle as the draft.")
    decoder = architectures.describe(reader.config)
    reader.checkpoint.ignore(MTP_PREFIX, *decoder.ignored)
    checkpoint, prefix = reader.checkpoint, f"{reader.name}/"
    model = decoder.build(checkpoint, prefix) if as_floats else build_as_stored(decoder, checkpoint, prefix).model
    graph = f"{reader.name}.model"
    graphs = {graph: replace(model.graphs[TARGET], blocks=())}
    return Draft(DraftSpec(reader.name, "draft-model", graph, [graph]), graphs, model.weights, None, decoder.storage)


READERS: dict[str, Callable[[DraftReader], Draft]] = {
    "eagle3": eagle.read_eagle3,
    "eagle": eagle.read_eagle,
    "medusa": medusa_hydra.read_medusa,
    "hydra": medusa_hydra.read_hydra,
    "dflash": dflash.read_dflash,
    "dspark": dflash.read_dflash,
    "dflash2": dflash.read_dflash,
    "mtp": mtp.read_mtp,
    "assistant": assistant.read_assistant,
    "draft-model": _read_model,
}


class DraftSource:
    def __init__(self, source: str | Source, prefers_mtp: bool = False, as_floats: bool = False) -> None:
        """A whole model is a draft model or, with `prefers_mtp`, stands for any MTP layer that it holds.

        A draft model in GGUF keeps its quantized matrices, unless it is wanted `as_floats`.
        """
        self._name = source if isinstance(source, str) else source.name
        with naming_draft(self._name):
            self.source = Source(source) if isinstance(source, str) else source
            self.config = read_text_config(self.source)
            self.checkpoint = Checkpoint(self.source, _FILE_NAMES)
            is_mtp = prefers_mtp and mtp.has_mtp(self.checkpoint)
            self.method = "mtp" if is_mtp else _recognise(self.config, self.checkpoint)
            self._keeps_types = bool(self.source.gguf) and self.method == "draft-model" and not as_floats
            if self.method == "mtp":
                self.checkpoint.rename(mtp.mtp_name)
            elif self.method == "draft-model":
                self.checkpoint.as_causal_lm(architectures.describe(self.config).tied)

    def with_settings(self, settings: dict[str, Any]) -> "DraftSource":
        """The same tensors, as if the config had these settings too."""
        other = copy.copy(self)
        other.config = Config(self.config.values | settings)
        return other

    def read(self, name: str, target: Target, tokenizer: Tokenizer | None) -> Draft:
        with naming_draft(self._name):
            if tokenizer and (self.method == "draft-model" or self.source.find("tokenizer.json")):
                check_same_tokens(read_tokenizer(self.source), tokenizer)
            if tokenizer and self.source.gguf:
                self.source.gguf.download()
            reader = DraftReader(name, self.config, self.checkpoint, target)
            draft = _read_model(reader, as_floats=False) if self._keeps_types else READERS[self.method](reader)
            if (learnt := self.config.section("edgekit").get("vocabulary")) is not None:
                draft = _trim_to_trained(draft, learnt, target)
            if tokenizer:  # a plan has none, and does not fetch all that an export needs
                self.source.note_downloaded()
        return draft.with_facts(source=self.source.name)


def has_decoder_layers(names: Iterable[str]) -> bool:
    return any(str(text_model_name(name)).startswith("model.layers.") for name in names)


@contextmanager
def naming_draft(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use the draft {name}. {error}") from error


def _recognise(config: Config, checkpoint: Checkpoint) -> str:
    if kind := config.values.get("speculators_model_type"):
        if kind not in (known := ("eagle3", "dflash", "dflash2", "dspark", "mtp")):
            raise CheckpointError(f"The speculators type {kind!r} is not supported. These are: {', '.join(known)}.")
        return str(kind)
    if any(name.startswith("candidate_selector.") for name in checkpoint):
        return "dflash2"
    if any(name.startswith("markov_head.") for name in checkpoint):
        return "dspark"
    if "dflash_config" in config.values:
        return "dflash"
    if any(name.startswith("hydra_") for name in checkpoint):
        return "hydra"
    if "medusa_num_heads" in config.values or "0.0.linear.weight" in checkpoint:
        return "medusa"
    if "draft_vocab_size" in config.values or any(name.endswith(".hidden_norm.weight") for name in checkpoint):
        return "eagle3"
    if "fc.weight" in checkpoint:
        return "eagle"
    if f"{assistant.PROJECTION}.weight" in checkpoint:
        return "assistant"
    if has_decoder_layers(checkpoint):
        return "draft-model"
    if mtp.has_mtp(checkpoint):
        return "mtp"
    raise CheckpointError(
        "It is none of EAGLE, EAGLE-3, Medusa, Hydra, DFlash, DSpark, an MTP layer, an assistant or a whole model."
    )


def _trim_to_trained(draft: Draft, learnt: object, target: Target) -> Draft:
    """Trims an LM head to the tokens that `train` scored it on, since nothing taught it to rank the others low."""
    ids = learnt if isinstance(learnt, list) and draft.vocabulary is None else []
    if not ids or not all(type(token) is int and 0 <= token < target.vocabulary for token in ids):
        raise CheckpointError("In config.json, edgekit.vocabulary must list tokens of the model.")
    return trim_draft(draft, np.unique(ids), target.model.weights | draft.weights)


def check_same_tokens(own: Tokenizer, target: Tokenizer) -> None:
    """Raises unless the tokenizers agree on every id that both have. Either may have added tokens after those."""
    for token in range(min(own.get_vocab_size(), target.get_vocab_size())):
        if own.id_to_token(token) != target.id_to_token(token):
            raise CheckpointError(
                f"Its tokenizer differs from the model's: token {token} is {own.id_to_token(token)!r} there, "
                f"and {target.id_to_token(token)!r} in the model."
            )
