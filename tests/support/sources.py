"""Models that differ only a little from a bundle's source, and bundles without a record of it."""

import json
import os

import numpy as np
import safetensors.numpy

MODULE = "model.layers.1.self_attn.o_proj"


def save_lora(folder, base, spread=0.05, seed=0):
    """Gives what it adds to MODULE."""
    folder.mkdir(exist_ok=True)
    down, up = (np.random.default_rng(seed).normal(0, spread, shape).astype("<f4") for shape in ((4, 128), (128, 4)))
    tensors = {f"base_model.model.{MODULE}.lora_{name}.weight": each for name, each in {"A": down, "B": up}.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return up @ down


def change_unseen(path):
    """Flips a low bit of its last value, in place."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def forget_source(folder):
    """Makes a bundle like those of the first release, which recorded only names."""
    manifest = json.loads((folder / "edgekit.json").read_text())
    for key in ("weights_id", "adapter_id", "base"):
        manifest["source"].pop(key, None)
    (folder / "edgekit.json").write_text(json.dumps(manifest))
    return folder
