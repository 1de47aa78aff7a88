"""Each layer's type, and which layers see only a sliding window."""

from collections.abc import Callable

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.config import Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
MOST_LAYERS = 1024
_OLDER_NAMES = {"attention": FULL, "mamba": LINEAR}


def layer_types(config: Config, known: tuple[str, ...], usual: Callable[[int], str]) -> list[str]:
    """Each layer's type, from layer_types or else from the family's rule, `usual`."""
    if (layers := config.integer("num_hidden_layers")) > MOST_LAYERS:
        raise CheckpointError(f"In config.json, num_hidden_layers is {layers}, and the limit is {MOST_LAYERS}.")
    given = config.values.get("layer_types") or [usual(layer) for layer in range(layers)]
    kinds = [_OLDER_NAMES.get(str(kind), str(kind)) for kind in given] if isinstance(given, list) else []
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        raise CheckpointError(f"In config.json, layer_types must give {' or '.join(known)} for {layers} layers.")
    return kinds


def sliding_window(config: Config) -> int:
    """The window's size. An absent key means 4096, and null means no window, which is 0."""
    return config.integer("sliding_window", 0 if "sliding_window" in config.values else 4096, least=0)


def layer_windows(config: Config, window: int, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """Each layer's window, or 0. layer_types says which layers slide, or else the family's rule, `slides`."""
    kinds = layer_types(config, (FULL, SLIDING), lambda layer: SLIDING if slides(layer) else FULL)
    return tuple(window if kind == SLIDING else 0 for kind in kinds)


def windows_by_layer_types(config: Config) -> tuple[int, ...]:
    """Each layer's window, where no layer slides unless layer_types says so."""
    return layer_windows(config, sliding_window(config), lambda layer: False)
