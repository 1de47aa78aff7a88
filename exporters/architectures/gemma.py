"""Gemma 2, with soft caps, and Gemma 3, with norms on each head and a second RoPE table for its sliding layers."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL, SLIDING, layer_windows, sliding_window
from edgekit.exporters.architectures.rope import rope_settings
from edgekit.exporters.architectures.storage import Storage, counted_from_one
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config

_MLP_HEADROOM = 16


def describe_gemma2(config: Config) -> Decoder:
    config = config.with_defaults(attn_logit_softcapping=50, final_logit_softcapping=30)
    return replace(describe_shared(config, 8192, period=2), attention_cap=_cap(config, "attn_logit_softcapping"))


def describe_gemma3(config: Config) -> Decoder:
    sizes = {"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    config = config.with_defaults(**sizes, num_attention_heads=8)  # a wrapper's text_config leaves out the defaults
    tables = Config(config.section("rope_parameters"))
    whole = Config(config.values | {"rope_parameters": tables.section(FULL)}).with_defaults(rope_theta=1e6)
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4), "rope_parameters": tables.section(SLIDING)}
    decoder = describe_shared(whole, 131_072, period=config.integer("sliding_window_pattern", 6))
    local_rope = rope_settings(Config(local), decoder.max_context)
    ropes = tuple(local_rope if window else decoder.rope for window in decoder.windows)
    return replace(decoder, head_norms=True, ropes=ropes)


def describe_shared(config: Config, max_context: int, period: int) -> Decoder:
    """What Gemma 2, 3 and 4 have in common. One layer in each `period` is global."""
    if config.flag("use_bidirectional_attention", False):
        raise CheckpointError("This model has use_bidirectional_attention, so it embeds text and cannot write any.")
    activation = config.values.get("hidden_activation") or "gelu_pytorch_tanh"  # transformers ignores hidden_act
    config = Config(config.values | {"hidden_act": activation}).with_defaults(tie_word_embeddings=True)
    decoder = Decoder.read(config, max_context=max_context, kv_heads=4, head_size=256)
    bias = config.flag("attention_bias", False)
    return replace(
        decoder,
        windows=layer_windows(config, sliding_window(config), lambda layer: (layer + 1) % period > 0),
        qkv_bias=bias,
        output_bias=bias,
        output_norms=True,
        embedding_scale=decoder.hidden**0.5,
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        logit_cap=_cap(config, "final_logit_softcapping"),
        mlp_headroom=_MLP_HEADROOM,
        storage=Storage(adjust=_adjust),
    )


def _cap(config: Config, key: str) -> float:
    return config.number(key) if config.values.get(key) else 0.0


def with_mlp_headroom(name: str, weight: LazyWeight) -> LazyWeight:
    """Shrinks the MLP's inner values and output, which can overflow fp16. The norm after it undoes that."""
    return weight.scaled(1 / _MLP_HEADROOM) if name.endswith("mlp.up_proj.weight") else weight


def _adjust(name: str, weight: LazyWeight) -> LazyWeight:
    return counted_from_one(weight) if name.endswith("norm.weight") else with_mlp_headroom(name, weight)
