"""Mistral, which is Llama with a sliding window, and Ministral 3, whose queries grow with their position."""

from dataclasses import replace

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import layer_windows, sliding_window
from edgekit.exporters.architectures.rope import ORIGINAL
from edgekit.exporters.sources.config import Config

_MINISTRAL3_DEFAULTS = {"head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "sliding_window": 0}
_MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL3_ROPE |= {ORIGINAL: 16_384, "llama_4_scaling_beta": 0.1}


def describe(config: Config) -> Decoder:
    decoder = Decoder.read(config, max_context=131_072, kv_heads=8)
    return replace(decoder, windows=layer_windows(config, sliding_window(config), lambda layer: True))


def describe_ministral3(config: Config) -> Decoder:
    config = Config(config.values | {"layer_types": None})  # transformers ignores it here
    decoder = describe(config.with_defaults(**_MINISTRAL3_DEFAULTS, rope_parameters=_MINISTRAL3_ROPE))
    rope = Config(decoder.rope)
    if rope.values.get("llama_4_scaling_beta") == 0:
        return decoder
    return replace(decoder, query_growth=(rope.number("llama_4_scaling_beta"), rope.integer(ORIGINAL)))
