"""Nemotron-H, where a layer is one of Mamba-2, attention without RoPE, or an MLP with a squared ReLU and no gate."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL, LINEAR, layer_types
from edgekit.exporters.architectures.mixers import Mamba2, read_step_limits, read_taps, require_silu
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
    kinds = layer_types(config, (FULL, LINEAR, _MLP), lambda layer: FULL)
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


def has_experts(config: Config) -> bool:
    """Its config counts experts even if no layer has any."""
    return _EXPERTS in listed_layers(config)
