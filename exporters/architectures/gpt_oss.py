"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a short window in every other layer."""

from dataclasses import replace

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import layer_windows, sliding_window
from edgekit.exporters.architectures.mixture import Mixture, Router, expert_count
from edgekit.exporters.architectures.rope import ORIGINAL
from edgekit.exporters.sources.config import Config

_SIZES = {"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
_ROPE = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False, ORIGINAL: 4096}


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**_SIZES, num_attention_heads=64, sliding_window=128, rms_norm_eps=1e-5)
    config = config.with_defaults(rope_theta=150_000.0)
    if not (config.values.get("rope_parameters") or config.values.get("rope_scaling")):
        config = Config(config.values | {"rope_parameters": _ROPE})
    decoder = Decoder.read(config, max_context=131_072, kv_heads=8, head_size=64)
    experts, chosen = expert_count(config, "num_experts", 128), config.integer("num_experts_per_tok", 4)
    clamp = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    router, bias = Router("mlp.router", experts, chosen, has_bias=True), config.flag("attention_bias", True)
    return replace(
        decoder,
        windows=layer_windows(config, sliding_window(config), lambda layer: layer % 2 == 0),
        qkv_bias=bias,
        output_bias=bias,
        has_sinks=True,
        mixture=Mixture(router, "mlp.experts", decoder.intermediate, has_bias=True, clamp=clamp),
    )
