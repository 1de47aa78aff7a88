"""Phi-3, 3.5 and 4: stacked matrices, and for Phi-4-mini RoPE on a part of each head."""

from dataclasses import replace
from functools import partial

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import layer_windows
from edgekit.exporters.architectures.rope import PARTIAL, as_full_rope
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config


def describe(config: Config) -> Decoder:
    values = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096).values
    for key in ("rope_scaling", "rope_parameters"):
        section = config.section(key)
        if section.get("rope_type", section.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names here
            values[key] = section | {"rope_type": "longrope"}
    decoder = Decoder.read(Config(values), max_context=4096, partial_rope=True)
    queries, keys, mlp = decoder.heads * decoder.head_size, decoder.kv_heads * decoder.head_size, decoder.intermediate
    stacks = {
        "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": {"gate_proj": mlp, "up_proj": mlp},
    }
    return replace(
        decoder,
        windows=layer_windows(config, config.integer("sliding_window", 0, least=0), lambda layer: True),
        storage=Storage(stacks, partial(_as_full_rope, decoder)) if PARTIAL in decoder.rope else Storage(stacks),
    )


def _as_full_rope(decoder: Decoder, name: str, weight: LazyWeight) -> LazyWeight:
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    return as_full_rope(weight, decoder.rope, decoder.head_size, name.endswith("k_proj.weight"))
