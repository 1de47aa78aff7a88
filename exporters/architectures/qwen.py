"""Qwen2 and 2.5, which always have query, key and value biases, and Qwen3, which normalises each head."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.mistral import sliding_window
from edgekit.exporters.config import Config

_FULL, _SLIDING = "full_attention", "sliding_attention"


def describe_qwen2(config: Config) -> Decoder:
    decoder = Decoder.read(config, max_context=32_768, kv_heads=32)
    return replace(decoder, windows=_windows(config, len(decoder.windows)), qkv_bias=True)


def describe_qwen3(config: Config) -> Decoder:
    bias = config.flag("attention_bias", False)
    decoder = Decoder.read(config, max_context=32_768, kv_heads=32, head_size=128)
    windows = _windows(config, len(decoder.windows))
    return replace(decoder, windows=windows, qkv_bias=bias, output_bias=bias, head_norms=True)


def _windows(config: Config, layers: int) -> tuple[int, ...]:
    window = sliding_window(config) if config.flag("use_sliding_window", False) else 0
    first_sliding = config.integer("max_window_layers", 28, least=0)
    kinds = config.values.get("layer_types") or [_SLIDING if i >= first_sliding else _FULL for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise CheckpointError(f"In config.json, layer_types must give {_FULL} or {_SLIDING} for {layers} layers.")
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)
