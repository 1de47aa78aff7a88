"""SmolLM3: Llama with some layers that have no RoPE."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures import llama
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import layer_windows
from edgekit.exporters.sources.config import Config


def describe(config: Config) -> Decoder:
    defaults = {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True}
    decoder = llama.describe(config.with_defaults(rope_theta=2e6, **defaults))
    layers, period = len(decoder.windows), config.integer("no_rope_layer_interval", 4)
    # Whatever its name says, 1 marks a layer that has RoPE.
    has_rope = config.values.get("no_rope_layers") or [int((layer + 1) % period > 0) for layer in range(layers)]
    if not isinstance(has_rope, list) or len(has_rope) < layers or any(mark not in (0, 1) for mark in has_rope):
        raise CheckpointError(f"In config.json, no_rope_layers must give 0 or 1 for {layers} layers.")
    window, slides = config.integer("sliding_window", 0, least=0), config.flag("use_sliding_window", False)
    return replace(
        decoder,
        ropes=tuple(decoder.rope if mark else None for mark in has_rope[:layers]),
        windows=layer_windows(config, window, lambda layer: slides and not has_rope[layer]),
    )
