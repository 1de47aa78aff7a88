"""Qwen2 and 2.5, with query, key and value biases; Qwen3, which normalises each head; and the hybrid Qwen3.5."""

from dataclasses import replace
from functools import partial

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL, LINEAR, layer_types, layer_windows, sliding_window
from edgekit.exporters.architectures.mixers import GatedDeltaNet, read_taps, require_silu
from edgekit.exporters.architectures.rope import as_full_rope
from edgekit.exporters.architectures.storage import Storage, counted_from_one
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config


def describe_qwen2(config: Config) -> Decoder:
    decoder = Decoder.read(config, max_context=32_768, kv_heads=32)
    return replace(decoder, windows=_windows(config), qkv_bias=True)


def describe_qwen3(config: Config) -> Decoder:
    bias = config.flag("attention_bias", False)
    decoder = Decoder.read(config, max_context=32_768, kv_heads=32, head_size=128)
    return replace(decoder, windows=_windows(config), qkv_bias=bias, output_bias=bias, head_norms=True)


def describe_qwen3_5(config: Config) -> Decoder:
    """Three layers in four are Gated DeltaNet. For text, M-RoPE's three positions are the same, and so it is RoPE."""
    sizes = {"vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32}
    config = config.with_defaults(**sizes, num_attention_heads=16, partial_rotary_factor=0.25)
    decoder = Decoder.read(config, max_context=32_768, kv_heads=4, head_size=256, partial_rope=True)
    period, bias = config.integer("full_attention_interval", 4), config.flag("attention_bias", False)
    kinds = layer_types(config, (FULL, LINEAR), lambda layer: LINEAR if (layer + 1) % period else FULL)
    require_silu(config, "hidden_act")
    mixer = GatedDeltaNet(
        key_heads=config.integer("linear_num_key_heads", 16),
        heads=config.integer("linear_num_value_heads", 32),
        key_size=config.integer("linear_key_head_dim", 128),
        value_size=config.integer("linear_value_head_dim", 128),
        taps=read_taps(config, "linear_conv_kernel_dim", 4),
        epsilon=decoder.epsilon,
    )
    stacks = {
        "self_attn.q_proj": dict.fromkeys(
            ("self_attn.q_proj", "self_attn.gate_proj"), decoder.heads * decoder.head_size
        )
    }
    return replace(
        decoder,
        mixers=tuple(mixer if kind == LINEAR else None for kind in kinds),
        qkv_bias=bias,
        output_bias=bias,
        gate_bias=bias,
        head_norms=True,
        gated_attention=True,
        storage=Storage(stacks, partial(_adjust_qwen3_5, decoder), repeats=decoder.heads),
    )


def _adjust_qwen3_5(decoder: Decoder, name: str, weight: LazyWeight) -> LazyWeight:
    module = name.split(".")[-2]
    if "norm" in module and ".linear_attn." not in name:
        weight = counted_from_one(weight)
    if module in ("q_proj", "k_proj", "q_norm", "k_norm"):
        return as_full_rope(weight, decoder.rope, decoder.head_size, module == "k_norm")
    return weight


def _windows(config: Config) -> tuple[int, ...]:
    window = sliding_window(config) if config.flag("use_sliding_window", False) else 0
    first_sliding = config.integer("max_window_layers", 28, least=0)
    return layer_windows(config, window, lambda layer: layer >= first_sliding)
