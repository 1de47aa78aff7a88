"""Nemotron-H, where a layer is one of Mamba-2, attention without RoPE, an MLP without a gate, or a mixture of those."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL, LINEAR, layer_types
from edgekit.exporters.architectures.mixers import Mamba2, read_step_limits, read_taps, require_silu
from edgekit.exporters.architectures.mixture import Mixture, Router, expert_count
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.sources.config import Config

_MLP, _EXPERTS = "mlp", "moe"
_LETTERS = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _EXPERTS}
_NAMES = {"input_layernorm": "norm", "post_attention_layernorm": "norm", ".self_attn.": ".mixer.", ".mlp.": ".mixer."}
_NAMES |= {"model.norm.": "model.norm_f."}
_OLDER_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_OLDER_KEYS |= {"mamba_dt_limit": "time_step_limit"}
_SIZES = {"vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 21_504, "num_attention_heads": 32}


def describe(config: Config) -> Decoder:
    values = (
        _SIZES | config.values | {key: config.values[old] for old, key in _OLDER_KEYS.items() if old in config.values}
    )
    listed = listed_layers(config)
    values |= {
        "layer_types": listed,
        "num_hidden_layers": len(listed),
        "hidden_act": values.get("mlp_hidden_act", "relu2"),
    }
    config = Config(values | {"rms_norm_eps": config.number("layer_norm_epsilon", 1e-5)})
    kinds = layer_types(config, (FULL, LINEAR, _MLP, _EXPERTS), lambda layer: FULL)
    require_silu(config, "mamba_hidden_act")
    mixer = Mamba2(
        name="mixer",
        groups=config.integer("n_groups", 8),
        heads=config.integer("mamba_num_heads", 128),
        state_size=config.integer("ssm_state_size", 128),
        head_size=config.integer("mamba_head_dim", 64),
        taps=read_taps(config, "conv_kernel", 4),
        convolution_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias", False),
        step_limits=read_step_limits(config),
        epsilon=config.number("rms_norm_eps"),
    )

    def at_layer(layer: Decoder, index: int) -> Decoder:
        if kinds[index] == _EXPERTS:
            shared_width = config.integer("moe_shared_expert_intermediate_size", 7688)
            return replace(layer, heads=0, intermediate=shared_width, mixture=_mixture(config))
        return replace(layer, heads=0) if kinds[index] == _MLP else replace(layer, intermediate=0)

    return replace(
        Decoder.read(config, max_context=4096, kv_heads=8, head_size=128),
        ropes=(None,) * len(kinds),
        mixers=tuple(mixer if kind == LINEAR else None for kind in kinds),
        gated_mlp=False,
        mlp_bias=config.flag("mlp_bias", False),
        at_layer=at_layer,
        storage=Storage(renames=_NAMES),
    )


def listed_layers(config: Config) -> list[object]:
    """Each layer's type, from a list or from the pattern of letters that NVIDIA's own configs have."""
    kinds = config.values.get("layers_block_type") or config.values.get("layer_types")
    kinds = kinds or [_LETTERS.get(letter) for letter in str(config.values.get("hybrid_override_pattern", "ME*-"))]
    if not isinstance(kinds, list):
        raise CheckpointError(f"In config.json, layers_block_type must be a list, not {kinds!r}.")
    return kinds


def _mixture(config: Config) -> Mixture:
    router = Router(
        "mixer.gate",
        expert_count(config, "n_routed_experts", 8),
        config.integer("num_experts_per_tok", 2),
        is_sigmoid=True,
        choice_bias="mixer.gate.e_score_correction_bias",
        normalizes=config.flag("norm_topk_prob", True),
        epsilon=1e-20,
        gain=config.number("routed_scaling_factor", 1),
        groups=config.integer("n_group", 1),
        chosen_groups=config.integer("topk_group", 1),
    )
    width, latent = config.integer("moe_intermediate_size", 7688), config.integer("moe_latent_size", 0, least=0)
    return Mixture(router, "mixer.experts", width, shared="mixer.shared_experts", latent=latent)
