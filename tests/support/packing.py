"""Quantized checkpoints, packed one field at a time as their formats describe, and by compressed-tensors itself."""

import re
import shutil

import numpy as np
import torch
import transformers

from support.checkpoints import edit_json, edit_tensors


def words_of(fields, bits):
    """Each row as one stream of bits."""
    streams = [sum(int(field) << bits * place for place, field in enumerate(row)) for row in fields]
    size = -(-fields.shape[1] * bits // 32) * 4
    return np.array([np.frombuffer(stream.to_bytes(size, "little"), "<i4") for stream in streams])


def gptq_tensors(codes, zeros, scales, groups, settings):
    bits, is_first_version = settings["bits"], settings.get("checkpoint_format") != "gptq_v2"
    stored = words_of((zeros.T - is_first_version) % 2**bits, bits)
    if "meta" in settings:
        stored = (words_of(zeros.T, bits).view("<u4") - np.uint32(0x11111111)).view("<i4")
    return {"qweight": words_of(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": groups.astype("<i4")}


def awq_tensors(codes, zeros, scales, groups, settings):
    def interleaved(fields):
        fields = np.pad(fields, ((0, 0), (0, -fields.shape[1] % 8)))
        return words_of(fields.reshape(len(fields), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)

    return {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}


def save_packed(source, folder, scale_type="<f2", **settings):
    """Gives the folder, and the float weights that its matrices stand for."""
    shutil.copytree(source, folder)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False} | settings
    random, weights, levels = np.random.default_rng(0), {}, 2 ** settings["bits"]

    def pack(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 2 and not re.search("embed|lm_head", name)]:
            outputs, inputs = tensors.pop(name).shape
            groups = np.arange(inputs) // (settings["group_size"] if settings["group_size"] > 0 else inputs)
            if settings.get("desc_act"):
                groups = np.random.default_rng(len(name) // 2).permutation(groups)
            shape = outputs, groups.max() + 1
            zeros = np.full(shape, levels // 2) if settings["sym"] else random.integers(levels, size=shape)
            codes = random.integers(levels, size=(outputs, inputs))
            scales = (random.uniform(0.1, 0.3, shape) / levels).astype(scale_type)
            weights[name] = (codes - zeros[:, groups]).astype("<f4") * scales[:, groups]
            layout = gptq_tensors if settings["quant_method"] == "gptq" else awq_tensors
            for part, array in layout(codes, zeros, scales, groups, settings).items():
                tensors[name.removesuffix("weight") + part] = np.ascontiguousarray(array)

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", quantization_config=settings)
    return folder, weights


def save_compressed(source, folder, **arguments):
    return compress(source, folder, {"all": {"targets": ["Linear"], "weights": {"type": "int", **arguments}}})


def compress(source, folder, groups, transforms=None):
    """The weights are that package's own dequantized ones. A group may be a preset's name, with its targets."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    shutil.copytree(source, folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if transforms:
        apply_transform_config(model, TransformConfig(config_groups=transforms))
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    weights = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            settings, (zeros, whole) = module.quantization_scheme.weights, _calibrate(module)
            values = fake_quantize(module.weight.data, module.weight_scale.data, zeros, settings, global_scale=whole)
            weights[f"{name}.weight"] = values.numpy()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return folder, weights


def _calibrate(module):
    """Sets its scales from the weights' ranges. Gives the zero points, and any scale for the whole matrix."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings, weight, shape, whole = (
        module.quantization_scheme.weights,
        module.weight.data,
        module.weight_scale.shape,
        None,
    )
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    blocks = weight.unflatten(1, (shape[-1], -1)).unflatten(0, (shape[0], -1))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, whole)
    module.weight_scale.data = (scales.half().float() if settings.type == "int" else scales).reshape(shape)
    module.weight_zero_point.data = zeros.reshape(shape)
    return module.weight_zero_point.data, whole
