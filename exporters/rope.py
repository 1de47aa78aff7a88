"""Rotary frequencies, from either layout of config.json."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.config import Config
from edgekit.runtimes.bundle.weights import Array


def _llama3(frequencies: Array, settings: Config) -> Array:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise CheckpointError("In config.json, high_freq_factor must be greater than low_freq_factor.")
    turns = settings.integer("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    scaled: Array = (1 - kept) * frequencies / settings.number("factor") + kept * frequencies
    return scaled


_SCALINGS: dict[str, Callable[[Array, Config], Array]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, settings: frequencies / settings.number("factor"),
    "llama3": _llama3,
}


def rope_settings(config: Config) -> dict[str, Any]:
    """transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    parameters = config.section("rope_parameters")
    settings = dict(config.section("rope_scaling") or parameters)
    kind = settings.pop("type", None)
    settings["rope_type"] = settings.get("rope_type") or kind or "default"
    theta = Config(parameters).number("rope_theta", config.number("rope_theta", 10_000.0))
    settings["rope_theta"] = Config(settings).number("rope_theta", theta)
    if original := config.values.get("original_max_position_embeddings"):
        settings["original_max_position_embeddings"] = original
    if str(settings["rope_type"]) not in _SCALINGS:
        raise CheckpointError(
            f"The RoPE type {settings['rope_type']!r} is not supported. These are: {', '.join(_SCALINGS)}."
        )
    if Config(settings).number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)) != 1:
        raise CheckpointError("RoPE on a part of each head (partial_rotary_factor) is not supported.")
    if config.flag("rope_interleaved", False):
        raise CheckpointError("Interleaved RoPE (rope_interleaved) is not supported.")
    return settings


def rope_frequencies(settings: dict[str, Any], head_size: int) -> Array:
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    # Rounded where transformers rounds, since an error in a frequency grows with the position.
    frequencies = 1 / (settings["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    return _SCALINGS[settings["rope_type"]](frequencies, Config(settings)).astype(np.float32)
