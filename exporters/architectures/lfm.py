"""LFM2, with short convolutions in most layers, and LFM3, which adds windows, output norms and a gate on each head."""

from dataclasses import replace

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL, SLIDING, layer_types, sliding_window
from edgekit.exporters.architectures.mixers import ShortConvolution, read_taps
from edgekit.exporters.architectures.mixture import Mixture, Router
from edgekit.exporters.architectures.rope import ropes_by_layer_type
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.sources.config import Config

_CONV = "conv"
_NAMES = {"input_layernorm": "operator_norm", "model.norm.": "model.embedding_norm."}
_NAMES |= {"mlp.gate_proj": "feed_forward.w1", "mlp.up_proj": "feed_forward.w3", "mlp.down_proj": "feed_forward.w2"}
_LFM2_NAMES = {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_SANDWICH_NAMES = {"post_attention_layernorm": "post_operator_norm", "pre_feedforward_layernorm": "ffn_norm"}
_SANDWICH_NAMES |= {"post_feedforward_layernorm": "post_ffn_norm"}
_LFM3_ROPES = {SLIDING: {}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6}}


def describe_lfm2(config: Config) -> Decoder:
    sizes = {"vocab_size": 65_536, "hidden_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 32}
    config = config.with_defaults(**sizes, rope_theta=1e6)
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    config = Config(config.values | {"intermediate_size": _mlp_width(config), "tie_word_embeddings": tied})
    attends = config.values.get("full_attn_idxs")
    kinds = layer_types(
        config, (FULL, _CONV), lambda at: _CONV if type(attends) is list and at not in attends else FULL
    )
    return _describe(config, kinds, _LFM2_NAMES, kv_heads=8, taps=3)


def describe_lfm2_moe(config: Config) -> Decoder:
    config = config.with_defaults(hidden_size=2048, intermediate_size=7168)
    decoder = describe_lfm2(Config(config.values | {"block_auto_adjust_ff_dim": False, "block_ff_dim": None}))
    router = Router(
        "feed_forward.gate",
        config.integer("num_experts", 32),
        config.integer("num_experts_per_tok", 4),
        is_sigmoid=True,
        choice_bias="feed_forward.expert_bias" * config.flag("use_expert_bias", True),
        normalizes=config.flag("norm_topk_prob", True),
        epsilon=1e-6,
        gain=config.number("routed_scaling_factor", 1),
    )
    mixture = Mixture(router, "feed_forward.experts", config.integer("moe_intermediate_size", 1792))
    dense = config.integer("num_dense_layers", 2, least=0)
    return replace(decoder, at_layer=lambda layer, at: layer if at < dense else replace(layer, mixture=mixture))


def describe_lfm3(config: Config) -> Decoder:
    sizes = {"vocab_size": 128_000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24}
    config = config.with_defaults(**sizes, num_attention_heads=16, head_dim=128, tie_word_embeddings=True)
    config = config.with_defaults(sliding_window=256, norm_eps=config.values.get("rms_norm_eps"))
    pattern = (SLIDING, _CONV, FULL, _CONV)
    kinds = layer_types(config, (FULL, SLIDING, _CONV), lambda layer: pattern[layer % 4] if layer else _CONV)
    ropes, window = ropes_by_layer_type(config, _LFM3_ROPES), sliding_window(config)
    bias, has_sandwich = config.flag("attention_bias", False), config.flag("use_sandwich_norm", True)
    plain = Config(config.values | {"rope_parameters": None})
    decoder = _describe(plain, kinds, _SANDWICH_NAMES if has_sandwich else {}, kv_heads=4, taps=7)
    return replace(
        decoder,
        windows=tuple(window if kind == SLIDING else 0 for kind in kinds),
        rope=ropes[FULL],
        ropes=tuple(map(ropes.get, kinds)),
        qkv_bias=bias,
        output_bias=bias,
        output_norms=has_sandwich,
        gated_attention=config.flag("use_attention_gate", True),
        gates_whole_heads=True,
    )


def _describe(config: Config, kinds: list[str], names: dict[str, str], kv_heads: int, taps: int) -> Decoder:
    config = Config(config.values | {"rms_norm_eps": config.number("norm_eps", 1e-5), "hidden_act": "silu"})
    mixer = ShortConvolution(read_taps(config, "conv_L_cache", taps), config.flag("conv_bias", False))
    return replace(
        Decoder.read(config, max_context=128_000, kv_heads=kv_heads),
        head_norms=True,
        mixers=tuple(mixer if kind == _CONV else None for kind in kinds),
        storage=Storage(renames=_NAMES | {"post_attention_layernorm": "ffn_norm"} | names),
    )


def _mlp_width(config: Config) -> int:
    width = config.integer("block_ff_dim", config.integer("intermediate_size", 12_288))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if config.values.get("block_ffn_dim_multiplier", 1) is None:
        return width
    width = int(config.number("block_ffn_dim_multiplier", 1) * width)
    return width + -width % config.integer("block_multiple_of", 256)
