"""The config.json that a GGUF file's settings stand for, in each architecture.

Kinds of layer and biases are read from the tensors, which every version of the converter has written alike.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.config import Config
from edgekit.exporters.sources.gguf.header import shortest
from edgekit.exporters.sources.gguf.model_file import ModelFile
from edgekit.exporters.sources.gguf.rope import rope_parameters, sliding_rope_parameters
from edgekit.exporters.sources.gguf.vocabulary import generation_settings

Values: TypeAlias = dict[str, Any]

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_WINDOW, _FINAL_CAP = "attention.sliding_window", "final_logit_softcapping"
_EXPERTS, _SHARED_EXPERT = "ffn_down_exps", "ffn_down_shexp"


class _Header:
    """A file, with the sizes that all families have."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.settings = file, (settings := file.settings)
        self.mtp_layers = settings.integer("nextn_predict_layers", 0, least=0)
        if not 0 < (layers := settings.integer("block_count") - self.mtp_layers) <= len(file.tensors):
            raise CheckpointError(f"{file.name} has too few tensors for {layers} layers, so it holds no whole model.")
        self.layers, self.hidden = range(layers), settings.integer("embedding_length")
        self.heads = max(self.by_layer("attention.head_count")) or 1
        self.kv_heads = self.by_layer("attention.head_count_kv", self.heads)
        self.head_size = settings.integer("attention.key_length", self.hidden // self.heads)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        """A setting that is one number, or one for each layer."""
        given = self.settings.values.get(key)
        listed = given if isinstance(given, list) and len(given) >= len(self.layers) else [given] * len(self.layers)
        whole = (int(each) if type(each) is bool else each for each in listed[: len(self.layers)])
        return [Config({key: each}, self.file.name).integer(key, default, least=0) for each in whole]

    def read(self, **keys: str) -> Values:
        """The file's settings of these names, under the checkpoint's. Absent ones get the family's defaults."""
        return {ours: self.settings.values[theirs] for ours, theirs in keys.items() if theirs in self.settings.values}

    def has(self, name: str, layer: int | None = None) -> bool:
        return any(f"blk.{at}.{name}" in self.file.tensors for at in (self.layers if layer is None else [layer]))

    def kinds(self, marks: dict[str, str], others: list[str] | None = None) -> list[str]:
        """Each layer's type, by the tensors that mark one."""
        usual = others or [_FULL] * len(self.layers)
        return [next((marks[name] for name in marks if self.has(name, at)), usual[at]) for at in self.layers]

    def windows(self, period: int) -> list[str]:
        """Each layer's type, from a mark for each or from the period of the global ones."""
        if isinstance(self.settings.values.get(key := f"{_WINDOW}_pattern"), list):
            return [_SLIDING if slides else _FULL for slides in self.by_layer(key)]
        period = self.settings.integer(key, period)
        return [_SLIDING if (layer + 1) % period else _FULL for layer in self.layers]

    @property
    def rope(self) -> Values:
        return rope_parameters(self.file, self.head_size)

    @property
    def mlp_width(self) -> int:
        return self.inputs("ffn_down") or self.hidden

    def inputs(self, module: str) -> int:
        """Of the first such matrix, or 0 if there is none."""
        found = (self.file.tensors.get(f"blk.{layer}.{module}.weight") for layer in range(self.layers.stop + 1))
        return next((matrix.shape[-1] for matrix in found if matrix), 0)

    def experts(
        self, total: str = "num_experts", chosen: str = "num_experts_per_tok", width: str = "moe_intermediate_size"
    ) -> Values:
        """A mixture's sizes, under the family's keys."""
        if not (inputs := self.inputs(_EXPERTS)):
            raise CheckpointError(f"{self.file.name} lacks the tensors of its experts, such as {_EXPERTS}.weight.")
        counts = self.settings.integer("expert_count"), self.settings.integer("expert_used_count")
        return dict(zip((total, chosen, width), (*counts, inputs), strict=True))

    @property
    def router_gain(self) -> Values:
        """In llama.cpp, 0 means none."""
        return {"routed_scaling_factor": self.settings.values.get("expert_weights_scale") or 1.0}


def _shared(header: _Header) -> Values:
    file, settings = header.file, header.settings
    epsilon = "attention.layer_norm_epsilon"  # Nemotron-H's name for it
    return {
        "vocab_size": file.require("token_embd.weight").shape[0],
        "hidden_size": header.hidden,
        "intermediate_size": header.mlp_width,
        "num_hidden_layers": len(header.layers),
        "num_attention_heads": header.heads,
        "num_key_value_heads": max(header.kv_heads),
        "head_dim": header.head_size,
        "max_position_embeddings": settings.integer("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon", settings.values.get(epsilon)),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": header.has("attn_output.bias"),
        "mlp_bias": header.has("ffn_down.bias") or header.has(f"{_SHARED_EXPERT}.bias"),
    }


def _plain(header: _Header) -> Values:
    return {"model_type": header.file.architecture, "rope_parameters": header.rope}


def _mistral3(header: _Header) -> Values:
    growth = header.read(llama_4_scaling_beta="attention.temperature_scale")
    kind = "ministral3" if growth else "mistral"
    return {"model_type": kind, "rope_parameters": header.rope | growth, "sliding_window": None}


def _smollm3(header: _Header) -> Values:
    key = "attention.rope_pattern"
    return _plain(header) | {"no_rope_layers": header.by_layer(key) if key in header.settings.values else None}


def _phi3(header: _Header) -> Values:
    original = header.read(original_max_position_embeddings="rope.scaling.original_context_length")
    return _plain(header) | original | header.read(sliding_window=_WINDOW)


def _qwen3_5(header: _Header) -> Values:
    settings, heads = header.settings, header.settings.integer("ssm.time_step_rank")
    return {
        "model_type": "qwen3_5_text",
        "rope_parameters": {"partial_rotary_factor": 1.0} | header.rope,
        "layer_types": header.kinds({"ssm_a": _LINEAR}),
        "linear_num_key_heads": settings.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": settings.integer("ssm.state_size"),
        "linear_value_head_dim": settings.integer("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": settings.integer("ssm.conv_kernel"),
        "mtp_num_hidden_layers": header.mtp_layers,
    }


def _qwen3_moe(header: _Header) -> Values:
    dense = [layer for layer in header.layers if header.has("ffn_down.weight", layer)]
    own = {"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": dense}
    return _plain(header) | header.experts() | own


def _qwen3_5_moe(header: _Header) -> Values:
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": header.inputs(_SHARED_EXPERT) or None}
    return _qwen3_5(header) | header.experts() | own


def _gpt_oss(header: _Header) -> Values:
    """The first files do not say that YaRN's range is not rounded."""
    rope = header.rope
    return header.experts(width="intermediate_size") | {
        "model_type": "gpt_oss",
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
        "layer_types": header.windows(2),
        "sliding_window": header.settings.integer(_WINDOW),
    }


def _gemma(header: _Header, period: int, layers_of_27b: int) -> Values:
    """Files lack the attention's scale, which only the 27B models do not take from the size of a head."""
    scalar = header.hidden // header.heads if len(header.layers) == layers_of_27b else header.head_size
    caps = header.read(attn_logit_softcapping="attn_logit_softcapping", final_logit_softcapping=_FINAL_CAP)
    return caps | {"query_pre_attn_scalar": scalar, "layer_types": header.windows(period)}


def _gemma2(header: _Header) -> Values:
    return _plain(header) | _gemma(header, 2, 46) | header.read(sliding_window=_WINDOW)


def _two_ropes(header: _Header, base: float) -> Values:
    return {"rope_parameters": {_FULL: header.rope, _SLIDING: sliding_rope_parameters(header.file, base)}}


def _gemma3(header: _Header) -> Values:
    window = header.settings.integer(_WINDOW, 0, least=0)
    return {"model_type": "gemma3_text", "sliding_window": window} | _gemma(header, 6, 62) | _two_ropes(header, 1e4)


def _gemma4(header: _Header) -> Values:
    settings, kinds, width = header.settings, header.windows(6), header.mlp_width
    sizes = {_FULL: header.head_size, _SLIDING: settings.integer("attention.key_length_swa")}
    first_global = kinds.index(_FULL) if _FULL in kinds else 0
    mixture = header.experts(chosen="top_k_experts") | {"enable_moe_block": True} if header.inputs(_EXPERTS) else {}
    return mixture | {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "sliding_window": settings.integer(_WINDOW),
        "per_layer_config": {
            str(at): {"head_dim": sizes[kinds[at]], "num_key_value_heads": header.kv_heads[at]} for at in header.layers
        },
        "attention_k_eq_v": header.has("attn_k.weight", first_global) and not header.has("attn_v.weight", first_global),
        "num_kv_shared_layers": settings.integer("attention.shared_kv_layers", 0, least=0),
        "use_double_wide_mlp": header.by_layer("feed_forward_length")[-1] == 2 * width,
        "hidden_size_per_layer_input": settings.integer("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": header.file.require("token_embd.weight").shape[0],
        **header.read(final_logit_softcapping=_FINAL_CAP),
        **_two_ropes(header, 1e4),
    }


def _granite(header: _Header) -> Values:
    values = _plain(header) | {"attention_multiplier": header.head_size**-0.5}
    values |= header.read(attention_multiplier="attention.scale", embedding_multiplier="embedding_scale")
    values |= header.read(residual_multiplier="residual_scale", logits_scaling="logit_scale")
    architecture, shared_width = header.file.architecture, header.inputs(_SHARED_EXPERT)
    is_mixture = architecture == "granitemoe" or header.inputs(_EXPERTS)
    values |= header.experts("num_local_experts", width="intermediate_size") if is_mixture else {"num_local_experts": 0}
    if architecture != "granitehybrid" and not shared_width and "rope.scaling.finetuned" not in header.settings.values:
        return values
    # Granite 4, for which that setting says whether there is RoPE
    values |= {"model_type": "granitemoehybrid", "shared_intermediate_size": shared_width or header.mlp_width}
    values["position_embedding_type"] = "rope" if header.settings.flag("rope.scaling.finetuned", True) else "nope"
    values |= {"layer_types": header.kinds({"ssm_a": _LINEAR}), "mamba_proj_bias": header.has("ssm_in.bias")}
    values |= header.read(mamba_n_heads="ssm.time_step_rank", mamba_n_groups="ssm.group_count")
    values |= header.read(mamba_d_state="ssm.state_size", mamba_d_conv="ssm.conv_kernel")
    expansion = header.settings.integer("ssm.inner_size", header.hidden) // header.hidden
    return values | {"mamba_expand": expansion, "mamba_conv_bias": header.has("ssm_conv1d.bias")}


def _nemotron(header: _Header) -> Values:
    settings, heads = header.settings, header.settings.integer("ssm.time_step_rank")
    return (_nemotron_mixture(header) if header.inputs(_EXPERTS) else {}) | {
        "model_type": "nemotron_h",
        "layers_block_type": header.kinds({"ssm_a": _LINEAR, "ffn_up.weight": "mlp", "ffn_gate_inp.weight": "moe"}),
        "layer_norm_epsilon": _shared(header)["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": settings.integer("ssm.inner_size") // heads,
        "use_conv_bias": header.has("ssm_conv1d.bias"),
        "use_bias": header.has("ssm_in.bias"),
        **header.read(n_groups="ssm.group_count", ssm_state_size="ssm.state_size", conv_kernel="ssm.conv_kernel"),
    }


def _nemotron_mixture(header: _Header) -> Values:
    return {
        "moe_shared_expert_intermediate_size": header.inputs(_SHARED_EXPERT) or None,
        "moe_latent_size": header.inputs("ffn_latent_up"),
        "norm_topk_prob": header.settings.flag("expert_weights_norm", False),
        **header.read(n_group="expert_group_count", topk_group="expert_group_used_count"),
        **header.experts("n_routed_experts"),
        **header.router_gain,
    }


def _lfm(header: _Header, attention: list[str] | None) -> Values:
    return header.read(norm_eps="attention.layer_norm_rms_epsilon", conv_L_cache="shortconv.l_cache") | {
        "layer_types": header.kinds({"shortconv.conv.weight": "conv"}, attention),
        "conv_bias": header.has("shortconv.conv.bias"),
    }


def _lfm2(header: _Header) -> Values:
    return _plain(header) | _lfm(header, None) | {"block_auto_adjust_ff_dim": False}


def _lfm2_moe(header: _Header) -> Values:
    dense = sum(header.has("ffn_down.weight", layer) for layer in header.layers)
    own = {"model_type": "lfm2_moe", "num_dense_layers": dense, "use_expert_bias": header.has("exp_probs_b.bias")}
    return _lfm2(header) | header.experts() | header.router_gain | own


def _lfm3(header: _Header) -> Values:
    parts = {"use_sandwich_norm": "post_ffw_norm.weight", "use_attention_gate": "attn_gate.weight"}
    values = {"model_type": "lfm3"} | header.read(sliding_window=_WINDOW) | _two_ropes(header, 1e4)
    return values | _lfm(header, header.windows(1)) | {key: header.has(name) for key, name in parts.items()}


def _muse(header: _Header) -> Values:
    """The converter makes its weightless norms into weights, of which the queries' hold the attention's scale."""
    queries, keys = (header.file.small(f"blk.0.attn_{kind}_norm.weight") for kind in "qk")
    if (queries != queries[0]).any() or (keys != 1).any():
        raise CheckpointError(f"In {header.file.name}, the norms of queries and keys have weights. Muse has none.")
    kinds = header.windows(4)
    return {
        "model_type": "muse_glimmer_text",
        "rope_parameters": header.rope,
        "layer_types": kinds,
        "layer_rope_theta": [int(kind == _SLIDING) for kind in kinds],
        "qk_scale_factor": shortest(queries[0]),
        **header.read(sliding_window=_WINDOW, output_multiplier="logit_scale", final_logit_softcapping=_FINAL_CAP),
    }


_FAMILIES: dict[str, Callable[[_Header], Values]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "lfm3": _lfm3,
    "llama": _plain,
    "mistral3": _mistral3,
    "muse-glimmer": _muse,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "phi3": _phi3,
    "qwen2": _plain,
    "qwen3": _plain,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "qwen3moe": _qwen3_moe,
    "smollm3": _smollm3,
}
_MIXTURES = [name for name in _FAMILIES if name.endswith("moe") or name in ("gemma4", "gpt-oss", "granitehybrid")]


def checkpoint_config(file: ModelFile) -> Config:
    _check_supported(file)
    header = _Header(file)
    return Config(_shared(header) | _FAMILIES[file.architecture](header) | generation_settings(file), file.name)


def _check_supported(file: ModelFile) -> None:
    settings = file.settings
    has_experts = settings.integer("expert_count", 0, least=0) > 1 or any("_exps." in name for name in file.tensors)
    if has_experts and file.architecture not in _MIXTURES:
        raise CheckpointError(
            f"{file.name} is a mixture-of-experts model with the architecture {file.architecture!r}, which is not "
            f"supported. In GGUF, these mixtures are: {', '.join(_MIXTURES)}."
        )
    if file.architecture not in _FAMILIES:
        raise CheckpointError(
            f"{file.name} has the architecture {file.architecture!r}, which is not supported. "
            f"In GGUF, these are: {', '.join(_FAMILIES)}."
        )
    if not settings.flag("attention.causal", True):
        raise CheckpointError(f"The attention of {file.name} is not causal, so it embeds text and cannot write any.")
    if any("hadamard" in key for key in settings.values):
        raise CheckpointError(f"{file.name} needs a Hadamard rotation at run time, which is not supported.")
