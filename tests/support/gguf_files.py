"""Tiny checkpoints as GGUF files. gguf_settings.json has the settings that llama.cpp's converter wrote for each."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

from edgekit.exporters.sources.wrappers import text_model_name
from support.checkpoints import FAMILIES, LONGROPE, MIXTURES, TEMPLATE, VOCABULARY, byte_tokenizer, counts_from_one
from support.checkpoints import save_checkpoint as _save_checkpoint

SETTINGS = json.loads(Path(__file__).with_name("gguf_settings.json").read_text())
_WITHIN_GGUF = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "gemma2": {"query_pre_attn_scalar": 48},
    "gemma3": {"query_pre_attn_scalar": 48, "num_hidden_layers": 6}
    | {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "muse": {"post_norm_eps": 1e-8, "num_hidden_layers": 4},
    "nemotron": {"time_step_limit": [0.0, math.inf]},
    "lfm2": {"conv_bias": False},
    "gpt-oss": {"swiglu_limit": 7.0},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "nemotron-moe": {"time_step_limit": [0.0, math.inf]},
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": [], "num_hidden_layers": 2},
}
"""Replaces the settings that GGUF has no key for."""
_INTERLEAVED = (
    "llama",
    "mistral3",
    "smollm3",
    "granite",
    "granitehybrid",
    "granitemoe",
    "nemotron_h_moe",
    "muse-glimmer",
)
_NAMED_LIKE = {"lfm3": "lfm2", "muse-glimmer": "gemma3"}
_NEWER_NAMES = {"self_attn.gate_proj": "attn_gate", "shared_mlp.output_linear": "ffn_down", "mixer.dt_proj": "ssm_dt"}
_NEWER_NAMES |= {"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_NEMOTRON_MTP = {f"layers.0.{name}": name for name in ("eh_proj", "enorm", "hnorm")}
_NEMOTRON_MTP |= {"layers.1.final_layernorm": "shared_head_norm"}
_MTP_LAYERS = {"qwen3.5": [1], "qwen3.5-moe": [1], "nemotron-moe": [2, 1]}
"""The layers whose shapes an MTP layer's parts have."""
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_GRANITE = {"input": "gate_up_proj", "output": "down_proj"}
_MIXTURE_NAMES = {
    r"(\w+\.gate|\w+\.router|block_sparse_moe\.router\.layer|router\.proj)": "ffn_gate_inp{}",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp{}",
    r"\w+\.shared_experts?\.(gate|up|down)_proj": r"ffn_\1_shexp{}",
    r"shared_mlp\.output_linear": "ffn_down_shexp{}",
    r"feed_forward\.expert_bias|mixer\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mixer\.fc1_latent_proj": "ffn_latent_down{}",
    r"mixer\.fc2_latent_proj": "ffn_latent_up{}",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"(pre|post)_feedforward_layernorm_(\d)": r"\1_ffw_norm_\2{}",
    r"self_attn\.sinks": "attn_sinks.weight",
}
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,)}
_HALVES |= {"Q6_K": (208,), "MXFP4": ()}
"""Where a block has fp16 values, unless it only starts with one."""


def save_checkpoint(folder, family):
    """Some get an MTP layer."""
    _save_checkpoint(folder, family, **_WITHIN_GGUF.get(family, {}))
    if family in _MTP_LAYERS:
        own, draw = safetensors.numpy.load_file(folder / "model.safetensors"), np.random.default_rng(0).normal
        shapes = {
            f"layers.{at}.{name.split(like)[1]}": own[name].shape
            for at, like in enumerate(f".layers.{layer}." for layer in _MTP_LAYERS[family])
            for name in own
            if like in name
        }
        others = _NEMOTRON_MTP if family == "nemotron-moe" else _MTP
        shapes |= {f"{name}.weight": (128, 256) if others[name] == "eh_proj" else 128 for name in others}
        added = {f"mtp.{name}": draw(0, 0.1, shape).astype("<f4") for name, shape in shapes.items()}
        safetensors.numpy.save_file(own | added, folder / "model.safetensors")
    return folder


@dataclass
class File:
    settings: dict
    """By their whole keys."""
    tensors: dict
    """Floats, or a pair of a type and its blocks."""

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.settings["general.architecture"], **options)
        for key, value in self.settings.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            kind, values = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[-1]

    def changed(self, settings=(), tensors=()):
        """None removes an entry."""
        merged = self.settings | dict(settings), self.tensors | dict(tensors)
        return File(*({key: value for key, value in each.items() if value is not None} for each in merged))

    def quantized(self, *kinds):
        """Its matrices take these types in turn."""
        matrices = (name for name, x in self.tensors.items() if x.ndim > 1 and x.shape[-1] % 32 == 0)
        names = [name for name in matrices if not re.search("norm|gate_inp|bias", name)]
        types = {name: kinds[at % len(kinds)] for at, name in enumerate(names)}
        return self.changed(tensors={name: (x, gguf.quantize(self.tensors[name], x)) for name, x in types.items()})

    def floats(self, name):
        tensor = self.tensors[name]
        return gguf.dequantize(*tensor[::-1]) if isinstance(tensor, tuple) else tensor


def random_blocks(kind, rows, inputs, seed=0):
    """Every bit is random, but for the sizes of the fp16 scales, many of which are subnormal."""
    (values, size), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(seed)
    blocks = random.integers(256, size=(rows * inputs // values, size), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = random.integers(117, 123, len(blocks))
    for at in _HALVES.get(kind.name, (0,)):
        blocks[:, at : at + 2] = random.normal(0, 1e-4, (len(blocks), 1)).astype("<f2").view(np.uint8)
    return kind, blocks.reshape(rows, -1)


def llama_in_blocks(*kinds, width=256):
    """A Llama that is wide enough for super-blocks, whose matrices take these types in turn."""
    sizes = {"embedding_length": width, "feed_forward_length": width, "attention.head_count_kv": 4}
    settings = _header(SETTINGS["llama"] | sizes | {"rope.dimension_count": width // 4})
    settings = {key: value for key, value in settings.items() if not key.endswith(("key_length", "value_length"))}
    parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    heights = {"token_embd": VOCABULARY, "output": VOCABULARY} | {
        f"blk.{at}.{x}": width for at in (0, 1) for x in parts
    }
    tensors = {
        f"{name}.weight": random_blocks(kinds[at % len(kinds)], height, width, at)
        for at, (name, height) in enumerate(heights.items())
    }
    norms = ["output_norm", *(f"blk.{at}.{name}_norm" for at in (0, 1) for name in ("attn", "ffn"))]
    return File(settings, tensors | {f"{name}.weight": np.linspace(0.5, 1.5, width, dtype="<f4") for name in norms})


def convert(folder, family):
    """What llama.cpp's converter makes of `save_checkpoint`'s folder, in fp32."""
    settings, model_type = SETTINGS[family], (FAMILIES | MIXTURES)[family][0]
    kind, layers = settings["architecture"], settings["block_count"]
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == _NAMED_LIKE.get(kind, kind))
    names, tensors = gguf.get_tensor_name_map(known, layers), _settings_as_tensors(family)
    stored_tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for stored, values in _with_experts_joined(stored_tensors, settings.get("expert_count")).items():
        name = text_model_name(stored)
        if own := _NEMOTRON_MTP.get(name.removeprefix("mtp.").removesuffix(".weight")):
            name = f"mtp.layers.0.{own}.weight"
        elif name == "mtp.layers.1.norm.weight":
            name = "mtp.layers.1.post_attention_norm.weight"
        name = re.sub(r"^mtp\.layers\.\d", f"model.layers.{layers - 1}", name)
        name = re.sub(r"^mtp\.(\w+)", lambda found: f"model.layers.{layers - 1}.{_MTP[found[1]]}", name)
        values = _converted(name, values + counts_from_one(model_type, name), settings)
        name = name.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        layer, module, ending = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name).groups("")
        pattern = next((x for x in _MIXTURE_NAMES if family in MIXTURES and re.fullmatch(x, module)), None)
        if module == "shared_mlp.input_linear":
            shared = "_shexp" * (family in MIXTURES)
            for part, half in zip(("gate", "up"), np.split(values, 2), strict=True):
                tensors[f"blk.{layer}.ffn_{part}{shared}.weight"] = half
        elif pattern:
            tensors[f"blk.{layer}.{re.fullmatch(pattern, module).expand(_MIXTURE_NAMES[pattern]).format(ending)}"] = (
                values
            )
        elif module.endswith("_exps") or module == "post_attention_norm":
            tensors[f"blk.{layer}.{module}{ending}"] = values
        elif module in _MTP.values():
            tensors[f"blk.{layer}.nextn.{module}.weight"] = values
        elif module in _NEWER_NAMES:
            tensors[f"blk.{layer}.{_NEWER_NAMES[module]}{ending}"] = values
        elif kind == "lfm3" and module == "model.embedding_norm":
            tensors["output_norm.weight"] = values
        else:
            forms = name, stored, name.replace("model.", "backbone.")
            tensors[next(filter(None, (names.get_name(each, (".weight", ".bias")) for each in forms)))] = values
    return File(_header(settings), tensors)


def _with_experts_joined(tensors, experts):
    """With a tensor for each projection of a layer's experts, under llama.cpp's name. Only Gemma 4's stay fused."""
    joined, has_biases = {}, any(name.endswith("down_proj_bias") for name in tensors)
    for name, values in tensors.items():
        own = re.sub(r"(input|output)_linear.weight", lambda x: f"experts.{_GRANITE[x[1]]}", name)
        if "shared_mlp" in name or not (found := re.fullmatch(r"(.*layers\.\d+)\.(\w+\.)?experts\.(.*)", own)):
            joined[name] = values
            continue
        layer, parent, rest = found.groups()
        if rest.startswith("0."):
            stack = np.stack([tensors[name.replace("experts.0.", f"experts.{at}.")] for at in range(experts)])
            joined[f"{layer}.ffn_{_PROJECTIONS[rest.split('.')[1]]}_exps.weight"] = stack
        elif re.fullmatch(r"\w+_proj\.\w+", rest):  # as it is saved without torch
            joined[f"{layer}.ffn_{rest.replace('_proj', '_exps')}"] = values.reshape(experts, -1, *values.shape[1:])
        elif not rest[0].isdigit():
            kind, _, is_bias = rest.partition("_proj")
            values = values.swapaxes(1, 2) if has_biases and not is_bias else values
            parts = {kind: values}
            if kind == "gate_up" and parent:
                halves = (values[:, ::2], values[:, 1::2]) if has_biases else np.split(values, 2, 1)
                parts = dict(zip(("gate", "up"), halves, strict=True))
            joined |= {f"{layer}.ffn_{x}_exps.{'bias' if is_bias else 'weight'}": parts[x] for x in parts}
    return joined


def _header(settings):
    kind, tokenizer = settings["architecture"], byte_tokenizer()
    tokens = [tokenizer.id_to_token(token) or f"[PAD{token}]" for token in range(VOCABULARY)]
    text = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": [1] * 256 + [3] * 2 + [5] * 5}
    return {
        "general.architecture": kind,
        **{f"{kind}.{key}": value for key, value in settings.items() if key != "architecture"},
        **{f"tokenizer.ggml.{key}": value for key, value in (text | {"bos_token_id": 256}).items()},
        "tokenizer.chat_template": TEMPLATE,
    }


def _converted(name, values, settings):
    kind = settings["architecture"]
    if kind in _INTERLEAVED and re.search("[qk]_proj", name):
        size = settings.get("attention.key_length", 32)
        values = values.reshape(-1, 2, size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if name.endswith("A_log"):
        values = -np.exp(values)
    if kind.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
        axis, keys = int("out_proj" in name), 128 * bool(re.search("qkv|conv1d", name))
        heads = np.arange(keys, values.shape[axis]).reshape(4, -1)
        values = values.take([*range(keys), *heads[[0, 2, 1, 3]].ravel()], axis)
    elif re.search(r"(mamba|mixer)\.(A_log|D|norm)", name):
        values = values.reshape(settings["ssm.group_count"], -1) if "norm" in name else values[:, None]
    return values.squeeze(1) if values.ndim == 3 and "_exps" not in name else values


def _settings_as_tensors(family):
    turns = 64 * 5e5 ** -np.linspace(0, 1, 16, endpoint=False) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    found = {
        "llama3": {"rope_freqs": 1 / ((1 - kept) / 8 + kept)},
        "phi4": {f"rope_factors_{kind}": LONGROPE[f"{kind}_factor"] for kind in ("long", "short")},
        "lfm3": {"rope_freqs": [1] * 8 + [1e30] * 8},
        "muse": {f"blk.{at}.attn_{x}_norm": [1.5 if x == "q" else 1] * 48 for at in range(4) for x in "qk"},
        **{name: {"rope_freqs": [1] * 8 + [1e30] * 24} for name in ("gemma4", "gemma4u", "gemma4-moe")},
    }
    return {f"{name}.weight": np.array(values, "<f4") for name, values in found.get(family, {}).items()}
