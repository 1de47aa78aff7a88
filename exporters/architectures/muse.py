"""Muse Glimmer: gated attention, norms on both sides of each sublayer, and no RoPE in its full-attention layers."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import layer_windows, sliding_window
from edgekit.exporters.architectures.storage import Storage, counted_from_one
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config

_DEFAULTS = {"vocab_size": 202_048, "hidden_size": 6656, "intermediate_size": 19_968, "num_hidden_layers": 52}
_DEFAULTS |= {"num_attention_heads": 32, "sliding_window": 2048}


def describe(config: Config) -> Decoder:
    config = Config(config.values | {"hidden_act": config.values.get("hidden_activation", "silu")})
    config = config.with_defaults(**_DEFAULTS, rms_norm_eps=1e-5)
    decoder = Decoder.read(config, max_context=131_072, kv_heads=2, head_size=128)
    slides = [distance % 4 > 0 for distance in reversed(range(len(decoder.windows)))]
    rotates = config.values.get("layer_rope_theta") or slides  # transformers reads only whether each is 0
    if not isinstance(rotates, list) or len(rotates) != len(slides):
        raise CheckpointError(f"In config.json, layer_rope_theta must list {len(slides)} numbers.")
    bias, multiplier = config.flag("attention_bias", False), config.number("output_multiplier", 26**-0.5)

    def adjust(name: str, weight: LazyWeight) -> LazyWeight:
        if name == "model.norm.weight":
            return weight.map(lambda values: values * multiplier)
        return counted_from_one(weight) if name.endswith("layernorm.weight") else weight

    return replace(
        decoder,
        windows=layer_windows(config, sliding_window(config), slides.__getitem__),
        ropes=tuple(decoder.rope if each else None for each in rotates),
        qkv_bias=bias,
        output_bias=bias,
        weightless_norms=True,
        gated_attention=True,
        output_norms=True,
        output_epsilon=config.number("post_norm_eps", 1e-8),
        attention_scale=config.number("qk_scale_factor", 3.87) * decoder.head_size**-0.5,
        logit_cap=config.number("final_logit_softcapping", 20),
        storage=Storage(adjust=adjust),
    )
