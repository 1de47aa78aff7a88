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
from support.checkpoints import FAMILIES, LONGROPE, TEMPLATE, VOCABULARY, byte_tokenizer, counts_from_one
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
}
"""Replaces the settings that GGUF has no key for."""
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitehybrid", "nemotron_h_moe", "muse-glimmer")
_NAMED_LIKE = {"lfm3": "lfm2", "muse-glimmer": "gemma3"}
_NEWER_NAMES = {"self_attn.gate_proj": "attn_gate", "shared_mlp.output_linear": "ffn_down", "mixer.dt_proj": "ssm_dt"}
_NEWER_NAMES |= {"post_operator_norm": "post_attention_norm", "post_ffn_norm": "post_ffw_norm"}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,)}
_HALVES |= {"Q6_K": (208,)}
"""Where a block has fp16 values, unless it only starts with one."""


def save_checkpoint(folder, family):
    """Qwen3.5 gets an MTP layer."""
    _save_checkpoint(folder, family, **_WITHIN_GGUF.get(family, {}))
    if family == "qwen3.5":
        own, draw = safetensors.numpy.load_file(folder / "model.safetensors"), np.random.default_rng(0).normal
        shapes = {f"layers.0.{name.split('.layers.1.')[1]}": own[name].shape for name in own if ".layers.1." in name}
        shapes |= {f"{name}.weight": (128, 256) if name == "fc" else 128 for name in _MTP}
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
        names = [
            name for name, x in self.tensors.items() if x.ndim == 2 and x.shape[1] % 32 == 0 and "norm" not in name
        ]
        types = {name: kinds[at % len(kinds)] for at, name in enumerate(names)}
        return self.changed(tensors={name: (x, gguf.quantize(self.tensors[name], x)) for name, x in types.items()})

    def floats(self, name):
        tensor = self.tensors[name]
        return gguf.dequantize(*tensor[::-1]) if isinstance(tensor, tuple) else tensor


def random_blocks(kind, rows, inputs, seed=0):
    """Every bit is random, but for the sizes of the fp16 scales, many of which are subnormal."""
    (values, size), random = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(seed)
    blocks = random.integers(256, size=(rows * inputs // values, size), dtype=np.uint8)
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
    settings, model_type = SETTINGS[family], FAMILIES[family][0]
    kind, layers = settings["architecture"], settings["block_count"]
    known = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == _NAMED_LIKE.get(kind, kind))
    names, tensors = gguf.get_tensor_name_map(known, layers), _settings_as_tensors(family)
    for stored, values in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name = re.sub(r"^mtp\.layers\.0", f"model.layers.{layers - 1}", text_model_name(stored))
        name = re.sub(r"^mtp\.(\w+)", lambda found: f"model.layers.{layers - 1}.{_MTP[found[1]]}", name)
        values = _converted(name, values + counts_from_one(model_type, name), settings)
        name = name.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        layer, module, ending = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name).groups("")
        if module == "shared_mlp.input_linear":
            tensors[f"blk.{layer}.ffn_gate.weight"], tensors[f"blk.{layer}.ffn_up.weight"] = np.split(values, 2)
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
    if kind == "qwen35" and "linear_attn" in name and "norm" not in name:
        axis, keys = int("out_proj" in name), 128 * bool(re.search("qkv|conv1d", name))
        heads = np.arange(keys, values.shape[axis]).reshape(4, -1)
        values = values.take([*range(keys), *heads[[0, 2, 1, 3]].ravel()], axis)
    elif re.search(r"(mamba|mixer)\.(A_log|D|norm)", name):
        values = values.reshape(settings["ssm.group_count"], -1) if "norm" in name else values[:, None]
    return values.squeeze(1) if values.ndim == 3 else values


def _settings_as_tensors(family):
    turns = 64 * 5e5 ** -np.linspace(0, 1, 16, endpoint=False) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    found = {
        "llama3": {"rope_freqs": 1 / ((1 - kept) / 8 + kept)},
        "phi4": {f"rope_factors_{kind}": LONGROPE[f"{kind}_factor"] for kind in ("long", "short")},
        "lfm3": {"rope_freqs": [1] * 8 + [1e30] * 8},
        "muse": {f"blk.{at}.attn_{x}_norm": [1.5 if x == "q" else 1] * 48 for at in range(4) for x in "qk"},
        **{name: {"rope_freqs": [1] * 8 + [1e30] * 24} for name in ("gemma4", "gemma4u")},
    }
    return {f"{name}.weight": np.array(values, "<f4") for name, values in found.get(family, {}).items()}
