"""Untrained draft heads in their published layouts. Each starts out close to the target's own LM head."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from edgekit.exporters.architectures.layer_types import FULL
from edgekit.exporters.architectures.rope import PARTIAL
from edgekit.exporters.drafts.eagle import LAYER_IDS, default_layers
from edgekit.exporters.drafts.medusa_hydra import PREFIX_LAYER
from edgekit.exporters.drafts.mtp import LAYER_COUNT, QWEN
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.drafts.vocab_trim import select_rows
from edgekit.runtimes.ir.elements import Array

InitialHead: TypeAlias = tuple[dict[str, Any], dict[str, Array]]
"""A config, and tensors by name."""

_HEADS = 3
_RANDOM = np.random.default_rng(0)


def tapped_layers(layers: int) -> list[int]:
    """Where a new EAGLE-3 head reads the target: the published defaults, if the model is deep enough for them."""
    return default_layers(layers) if layers >= 7 else [0, layers // 2, layers - 1]


def _eagle3(target: Target, ids: Array) -> InitialHead:
    """A new EAGLE-3 head. Its attention starts by copying the current token, which it would be slow to learn."""
    layer, hidden = target.layer, target.hidden
    size = layer.head_size if hidden % layer.head_size == 0 else 16
    identity, nothing, matching = np.eye(hidden, dtype=np.float32), _zeros(hidden, hidden), _random(hidden, hidden, 1)
    tensors = {
        "fc.weight": np.hstack([nothing, nothing, identity]),
        **_mlp("layers.0", hidden, layer.intermediate),
        "layers.0.self_attn.q_proj.weight": np.hstack([matching, nothing]),
        "layers.0.self_attn.k_proj.weight": np.hstack([matching, nothing]),
        "layers.0.self_attn.v_proj.weight": np.hstack([identity, nothing]),
        "layers.0.self_attn.o_proj.weight": _random(hidden, hidden, 1),
        **_norms(hidden, "fc_norm.0", "fc_norm.1", "fc_norm.2", "layers.0.hidden_norm", "layers.0.input_layernorm"),
        "embed_tokens.weight": _in_fp16(target, target.embedding),  # speculators needs it stored
        "norm.weight": target.model.weights[target.final_norm].whole(),
        "lm_head.weight": select_rows(target.model.weights[target.head], ids).whole(),
    }
    if len(ids) < target.vocabulary:
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(target.vocabulary), ids)}
    verifier = {"name_or_path": target.model.facts["name"], "architectures": []}
    proposals = [{"proposal_type": "greedy", "speculative_tokens": 3}]
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": proposals,
            "default_proposal_method": "greedy",
            "verifier": verifier,
        },
        "draft_vocab_size": len(ids),
        LAYER_IDS: tapped_layers(target.layers),
        **dict.fromkeys(("fc_norm", "norm_before_residual"), True),
        **dict.fromkeys(("norm_before_fc", "norm_output"), False),
        "transformer_layer_config": {
            "model_type": "llama",
            "vocab_size": target.vocabulary,
            "hidden_size": hidden,
            "intermediate_size": layer.intermediate,
            "num_hidden_layers": 1,
            **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), hidden // size),
            "head_dim": size,
            "rms_norm_eps": layer.epsilon,
            "max_position_embeddings": layer.max_context,
            "rope_parameters": {"rope_type": "default", "rope_theta": layer.rope["rope_theta"]},
        },
    }
    return config, tensors


def _mtp(target: Target, ids: Array) -> InitialHead:
    """A new MTP layer in Qwen3.5's form, whatever the target's family: q_proj holds a gate, and norms count from 1."""
    layer, hidden, module = target.layer, target.hidden, f"{QWEN.layers}.0"
    queries, keys = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
    shapes = {
        "q": (2 * queries, hidden, 1),
        "k": (keys, hidden, 1),
        "v": (keys, hidden, 1),
        "o": (hidden, queries, 0.1),
    }
    tensors = {
        f"{QWEN.projection}.weight": np.hstack([_random(hidden, hidden, 0.5), np.eye(hidden, dtype=np.float32) / 2]),
        **{f"{module}.self_attn.{kind}_proj.weight": _random(*shape) for kind, shape in shapes.items()},
        **_mlp(module, hidden, layer.intermediate),
        **_norms(hidden, QWEN.token_norm, QWEN.state_norm, f"{module}.input_layernorm"),
        **_norms(layer.head_size, f"{module}.self_attn.q_norm", f"{module}.self_attn.k_norm"),
        f"{QWEN.final_norm}.weight": target.model.weights[target.final_norm].whole(),
    }
    rope = target.model.facts["rope"]
    config = {
        "model_type": "qwen3_5_text",
        "vocab_size": target.vocabulary,
        "hidden_size": hidden,
        "intermediate_size": layer.intermediate,
        **dict.fromkeys(("num_hidden_layers", LAYER_COUNT), 1),
        "layer_types": [FULL],
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.head_size,
        "rms_norm_eps": layer.epsilon,
        "max_position_embeddings": layer.max_context,
        "rope_parameters": {PARTIAL: 1.0} | (layer.rope if rope["rope_type"] == "longrope" else rope),
    }
    return config | _base_name(target), {name: x - 1 if x.ndim == 1 else x for name, x in tensors.items()}


def _medusa(target: Target, ids: Array) -> InitialHead:
    tensors: dict[str, Array] = {}
    for head in range(_HEADS):
        tensors |= _linear(f"{head}.0.linear", _zeros(target.hidden, target.hidden))
    return {"medusa_num_heads": _HEADS, "medusa_num_layers": 1, "version": "2", **_base_name(target)}, tensors


def _hydra(target: Target, has_prefix: bool) -> InitialHead:
    hidden, layer, blocks = target.hidden, target.layer, 2
    head_weight = _in_fp16(target, target.head)
    tensors: dict[str, Array] = {}
    for head in range(_HEADS):
        for block in range(blocks):
            name = f"hydra_mlp.{head}.{2 * block + 1 if has_prefix else block}"
            inputs = hidden * (1 if block else head + 2)
            tensors |= _linear(f"{name}.linear", _random(hidden, inputs, 0.1))
            if not block:
                tensors |= _linear(f"{name}.res_connection", np.eye(hidden, inputs, dtype=np.float32) / 2)
        tensors |= _linear(f"hydra_lm_head.{head}{'.1' * has_prefix}", head_weight)
    if has_prefix:
        prefix, queries = f"{PREFIX_LAYER}.layers.0", layer.heads * layer.head_size
        kv_shape = layer.kv_heads * layer.head_size, hidden, 1
        shapes = {"q": (queries, hidden, 1), "k": kv_shape, "v": kv_shape, "o": (hidden, queries, 0.1)}
        tensors |= {f"{prefix}.self_attn.{kind}_proj.weight": _random(*shape) for kind, shape in shapes.items()}
        tensors |= _mlp(prefix, hidden, layer.intermediate)
        tensors |= _norms(hidden, f"{prefix}.input_layernorm", f"{PREFIX_LAYER}.norm")
    kind = "prefix-mlp" if has_prefix else "mlp"
    shape = {"hydra_num_heads": _HEADS, "hydra_num_layers": blocks, "hydra_head_arch": kind}
    return {**shape, "grounded_heads": True, "hidden_state_offset": 0, **_base_name(target)}, tensors


INITIAL_HEADS: dict[str, Callable[[Target, Array], InitialHead]] = {
    "eagle3": _eagle3,
    "medusa": _medusa,
    "hydra": lambda target, ids: _hydra(target, has_prefix=False),
    "hydra++": lambda target, ids: _hydra(target, has_prefix=True),
    "mtp": _mtp,
}
"""Each method's initialiser, which takes the ids of the tokens that the head is to learn."""


def _base_name(target: Target) -> dict[str, Any]:
    return {"base_model_name_or_path": target.model.facts["name"]}


def _in_fp16(target: Target, name: str) -> Array:
    return np.vstack([block.astype(np.float16) for block in target.model.weights[name].blocks(1024)])


def _zeros(*shape: int) -> Array:
    return np.zeros(shape, np.float32)


def _random(outputs: int, inputs: int, gain: float) -> Array:
    return _RANDOM.standard_normal((outputs, inputs), np.float32) * np.float32(gain / inputs**0.5)


def _linear(module: str, weight: Array) -> dict[str, Array]:
    return {f"{module}.weight": weight, f"{module}.bias": _zeros(len(weight))}


def _norms(width: int, *modules: str) -> dict[str, Array]:
    return {f"{module}.weight": np.ones(width, np.float32) for module in modules}


def _mlp(layer: str, hidden: int, intermediate: int) -> dict[str, Array]:
    shapes = {"gate": (intermediate, hidden, 1), "up": (intermediate, hidden, 1), "down": (hidden, intermediate, 0.1)}
    matrices = {f"{layer}.mlp.{kind}_proj.weight": _random(*shape) for kind, shape in shapes.items()}
    return matrices | _norms(hidden, f"{layer}.post_attention_layernorm")
