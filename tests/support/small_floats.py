"""FP8 and FP4 checkpoints in the layouts of Model Optimizer, DeepSeek and gpt-oss, with random codes."""

import re
import shutil

import ml_dtypes
import numpy as np
import safetensors.torch
import torch

from support.checkpoints import edit_json


def edit_torch_tensors(folder, change):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_floats(source, folder, make, **settings):
    """`make` gives a matrix's tensors by their names' endings, and its values. Gives the folder, and those."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    weights = {}

    def pack(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 2 and not re.search("embed|lm_head", name)]:
            parts, values = make(*tensors.pop(name).shape)
            tensors |= {name.removesuffix(".weight") + ending: part for ending, part in parts.items()}
            weights[name] = values.numpy()

    edit_torch_tensors(folder, pack)
    edit_json(folder / "config.json", **{"quantization_config": settings} if settings else {})
    return folder, weights


def fp8(name, block=None, shape=None, exponents=None):
    """`block` shares a scale, with None for a whole side. `shape` turns the scales' grid into their stored shape."""

    def make(outputs, inputs):
        height, width = (size or whole for size, whole in zip(block or (None, None), (outputs, inputs), strict=True))
        codes, grid = (torch.randn(outputs, inputs) * 100).clip(-448, 448), (-(-outputs // height), -(-inputs // width))
        codes, stored = codes.to(torch.float8_e4m3fn), (torch.rand(grid) + 1) * 3e-4
        scales = stored
        if exponents:
            stored = torch.randint(115, 118, grid, dtype=torch.uint8)
            scales, stored = 2.0 ** (stored.float() - 127), stored.view(exponents)
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
        parts = {".weight": codes, name: stored.reshape(shape(*grid) if shape else grid)}
        return parts | {".input_scale": torch.tensor(0.1)}, codes.float() * spread

    return make


def fp4_codes(outputs, inputs):
    codes = np.random.default_rng(outputs).integers(16, size=(outputs, inputs), dtype=np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return torch.tensor(codes[:, 0::2] | codes[:, 1::2] << 4), torch.tensor(values)


def nvfp4(group=16, awq=False):
    def make(outputs, inputs):
        (codes, values), whole = fp4_codes(outputs, inputs), (torch.rand(()) + 1) * 4e-5
        scales = (torch.rand(outputs, inputs // group) * 448).to(torch.float8_e4m3fn)
        parts = {".weight": codes, ".weight_scale": scales, ".weight_scale_2": whole, ".input_scale": torch.tensor(0.1)}
        values *= (scales.float() * whole).repeat_interleave(group, 1)
        if awq:
            parts[".pre_quant_scale"] = (2 * torch.rand(inputs)).bfloat16()
        return parts, values * parts.get(".pre_quant_scale", 1)

    return make


def mxfp4(codes_name, scales_name):
    def make(outputs, inputs):
        (codes, values), scales = fp4_codes(outputs, inputs), torch.randint(119, 123, (outputs, inputs // 32))
        codes = codes.reshape(outputs, -1, 16) if codes_name == "_blocks" else codes
        parts = {codes_name: codes, scales_name: scales.to(torch.uint8)}
        return parts, values * (2.0 ** (scales - 127)).repeat_interleave(32, 1)

    return make
