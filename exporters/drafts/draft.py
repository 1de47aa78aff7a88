"""A drafter's graphs and weights, and the parts that several published layouts share."""

from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.graph_builder import GraphBuilder
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import Graph

_OPTIONAL_PARTS = {
    "qkv_bias": "self_attn.q_proj.bias",
    "output_bias": "self_attn.o_proj.bias",
    "mlp_bias": "mlp.up_proj.bias",
    "head_norms": "self_attn.q_norm.weight",
}
_HEADROOM = 32
"""The residual stream is divided by this before a matmul, whose input a GPU holds in fp16, where it could overflow."""


@dataclass(frozen=True)
class Draft:
    spec: DraftSpec
    graphs: dict[str, Graph]
    weights: dict[str, LazyWeight]
    """The weights that the bundle does not have yet. Any in fp32 will take the target's precision."""
    vocabulary: Array | None = None
    """The target's token id for each logit, if the drafter's LM head is trimmed."""
    storage: Storage = field(default_factory=Storage)
    """How its checkpoint stores the weights, for training to put them back."""

    @classmethod
    def of(cls, bundle: Bundle, name: str) -> "Draft":
        spec = bundle.drafts[name]
        ids = np.array(bundle.draft_vocabulary(spec))
        return cls(spec, {graph: bundle.graphs[graph] for graph in spec.graphs}, {}, ids if ids.size else None)

    @property
    def head_size(self) -> int:
        """The number of tokens that its LM head scores."""
        return self.graphs[self.spec.levels[0]].vocabulary

    @property
    def ends_in_trimmed_target(self) -> bool:
        """Whether it has the target's shortlist or, in a bundle from 0.1.0, the target's smaller head."""
        return any(call.function in ("Shortlist", "Spread") for x in self.graphs.values() for call in x.head_calls)

    def with_facts(self, **facts: Any) -> "Draft":
        return replace(self, spec=replace(self.spec, facts=self.spec.facts | facts))


class DraftReader:
    """Builds a Draft from the checkpoint of a published draft head."""

    def __init__(self, name: str, config: Config, checkpoint: Checkpoint, target: Target) -> None:
        self.name, self.config, self.checkpoint, self.target = name, config, checkpoint, target
        self.net = GraphBuilder(checkpoint, f"{name}/")
        self._graphs: dict[str, Graph] = {}
        self._storage = Storage()

    def stored_as(self, storage: Storage) -> GraphBuilder:
        """Starts `net` anew, for tensors that are stored in a family's own way."""
        self._storage, self.net = storage, GraphBuilder(self.checkpoint, f"{self.name}/", storage)
        return self.net

    def layer_shape(self, config: Config, module: str) -> Decoder:
        """The draft's decoder layer, of which `module` is the first. Its heads and RoPE need not be the target's.

        Its tensors say which parts it has, since producers copy the model_type and its settings from the target.
        """
        parts = {part: f"{module}.{name}" in self.checkpoint for part, name in _OPTIONAL_PARTS.items()}
        layer = replace(Decoder.read(config, max_context=2048), **cast(Any, parts))
        expected = {"hidden_size": self.target.hidden, "vocab_size": self.target.vocabulary}
        for key, value in expected.items():
            if config.integer(key) != value:
                raise CheckpointError(f"Its {key} is {config.integer(key)}, but the model's is {value}.")
        return layer

    def layer_ids(self, ids: object, default: list[int], offset: int = 0) -> list[int]:
        if ids is not None and not (isinstance(ids, list) and ids and all(type(index) is int for index in ids)):
            raise CheckpointError(f"In config.json, the target's layers must be a list of numbers, not {ids!r}.")
        return [index + offset for index in ids] if isinstance(ids, list) else default

    def project_residuals(self, layers: list[int]) -> str:
        """Concatenates the target's hidden states at these layers, and projects them with `fc`."""
        net = self.net
        joined = net.scale(net.concatenate(*(self.target.residual(net, layer) for layer in layers)), 1 / _HEADROOM)
        return net.scale(net.linear(joined, "fc", self.target.hidden), _HEADROOM)

    def embed(self, module: str) -> str:
        """Embeds the tokens with the checkpoint's table, or with the target's if that is absent or the same."""
        target, name = self.target, f"{module}.weight"
        table = self.checkpoint.take(name, target.vocabulary, target.hidden) if name in self.checkpoint else None
        if table and not target.has_embedding(table):
            return self.net.embed(module, target.vocabulary, target.hidden)
        return target.embed(self.net)

    def vocabulary(self, size: int) -> Array | None:
        """A trimmed head's token ids. `d2t` holds offsets from logit index to token id, and `t2d` marks those ids."""
        checkpoint, whole = self.checkpoint, self.target.vocabulary
        if "d2t" not in checkpoint and size != whole:
            raise CheckpointError(
                f"Its head has {size} of {whole} tokens, but it lacks the tensor d2t, which names them."
            )
        ids = np.arange(size) + (checkpoint.take_integers("d2t", size) if "d2t" in checkpoint else 0)
        if ids[0] < 0 or ids[-1] >= whole or (np.diff(ids) <= 0).any():
            raise CheckpointError(f"The tensor d2t is broken: index plus offset must rise, and stay below {whole}.")
        marked = np.flatnonzero(checkpoint.take_integers("t2d", whole)) if "t2d" in checkpoint else ids
        if size == whole:
            return None
        if not np.array_equal(marked, ids):
            raise CheckpointError("The tensors d2t and t2d name different tokens.")
        return ids

    def end_graph(self, part: str, logits: str | None, *outputs: str) -> str:
        self._graphs[f"{self.name}.{part}"] = self.net.finish(logits, *outputs)
        return f"{self.name}.{part}"

    def draft(
        self, method: str, context: str | None, levels: list[str], vocabulary: Array | None = None, **settings: int
    ) -> Draft:
        self.checkpoint.check_all_used()
        spec = DraftSpec(self.name, method, context, levels, settings)
        return Draft(spec, self._graphs, self.net.weights, vocabulary, self._storage)
