"""The float model that bundles are compared with. It runs in NumPy, so it shares no kernel with them."""

from collections import deque

import numpy as np
from tokenizers import Tokenizer

from edgekit.errors import InputError, NumericalError
from edgekit.exporters import architectures
from edgekit.exporters.checkpoint import Checkpoint
from edgekit.exporters.config import Config, read_json
from edgekit.exporters.drafts.heads import WHOLE_MODEL_PREFIX
from edgekit.exporters.interpreter import evaluate
from edgekit.exporters.source import CONFIG, Source
from edgekit.exporters.tokenizer_files import read_tokenizer
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.graph import TARGET, graph_inputs
from edgekit.runtimes.bundle.manifest import TOKENIZER
from edgekit.runtimes.bundle.weights import Array


class SourceModel:
    def __init__(self, bundles: list[Bundle], name: str | None) -> None:
        """Without a name, it is the hub revision that the bundles were exported from."""
        source = _recorded_source(bundles) if name is None else Source(name)
        self.name, self.tokenizer = source.name, read_tokenizer(source)
        architecture = architectures.describe(Config(read_json(source.require(CONFIG))))
        self.vocabulary = architecture.vocabulary
        for bundle in bundles:
            tokens = Tokenizer.from_str(bundle.read_text(TOKENIZER) or "").get_vocab()
            if bundle.target.vocabulary != self.vocabulary or tokens != self.tokenizer.get_vocab():
                raise InputError(f"{bundle.folder} has other tokens than {self.name}, so they cannot be compared.")
        checkpoint = Checkpoint(source)
        checkpoint.ignore(WHOLE_MODEL_PREFIX)
        self._model = architecture.build(checkpoint)
        self.max_context = self._model.max_context

    def logits(self, tokens: list[int], rows: range) -> Array:
        inputs = graph_inputs(0, tokens, list(range(-1, len(tokens) - 1)), list(rows))
        ((_, _, logits),) = deque(evaluate(self._model.graphs[TARGET], self._model.weights, inputs), maxlen=1)
        if not np.isfinite(logits).all():
            raise NumericalError(f"The logits of {self.name} are not finite, so nothing can be compared with them.")
        return logits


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
