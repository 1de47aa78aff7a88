"""A drafter as a torch module, which trains its own weights but for embeddings, trimmed LM heads and routed experts."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch

from edgekit.exporters.architectures.graph_builder import DERIVED
from edgekit.exporters.calibration.stages import Batch
from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.pruning.expert_removal import weights_by_expert
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.torch_graph import run_graph
from edgekit.runtimes.ir import graph as names
from edgekit.runtimes.ir.operations.definition import Tensor

UNROLLED = 3
UNROLLED_METHODS = ("eagle3", "mtp")
_DEPTH_DECAY = 0.6
"""The weight of each depth's loss, relative to the depth before."""
_FEATURE_LOSS_WEIGHT = 3.0
"""A new layer also regresses on the input of the target's LM head, since with little text it overfits."""
EVERY_ROW = slice(None)


Level: TypeAlias = tuple[Tensor, dict[str, Tensor]]
"""One depth's result: which of the sample's tokens are drafted, counted from its end, and all the graph's values."""


class Student(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, draft: Draft, target: Target, device: object = "cpu", final_column: int | None = None) -> None:
        """`final_column`, where the last residual stream starts among a sample's features, enables the feature loss."""
        super().__init__()
        self._draft, self._device, self._final_column = draft, device, final_column
        weights, vocabulary = target.model.weights | draft.weights, target.vocabulary
        self._final_norm = self._tensor(weights[target.final_norm].whole())
        calls = [call for graph in draft.graphs.values() for call in graph.calls]
        frozen = {call.inputs[1] for call in calls if call.function == "Embed"}
        frozen |= {
            name for graph in draft.graphs.values() for name in weights_by_expert(graph)
        }  # each sees too little text
        mapped = {call.inputs[1] for call in calls if call.function == "MappedEmbed"}
        own = f"{draft.spec.name}/"
        self._weights: dict[str, Tensor] = {name: weights[name] for name in mapped}  # too large to load
        self.trained: dict[str, Tensor] = {}
        """The parameters, by their names in the checkpoint."""
        for name in dict.fromkeys(
            name for call in calls for name in call.inputs if name in weights and name not in mapped
        ):
            tensor = self._tensor(weights[name].whole())
            if name.startswith(own) and name.count("/") == 1 and name not in frozen and not name.endswith(DERIVED):
                tensor = self.trained[name.removeprefix(own)] = torch.nn.Parameter(tensor)
            self._weights[name] = tensor
        self._registered = torch.nn.ParameterList(self.trained.values())
        ids = np.arange(min(draft.head_size, vocabulary)) if draft.vocabulary is None else draft.vocabulary
        self._logit_of = torch.full((vocabulary,), -1, device=device)
        self._logit_of[ids] = torch.arange(len(ids), device=device)

    def forward(self, samples: list[Sample], unrolled: slice = EVERY_ROW) -> tuple[Tensor, Tensor]:
        """The loss, and each depth's [top-1 hits, tries]. A layer goes deeper only from the `unrolled` rows."""
        loss, rows = 0.0, 0
        counts: dict[int, Tensor] = {}
        for sample in samples:
            logits_at, probs = self._logit_of[self._tensor(sample.candidates).long()], self._tensor(sample.probs)
            wanted = probs.float().nan_to_num() * (logits_at >= 0) * (logits_at[:, :1] >= 0)
            wanted /= wanted.sum(1, keepdim=True).clamp(min=1e-6)
            rows += len(wanted)
            for depth, (guessed, values) in enumerate(self.levels(sample, unrolled)):
                logits = values[names.LOGITS]
                if self._final_column is not None and not depth:
                    loss += _FEATURE_LOSS_WEIGHT * self._feature_loss(sample, values, self._final_column) * len(wanted)
                scores = logits.float().log_softmax(1).gather(1, logits_at[guessed].clamp(min=0))
                loss -= _DEPTH_DECAY**depth * (scores * wanted[guessed]).sum(1).mean() * len(wanted)
                hits = (logits.argmax(1) == logits_at[guessed, 0]).sum().item()
                counts[depth] = counts.get(depth, 0) + torch.tensor([hits, len(logits)])
        return loss / rows, torch.stack(list(counts.values())).to(self._device)

    def describe(self, acceptance: list[float]) -> str:
        return "held-out acceptance " + ", ".join(f"{share:.0%}" for share in acceptance)

    def levels(self, sample: Sample, unrolled: slice = EVERY_ROW) -> Iterator[Level]:
        """Drafts after each of the sample's tokens at once, and yields each depth in turn."""
        tokens, count = self._tensor(sample.tokens).long(), len(sample.candidates)
        features = self._tensor(sample.features.astype(np.float32))
        if self._draft.spec.method == "draft-model":
            yield self._for_last_tokens(self._in_order(tokens[:-1], None, count))
        elif self._draft.spec.method in UNROLLED_METHODS:
            yield from self._unrolled(tokens, features, count - 1, unrolled)
        else:
            yield from self._by_heads(tokens, features, count - 1)

    def _unrolled(self, tokens: Tensor, features: Tensor, count: int, rows: slice) -> Iterator[Level]:
        """EAGLE-3's training-time test: a draft token attends to the text before its draft, and to its ancestors."""
        spec, graphs = self._draft.spec, self._draft.graphs
        values = self._in_order(tokens[1:-1], features[:-1], count)
        yield self._for_last_tokens(values)
        key_starts = key_positions = values[names.POSITIONS]
        text_keys, starts = len(key_starts), key_starts[-count:][rows]
        states = values[graphs[spec.graphs[0]].outputs[0].name][-count:][rows]
        for depth in range(1, UNROLLED):
            graph, starts = graphs[spec.levels[0]], starts[starts + depth < text_keys]
            key_starts, key_positions = torch.cat([key_starts, starts]), torch.cat([key_positions, starts + depth])
            visible = key_starts == starts[:, None]
            visible[:, :text_keys] = key_starts[:text_keys] <= starts[:, None]
            inputs = {cache.name: values[cache.name] for cache in graph.caches}
            inputs |= {names.TOKENS: tokens[starts + depth + 1], names.STATES: states[: len(starts)]}
            inputs[names.SELECTED] = slice(None)
            inputs |= {names.POSITIONS: starts + depth, names.KEY_POSITIONS: key_positions, names.VISIBLE: visible}
            values = run_graph(graph, self._weights, inputs)
            states = values[graph.outputs[0].name]
            yield starts + depth - text_keys, values

    def _by_heads(self, tokens: Tensor, features: Tensor, count: int) -> Iterator[Level]:
        spec, graphs = self._draft.spec, self._draft.graphs
        states = features[:-1]
        if spec.context:
            states = self._in_order(tokens[:-2], states, 0)[graphs[spec.context].outputs[0].name]
        states = states[-count:]
        for depth, graph in enumerate(graphs[name] for name in spec.levels[:count]):
            rows = count - depth
            inputs = {names.TOKENS: tokens[-1 - rows : -1], names.STATES: states[:rows], names.SELECTED: slice(None)}
            values = run_graph(graph, self._weights, inputs)
            states = values[graph.outputs[0].name] if graph.outputs else states
            yield self._for_last_tokens(values)

    def _for_last_tokens(self, values: dict[str, Tensor]) -> Level:
        return torch.arange(-len(values[names.LOGITS]), 0, device=self._device), values

    def _feature_loss(self, sample: Sample, values: dict[str, Tensor], column: int) -> Tensor:
        """The squared error of the drafter's last hidden state against the target's, over the latter's variance."""
        own = values[self._draft.graphs[self._draft.spec.graphs[0]].head_calls[0].inputs[0]].float()
        stream = self._tensor(sample.features[-len(own) :, column : column + own.shape[1]].astype(np.float32))
        wanted = torch.nn.functional.rms_norm(stream, own.shape[1:], self._final_norm)
        return (own - wanted).square().mean() / wanted.var(0).mean().clamp(min=1e-6)

    def _in_order(self, tokens: Tensor, states: Tensor, selected: int) -> dict[str, Tensor]:
        """Runs the drafter's first graph causally over a whole text, with logits for its last `selected` rows."""
        inputs = Batch(tokens, torch.arange(len(tokens), device=self._device)).inputs()
        inputs |= {names.STATES: states, names.SELECTED: slice(len(tokens) - selected, None)}
        return run_graph(self._draft.graphs[self._draft.spec.graphs[0]], self._weights, inputs)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)
