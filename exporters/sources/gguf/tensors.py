"""Gives a file's tensors a checkpoint's names, and undoes what llama.cpp's converter did to each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.config import Config
from edgekit.exporters.sources.fused_experts import gate_and_up
from edgekit.exporters.sources.gguf.header import Tensor
from edgekit.exporters.sources.gguf.model_file import ModelFile
from edgekit.exporters.sources.gguf.views import ExpertRows, Joined, View
from edgekit.runtimes.ir.elements import Array

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias)?", re.DOTALL)
_SETTINGS = ("rope_freqs", "rope_factors_long", "rope_factors_short")
"""These became part of the config."""
_BARE = ("A_log", "D", "_bias", "layer_scalar", "sinks", "scale")
"""Parameters of no module, whose names end without .weight or .bias."""
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "token_embd_norm": "model.embedding_norm",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def _within(module: str, **names: str) -> dict[str, str]:
    return {theirs: f"{module}.{ours}" for theirs, ours in names.items()}


_ATTENTION = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
_RECURRENT = {"ssm_conv1d": "conv1d", "ssm_dt": "dt_bias", "ssm_a": "A_log", "ssm_norm": "norm", "ssm_out": "out_proj"}
_MAMBA = _RECURRENT | {"ssm_in": "in_proj", "ssm_d": "D"}
_LLAMA = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"} | _within("mlp", **_MLP)
_LLAMA |= _within("self_attn", **_ATTENTION, attn_q_norm="q_norm", attn_k_norm="k_norm", attn_gate="gate_proj")
_SANDWICH = {"post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm"}
_SANDWICH |= {"post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection"}
_GEMMA4 |= {"post_norm": "post_per_layer_input_norm", "layer_output_scale": "layer_scalar"}
_LFM = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}
_LFM |= {f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")}
_LFM |= _within("feed_forward", ffn_gate="w1", ffn_up="w3", ffn_down="w2")
_LFM2 = _within("self_attn", attn_output="out_proj", attn_q_norm="q_layernorm", attn_k_norm="k_layernorm")
_LFM3 = {"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"}
_DELTA_NET = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_alpha": "in_proj_a", "ssm_beta": "in_proj_b"}
_EXPERTS, _SHARED = ({f"{theirs}_{kind}": ours for theirs, ours in _MLP.items()} for kind in ("exps", "shexp"))
_QWEN_MIXTURE = {"ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate"}
_QWEN_MIXTURE |= _within("mlp.experts", **_EXPERTS) | _within("mlp.shared_expert", **_SHARED)
_QWEN3_5 = _within("linear_attn", **_RECURRENT, **_DELTA_NET) | {"post_attention_norm": "post_attention_layernorm"}
_GPT_OSS = {"ffn_gate_inp": "mlp.router", "attn_sinks": "self_attn.sinks"} | _within("mlp.experts", **_EXPERTS)
_GPT_OSS |= {"post_attention_norm": "post_attention_layernorm"}
_GEMMA4 |= _within("experts", **_EXPERTS) | {"pre_ffw_norm_2": "pre_feedforward_layernorm_2"}
_GEMMA4 |= {f"post_ffw_norm_{at}": f"post_feedforward_layernorm_{at}" for at in (1, 2)}
_GEMMA4 |= {"ffn_gate_inp": "router.proj", "ffn_gate_inp.scale": "router.scale"}
_GEMMA4 |= {"ffn_down_exps.scale": "router.per_expert_scale"}
_GRANITE_MIXTURE = {"ffn_gate_inp": "block_sparse_moe.router"} | _within("block_sparse_moe.experts", **_EXPERTS)
_GRANITE4 = _within("mamba", **_MAMBA) | _GRANITE_MIXTURE | _within("mlp", **_SHARED)
_GRANITE4 |= dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear")
_LFM2 |= _within("feed_forward", ffn_gate_inp="gate", exp_probs_b="expert_bias")
_LFM2 |= _within("feed_forward.experts", **_EXPERTS)
_NEMOTRON = _within("mixer", **_ATTENTION, **_MLP, **_MAMBA) | {"attn_norm": "norm"}
_NEMOTRON |= _within("mixer", ffn_gate_inp="gate", exp_probs_b="gate.e_score_correction_bias")
_NEMOTRON |= _within("mixer", ffn_latent_down="fc1_latent_proj", ffn_latent_up="fc2_latent_proj")
_NEMOTRON |= _within("mixer.experts", **_EXPERTS) | _within("mixer.shared_experts", **_SHARED)
_NEMOTRON_MTP = {theirs: f"{int(not theirs.startswith('attn_'))}.{ours}" for theirs, ours in _NEMOTRON.items()}
_NEMOTRON_MTP |= {f"nextn.{name}": f"0.{name}" for name in ("eh_proj", "enorm", "hnorm")}
_NEMOTRON_MTP |= {"post_attention_norm": "1.norm", "nextn.shared_head_norm": "1.final_layernorm"}


@dataclass(frozen=True)
class _Layout:
    names: dict[str, str] = field(default_factory=dict)
    """The checkpoint's names within a layer, where they are not Llama's."""
    interleaves: bool = False
    """Whether the two dimensions that RoPE pairs lie side by side in the file."""
    counts_from_one: str = "(?!)"
    """A pattern for the norms whose weights the checkpoint has less 1."""
    final_norm: str = "model.norm"
    dropped: tuple[str, ...] = ()
    """Tensors that became part of the config."""
    mtp_names: dict[str, str] = field(default_factory=dict)
    """The names within mtp.layers, where the file has made one layer of several."""


_INTERLEAVED, _GEMMA = _Layout(interleaves=True), _Layout(_SANDWICH, counts_from_one="norm")
_LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "smollm3", "granite"), _INTERLEAVED),
    **dict.fromkeys(("qwen2", "qwen3"), _Layout()),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _Layout(_LFM | _LFM2, final_norm="model.embedding_norm")),
    **dict.fromkeys(
        ("qwen3_5_text", "qwen3_5_moe_text"),
        _Layout(_QWEN3_5 | _QWEN_MIXTURE, counts_from_one=r"(?<!linear_attn\.)norm"),
    ),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA),
    "gemma4_text": _Layout(_SANDWICH | _GEMMA4),
    "gpt_oss": _Layout(_GPT_OSS),
    "granitemoe": _Layout(_GRANITE_MIXTURE, True),
    "granitemoehybrid": _Layout(_GRANITE4, True),
    "lfm3": _Layout(_LFM | _LFM3, final_norm="model.embedding_norm"),
    "muse_glimmer_text": _Layout(_SANDWICH, True, "layernorm", dropped=("attn_q_norm", "attn_k_norm")),
    "nemotron_h": _Layout(_NEMOTRON, True, final_norm="model.norm_f", mtp_names=_NEMOTRON_MTP),
    "phi3": _Layout({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "qwen3_moe": _Layout(_QWEN_MIXTURE),
}


def checkpoint_tensors(file: ModelFile, config: Config) -> dict[str, View | Joined]:
    """Tensors that are not known keep their names, so that they are reported as unused."""
    layout, layers = _LAYOUTS[config.values["model_type"]], config.integer("num_hidden_layers")
    inner, outer = _LLAMA | layout.names, _OUTSIDE_LAYERS | {"output_norm": layout.final_norm}
    views: dict[str, View] = {}
    for tensor in file.tensors.values():
        layer, stem, ending = _NAME.fullmatch(tensor.name).groups("")  # type: ignore[union-attr]
        if stem in (*_SETTINGS, *layout.dropped):
            continue
        try:
            is_routed = stem.endswith("_exps")
            parts = (
                _projections(tensor, stem) if is_routed else _unfused(file, config, layer, stem, _shaped(tensor, stem))
            )
            for part, view in parts:
                if layer and int(layer) == layers and part in layout.mtp_names:
                    name = f"mtp.layers.{layout.mtp_names[part]}"
                elif part in outer:
                    name = outer[part]
                elif layer and part in inner:
                    owner = f"model.layers.{layer}" if int(layer) < layers else f"mtp.layers.{int(layer) - layers}"
                    name = f"{owner}.{inner[part]}"
                else:
                    name = ""
                name = tensor.name if not name else name if name.endswith(_BARE) else name + ending
                if views.setdefault(name, restored := _restored(view, name, layout, config)) is not restored:
                    raise CheckpointError(f"{file.name} holds {name} twice.")
        except ValueError as error:
            raise CheckpointError(
                f"In {file.name}, {tensor.name} cannot have the shape {list(tensor.shape)}."
            ) from error
    return _with_joined_mlps(views) if config.values["model_type"] == "granitemoehybrid" else dict(views)


def _projections(tensor: Tensor, stem: str) -> Iterator[tuple[str, View]]:
    """All experts' rows as one matrix, or their biases as one vector. The converter may have joined gate and up."""
    experts, height, *inputs = tensor.shape
    halves = {f"ffn_{part}_exps": rows for part, rows in gate_and_up(height, is_gpt_oss=False).items()}
    for name, own in (halves if stem == "ffn_gate_up_exps" else {stem: range(height)}).items():
        yield name, View(tensor, ExpertRows(experts, height, own), tuple(inputs))


def _shaped(tensor: Tensor, stem: str) -> View:
    if stem == "ffn_gate_inp_shexp":  # older files have it as a vector
        return View.of(tensor, (1,) * (len(tensor.shape) == 1) + tensor.shape)
    if stem in ("ssm_a", "ssm_d", "ssm_norm"):
        return View.of(tensor, (int(np.prod(tensor.shape)),))
    is_convolution = stem in ("ssm_conv1d", "shortconv.conv") and len(tensor.shape) == 2
    return View.of(tensor, (tensor.shape[0], 1, tensor.shape[1]) if is_convolution else tensor.shape)


def _unfused(file: ModelFile, config: Config, layer: str, stem: str, view: View) -> Iterator[tuple[str, View]]:
    """Splits the matrices that the converter may join because they read one input."""
    height, kind = len(view.rows), config.values["model_type"]
    if stem == "ssm_beta_alpha":
        starts = {"ssm_beta": 0, "ssm_alpha": height // 2}
    elif stem == "attn_qkv_gate":
        starts = {"attn_qkv": 0, "attn_gate": height - file.require(f"blk.{layer}.ssm_out.weight").shape[-1]}
    elif stem == "attn_qkv" and kind != "phi3" and (output := file.tensors.get(f"blk.{layer}.attn_output.weight")):
        queries = output.shape[-1] * (2 if kind.startswith("qwen3_5") else 1)  # with their gates
        starts = {"attn_q": 0, "attn_k": queries, "attn_v": (height + queries) // 2}
    else:
        starts = {stem: 0}
    for (name, start), stop in zip(starts.items(), [*starts.values(), height][1:], strict=True):
        yield name, view.part(slice(start, stop))


def _restored(view: View, name: str, layout: _Layout, config: Config) -> View:
    if layout.interleaves and re.search(r"\.[qk]_proj\.", name):
        return view.part(
            np.arange(len(view.rows)).reshape(-1, config.integer("head_dim") // 2, 2).swapaxes(1, 2).ravel()
        )
    if re.search(layout.counts_from_one, name):
        return replace(view, change=lambda values: values - 1)
    if name.endswith("A_log"):
        view = replace(view, change=_log_of_decay)
    return _with_heads_grouped(view, name, config) if ".linear_attn." in name and ".norm." not in name else view


def _log_of_decay(rates: Array) -> Array:
    logs: Array = np.log(np.maximum(-rates, np.finfo(np.float32).tiny))
    return logs


def _with_heads_grouped(view: View, name: str, config: Config) -> View:
    """In the file, Gated DeltaNet's value heads take turns among the key heads, and are not grouped by them."""
    groups, heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
    if groups == heads:
        return view

    def order(count: int, first: int = 0) -> Array:
        moved = np.arange(first, count).reshape(heads // groups, groups, -1).swapaxes(0, 1)
        return np.concatenate([np.arange(min(first, count)), moved.ravel()])

    if ".out_proj." in name:
        return replace(view, columns=order(view.shape[-1]))
    has_keys = ".in_proj_qkv." in name or ".conv1d." in name
    return view.part(order(len(view.rows), 2 * groups * config.integer("linear_key_head_dim") * has_keys))


def _with_joined_mlps(views: dict[str, View]) -> dict[str, View | Joined]:
    """Granite 4 has one matrix for an MLP's gate and its other input."""
    joined: dict[str, View | Joined] = dict(views)
    for gate in (name for name in views if name.endswith(".mlp.gate_proj.weight")):
        if (up := gate.replace("gate_proj", "up_proj")) in views and views[up].shape == views[gate].shape:
            joined[gate.replace("mlp.gate_proj", "shared_mlp.input_linear")] = Joined(views[gate], views[up])
            del joined[gate], joined[up]
    return joined
