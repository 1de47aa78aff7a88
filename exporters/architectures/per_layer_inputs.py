"""Gemma 4's per-layer embeddings: each token has a short vector for every layer, which gates a small side path."""

from dataclasses import dataclass

from edgekit.exporters.architectures.graph_builder import GraphBuilder

GATE = "per_layer_input_gate"
HEADROOM = 32
"""The gate reads the residual stream itself, which could overflow fp16. That shrinks by this, and its weights grow."""


@dataclass(frozen=True)
class PerLayerInputs:
    size: int
    layers: int

    def embed(self, net: GraphBuilder, embedded: str, vocabulary: int, epsilon: float) -> str:
        """All layers' inputs, side by side. `embedded` is unscaled, since the projection's scale would undo that."""
        width = self.layers * self.size
        projected = net.linear(embedded, "model.per_layer_model_projection", width)
        projected = net.norm(projected, "model.per_layer_projection_norm", epsilon, self.size)
        own = net.scale(net.embed("model.embed_tokens_per_layer", vocabulary, width, "MappedEmbed"), self.size**0.5)
        return net.scale(net.add(projected, own), 0.5**0.5)

    def add_to(self, net: GraphBuilder, x: str, inputs: str, layer: int, activation: str, epsilon: float) -> str:
        module, own = f"model.layers.{layer}", net.call("Span", inputs, start=layer * self.size, width=self.size)
        gate = net.linear(net.scale(x, 1 / HEADROOM), f"{module}.{GATE}", self.size)
        y = net.linear(net.gate(own, gate, activation), f"{module}.per_layer_projection", net.width(x))
        return net.add(x, net.norm(y, f"{module}.post_per_layer_input_norm", epsilon))
