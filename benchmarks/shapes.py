"""Llama-3.1-8B, Llama-3.2-3B and 1B, Qwen3.5-2B, Gemma 4 E2B, Qwen3-30B-A3B, and small ones for the host twin."""

from dataclasses import replace
from typing import Any

from edgekit.exporters.architectures import describe
from edgekit.exporters.sources.config import Config
from edgekit.planning.random_bundle import llama_shape

_QWEN = {"model_type": "qwen3_5_text", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
_QWEN |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True}
_GEMMA = {"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
_GEMMA |= {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_GEMMA |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "final_logit_softcapping": 30.0}
CONFIGS: dict[str, dict[str, Any]] = {"Qwen3.5-2B": _QWEN, "Gemma-4-E2B": _GEMMA}
"""What differs from transformers' defaults."""

QWEN_MIXTURE: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "head_dim": 128,
    "norm_topk_prob": True,
}

_TINY = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
_TINY_QWEN = _TINY | {"num_hidden_layers": 2, "full_attention_interval": 2, "head_dim": 32}
_TINY_QWEN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_TINY_GEMMA = _TINY | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
_TINY_GEMMA |= {"vocab_size_per_layer_input": 500, "hidden_size_per_layer_input": 64}
_ALL = CONFIGS | {"tiny-Qwen3.5": _QWEN | _TINY_QWEN, "tiny-Gemma-4": _GEMMA | _TINY_GEMMA}
_TINY_MIXTURE = _TINY | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 32, "moe_intermediate_size": 64}
_TINY_MIXTURE |= {"num_experts": 8, "num_experts_per_tok": 2}
_ALL |= {"Qwen3-30B-A3B": QWEN_MIXTURE, "tiny-mixture": QWEN_MIXTURE | _TINY_MIXTURE}

_LLAMA_8B = llama_shape(layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocabulary=128256)
SHAPES = {
    "8B": _LLAMA_8B,
    "3B": replace(_LLAMA_8B, hidden=3072, intermediate=8192, heads=24, tied=True, windows=(0,) * 28),
    "1B": replace(llama_shape(16, 2048, 8192, 32, 8, 128256), tied=True),
    "dense-2B": replace(llama_shape(29, 2048, 6144, 16, 4, 248320), tied=True),  # as large as Qwen3.5-2B
    "tiny": replace(llama_shape(1, 128, 256, 4, 2, 500), tied=True),
    **{name: describe(Config(config)) for name, config in _ALL.items()},
}
