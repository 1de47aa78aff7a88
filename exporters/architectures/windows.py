"""Which layers see only a sliding window."""

from edgekit.errors import CheckpointError
from edgekit.exporters.config import Config

_FULL, _SLIDING = "full_attention", "sliding_attention"


def sliding_window(config: Config) -> int:
    """An absent key means 4096, and null means no window."""
    return config.integer("sliding_window", 0 if "sliding_window" in config.values else 4096, least=0)


def layer_windows(config: Config, layers: int, window: int, first_sliding: int = 0) -> tuple[int, ...]:
    """As layer_types lists them, or else every layer from `first_sliding` on."""
    kinds = config.values.get("layer_types") or [_SLIDING if i >= first_sliding else _FULL for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise CheckpointError(f"In config.json, layer_types must give {_FULL} or {_SLIDING} for {layers} layers.")
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)


def windows_by_layer_types(config: Config) -> tuple[int, ...]:
    """No layer slides unless layer_types says so."""
    layers = config.integer("num_hidden_layers")
    return layer_windows(config, layers, sliding_window(config), first_sliding=layers)
