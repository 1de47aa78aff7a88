"""Gemma 4: per-layer embeddings, layers that share earlier layers' caches, and wider heads in the global layers."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures import gemma, per_layer_inputs
from edgekit.exporters.architectures.decoder import Decoder, check_heads
from edgekit.exporters.architectures.layer_types import FULL, SLIDING
from edgekit.exporters.architectures.mixture import Mixture, Router
from edgekit.exporters.architectures.rope import ropes_by_layer_type
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config

_SIZES = {"vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30}
_ROPES = {SLIDING: {}, FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
_PER_LAYER = {"head_dim", "num_key_value_heads"}


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**_SIZES, num_attention_heads=8, sliding_window=512)
    ropes = ropes_by_layer_type(config, _ROPES)
    is_embedder = config.values.get("use_bidirectional_attention") == "all"  # "vision" concerns pictures alone
    plain = {"rope_parameters": None, "sliding_window": config.integer("sliding_window", 512)}
    decoder = gemma.describe_shared(
        Config(config.values | plain | {"use_bidirectional_attention": is_embedder}), 131_072, period=6
    )
    windows = (*decoder.windows[:-1], 0)  # transformers makes the last layer global, whatever the config says
    own_caches = len(windows) - config.integer("num_kv_shared_layers", 0, least=0)
    lenders = {window: layer for layer, window in enumerate(windows[: max(own_caches, 0)])}
    if own_caches and lenders.keys() != set(windows):
        raise CheckpointError("In config.json, num_kv_shared_layers leaves a kind of layer with no cache to share.")
    keys_as_values, is_wide = (config.flag(key, False) for key in ("attention_k_eq_v", "use_double_wide_mlp"))
    shapes = [_head_shape(own, decoder) for own in _layer_sizes(config, windows, keys_as_values)]
    if own_caches and any(shapes[at] != shapes[lenders[windows[at]]] for at in range(own_caches, len(windows))):
        raise CheckpointError("In config.json, per_layer_config gives other heads to layers that share one cache.")

    def at_layer(layer: Decoder, index: int) -> Decoder:
        shares = index >= own_caches
        head_size, kv_heads = shapes[index]
        return replace(
            layer,
            head_size=head_size,
            kv_heads=kv_heads,
            intermediate=layer.intermediate * (2 if shares and is_wide else 1),
            keys_as_values=keys_as_values and not windows[index],
            lender=f"model.layers.{lenders.get(windows[index])}" if shares else "",
        )

    size = config.integer("hidden_size_per_layer_input", 256, least=0)
    if size and config.integer("vocab_size_per_layer_input", 262_144) != decoder.vocabulary:
        raise CheckpointError(
            "Its vocab_size_per_layer_input must equal vocab_size. "
            "An adapter that resizes the embedding must also save embed_tokens_per_layer."
        )
    shared = range(own_caches, len(windows))
    return replace(
        decoder,
        windows=windows,
        rope=ropes[FULL],
        ropes=tuple(ropes[SLIDING if window else FULL] for window in windows),
        head_norms=True,
        value_norms=True,
        layer_scalars=True,
        attention_scale=1.0,
        per_layer_inputs=per_layer_inputs.PerLayerInputs(size, len(windows)) if size else None,
        at_layer=at_layer,
        mixture=_mixture(config) if config.flag("enable_moe_block", False) else None,
        storage=Storage(adjust=_adjust),
        ignored=tuple(f"model.layers.{layer}.self_attn.{kind}_" for layer in shared for kind in "kv"),
    )


def describe_unified(config: Config) -> Decoder:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    return describe(Config(config.values | {"hidden_size_per_layer_input": 0, "enable_moe_block": False}))


def _mixture(config: Config) -> Mixture:
    counts = config.integer("num_experts"), config.integer("top_k_experts")
    router = Router("router.proj", *counts, gains="router.per_expert_scale")
    return Mixture(router, "experts", config.integer("moe_intermediate_size"), shared="mlp", has_own_norms=True)


def _layer_sizes(config: Config, windows: tuple[int, ...], keys_as_values: bool) -> list[Config]:
    """Each layer's own head settings, from per_layer_config or else from the keys that the first releases had."""
    if "per_layer_config" not in config.values:
        heads = config.values.get("num_global_key_value_heads") if keys_as_values else None
        whole = {"head_dim": config.integer("global_head_dim", 512), "num_key_value_heads": heads}
        return [Config({} if window else whole) for window in windows]
    given = Config({key.lstrip("0") or "0": value for key, value in config.section("per_layer_config").items()})
    sizes = [given.section(str(layer)) for layer in range(len(windows))]
    if others := sorted({key for each in sizes for key in each} - _PER_LAYER):
        raise CheckpointError(
            f"In config.json, per_layer_config sets {others[0]}, which must be the same in all layers."
        )
    return [Config(each) for each in sizes]


def _head_shape(own: Config, decoder: Decoder) -> tuple[int, int]:
    size, kv_heads = own.integer("head_dim", decoder.head_size), own.integer("num_key_value_heads", decoder.kv_heads)
    check_heads(decoder.heads, kv_heads, size)
    return size, kv_heads


def _adjust(name: str, weight: LazyWeight) -> LazyWeight:
    if name.endswith(".router.scale"):  # the weight of the router's norm, but for this factor
        return weight.map(lambda values: values * weight.shape[0] ** -0.5)
    is_gate = name.endswith(f"{per_layer_inputs.GATE}.weight")
    return weight.scaled(per_layer_inputs.HEADROOM) if is_gate else gemma.with_mlp_headroom(name, weight)
