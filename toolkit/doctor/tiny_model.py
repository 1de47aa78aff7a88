"""A two-layer Llama with random weights. It goes through the same export and kernels as any, and needs no download."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from edgekit import api

_HIDDEN, _INTERMEDIATE, _HEADS, _KV_WIDTH, _LAYERS, _VOCABULARY = 256, 512, 4, 128, 2, 256
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")
_HEAD_GAIN = 3  # logits as peaked as a trained model's, so that a wrong kernel shows


def export_tiny_model(folder: Path) -> Path:
    checkpoint = folder / "checkpoint"
    checkpoint.mkdir()
    config = {"model_type": "llama", "vocab_size": _VOCABULARY, "hidden_size": _HIDDEN, "eos_token_id": 0}
    config |= {"intermediate_size": _INTERMEDIATE, "num_hidden_layers": _LAYERS, "max_position_embeddings": 256}
    config |= {"num_attention_heads": _HEADS, "num_key_value_heads": _HEADS * _KV_WIDTH // _HIDDEN}
    (checkpoint / "config.json").write_text(json.dumps(config), encoding="utf-8")
    random = np.random.default_rng(0)
    norms = [f"model.layers.{index}.{name}" for index in range(_LAYERS) for name in _LAYER_NORMS] + ["model.norm"]
    tensors = {f"{module}.weight": np.ones(_HIDDEN, np.float32) for module in norms}
    for module, (outputs, inputs) in _matrix_shapes().items():
        tensors[f"{module}.weight"] = random.standard_normal((outputs, inputs), np.float32) / inputs**0.5
    tensors["lm_head.weight"] *= _HEAD_GAIN
    (checkpoint / "model.safetensors").write_bytes(safetensors.numpy.save(tensors))
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    (checkpoint / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    return api.export(checkpoint, folder / "bundle", format="tensorrt", warm_seconds=0, progress=False)


def _matrix_shapes() -> dict[str, tuple[int, int]]:
    layer = {
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_HIDDEN, _HIDDEN)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (_KV_WIDTH, _HIDDEN)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_INTERMEDIATE, _HIDDEN)),
        "mlp.down_proj": (_HIDDEN, _INTERMEDIATE),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(_LAYERS) for name, shape in layer.items()}
    return shapes | dict.fromkeys(("model.embed_tokens", "lm_head"), (_VOCABULARY, _HIDDEN))
