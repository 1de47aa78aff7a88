"""Granite 3, which is Llama with four multipliers, and Granite 4, whose layers may be Mamba-2. Both have mixtures."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures import llama
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL, LINEAR, layer_types
from edgekit.exporters.architectures.mixers import Mamba2, read_step_limits, read_taps, require_silu
from edgekit.exporters.architectures.mixture import Mixture, Router
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config


def describe(config: Config) -> Decoder:
    """Folds residual_multiplier away: only norms read the residual stream, so scaling all of it up is the same."""
    decoder, stream_scale = llama.describe(config), 1 / config.number("residual_multiplier", 1)
    divisor = config.number("logits_scaling", 1)

    def divide_logits(name: str, weight: LazyWeight) -> LazyWeight:
        return weight.map(lambda values: values / divisor) if name == "model.norm.weight" else weight

    return replace(
        decoder,
        stream_scale=stream_scale,
        epsilon=decoder.epsilon * stream_scale**2,
        embedding_scale=config.number("embedding_multiplier", 1) * stream_scale,
        attention_scale=config.number("attention_multiplier", 1),
        storage=Storage(adjust=divide_logits),
    )


def describe_moe(config: Config) -> Decoder:
    return replace(describe(config), mixture=_mixture(config))


def describe_granite4(config: Config) -> Decoder:
    sizes = {"vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32}
    config = config.with_defaults(**sizes, num_attention_heads=32, max_position_embeddings=2048)
    config = config.with_defaults(layer_types=config.values.get("layers_block_type"))
    kinds = layer_types(config, (FULL, LINEAR), lambda layer: LINEAR)
    mixers = tuple(_mamba(config) if kind == LINEAR else None for kind in kinds)
    decoder, size = describe(config), config.integer("shared_intermediate_size", 1024)
    stacks = {
        "shared_mlp.input_linear": {"mlp.gate_proj": size, "mlp.up_proj": size},
        "shared_mlp.output_linear": {"mlp.down_proj": decoder.hidden},
    }
    ropes = () if config.values.get("position_embedding_type") == "rope" else (None,) * len(decoder.windows)
    storage = replace(decoder.storage, stacks=stacks)
    mixture = _mixture(config, "mlp") if config.integer("num_local_experts", 8, least=0) else None
    return replace(decoder, intermediate=size, ropes=ropes, mixers=mixers, mixture=mixture, storage=storage)


def _mixture(config: Config, shared: str = "") -> Mixture:
    counts = config.integer("num_local_experts", 8), config.integer("num_experts_per_tok", 2)
    router = Router("block_sparse_moe.router", *counts)
    return Mixture(router, "block_sparse_moe.experts", config.integer("intermediate_size"), shared=shared)


def _mamba(config: Config) -> Mamba2:
    require_silu(config, "hidden_act")
    heads, width = (
        config.integer("mamba_n_heads", 128),
        config.integer("mamba_expand", 2) * config.integer("hidden_size"),
    )
    if width % heads:
        raise CheckpointError(
            f"In config.json, mamba_n_heads must divide mamba_expand * hidden_size, which is {width}."
        )
    return Mamba2(
        name="mamba",
        groups=config.integer("mamba_n_groups", 1),
        heads=heads,
        state_size=config.integer("mamba_d_state", 256),
        head_size=width // heads,
        taps=read_taps(config, "mamba_d_conv", 4),
        convolution_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias", False),
        step_limits=read_step_limits(config),
        epsilon=config.number("rms_norm_eps", 1e-6),
    )
