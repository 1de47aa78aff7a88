"""RoPE (Su et al., 2021), with YaRN (Peng et al., 2023), LongRoPE (Ding et al., 2024) and other scalings."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.storage import in_order
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.config import Config
from edgekit.exporters.sources.gguf.rope import DIVISORS
from edgekit.runtimes.ir.elements import Array

Rope: TypeAlias = dict[str, Any]
"""RoPE settings, under transformers 5's names."""

PARTIAL, ORIGINAL = "partial_rotary_factor", "original_max_position_embeddings"
IS_LONG = "uses_long_factor"


def _llama3(frequencies: Array, settings: Config) -> Array:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise CheckpointError("In config.json, high_freq_factor must be greater than low_freq_factor.")
    turns = settings.integer(ORIGINAL) * frequencies / (2 * math.pi)
    return _blended(frequencies, settings, np.clip((turns - low) / (high - low), 0, 1))


def _yarn(frequencies: Array, settings: Config) -> Array:
    def pair_with(turns: float) -> float:
        ratio = settings.integer(ORIGINAL) / (2 * math.pi * turns)
        return len(frequencies) * math.log(ratio) / math.log(settings.number("rope_theta"))

    low, high = pair_with(settings.number("beta_fast", 32)), pair_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    ramp = np.clip((np.arange(len(frequencies)) - low) / (high - low or 1e-3), 0, 1)
    return _blended(frequencies, settings, 1 - ramp)


def _blended(frequencies: Array, settings: Config, kept: Array) -> Array:
    scaled: Array = (1 - kept) * frequencies / settings.number("factor") + kept * frequencies
    return scaled


def _longrope(frequencies: Array, settings: Config) -> Array:
    factors = settings.numbers("long_factor" if settings.flag(IS_LONG, False) else "short_factor", len(frequencies))
    return frequencies / np.array(factors, np.float32)


_SCALINGS: dict[str, Callable[[Array, Config], Array]] = {
    "default": lambda frequencies, _: frequencies,
    "dynamic": lambda frequencies, _: frequencies,  # it starts beyond max_position_embeddings, where a bundle ends
    "linear": lambda frequencies, settings: frequencies / settings.number("factor"),
    "proportional": lambda frequencies, settings: frequencies / settings.number("factor", 1),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_settings(config: Config, longest: int) -> Rope:
    """Reads rope_parameters, as transformers 5 writes them, or else transformers 4's rope_theta and rope_scaling."""
    parameters = config.section("rope_parameters")
    settings = dict(config.section("rope_scaling") or parameters)
    older_kind = settings.pop("type", None)
    kind = settings["rope_type"] = str(settings.get("rope_type") or older_kind or "default")
    if kind not in _SCALINGS:
        raise CheckpointError(f"The RoPE type {kind!r} is not supported. These are: {', '.join(_SCALINGS)}.")
    for key, default in {"rope_theta": 10_000.0, PARTIAL: 1.0}.items():
        settings[key] = Config(settings).number(key, Config(parameters).number(key, config.number(key, default)))
    if settings[PARTIAL] == 1:
        del settings[PARTIAL]
    if settings["rope_theta"] <= 1 or settings.get(PARTIAL, 1) > 1:
        raise CheckpointError(f"In config.json, rope_theta must be above 1, and {PARTIAL} at most 1.")
    if kind in ("llama3", "yarn", "longrope"):
        settings[ORIGINAL] = config.integer(ORIGINAL, Config(settings).integer(ORIGINAL, longest), least=2)
        settings["factor"] = Config(settings).number("factor", longest / settings[ORIGINAL])
    if config.flag("rope_interleaved", False):
        raise CheckpointError("Interleaved RoPE (rope_interleaved) is not supported.")
    return settings


def ropes_by_layer_type(config: Config, defaults: dict[str, Any]) -> dict[str, Rope]:
    """The settings of each type of layer, where rope_parameters has a section for each."""
    tables, longest = (
        Config(config.section("rope_parameters") or defaults),
        config.integer("max_position_embeddings", 2),
    )
    ropes = {kind: rope_settings(Config({"rope_parameters": tables.section(kind)}), longest) for kind in defaults}
    if any(PARTIAL in rope and rope["rope_type"] != "proportional" for rope in ropes.values()):
        raise CheckpointError(f"In this family, {PARTIAL} is supported only with the RoPE type 'proportional'.")
    return ropes


def pairing_order(rope: Rope, head_size: int) -> Array:
    """The order of a head's dimensions for partial RoPE. Backends pair its halves, so unrotated ones end each."""
    if (rotated := rotary_dim(rope, head_size)) % 2 or not rotated:
        raise CheckpointError(f"In config.json, {PARTIAL} leaves {rotated} dimensions, which do not form pairs.")
    return np.hstack([np.arange(rotated).reshape(2, -1), np.arange(rotated, head_size).reshape(2, -1)]).ravel()


def as_full_rope(weight: LazyWeight, rope: Rope, head_size: int, is_last_of_keys: bool) -> LazyWeight:
    """Reorders a weight that has a row for each dimension of some heads of queries or keys."""
    order = pairing_order(rope, head_size)
    ordered = in_order(weight, np.arange(weight.shape[0]).reshape(-1, head_size)[:, order].ravel())
    if not is_last_of_keys or score_gain(rope) == 1:
        return ordered
    # Attention scales the whole score by RoPE's gain, which the unrotated dimensions must not have.
    factors = np.where(order < rotary_dim(rope, head_size), 1, 1 / score_gain(rope)).astype(np.float32)
    column = np.resize(factors, weight.shape[0]).reshape(-1, *[1] * (len(weight.shape) - 1))
    return LazyWeight(weight.shape, lambda start, stop: ordered.floats(start, stop) * column[start:stop])


def rotary_dim(rope: Rope, head_size: int) -> int:
    return int(head_size * rope.get(PARTIAL, 1))


def inv_freq(rope: Rope, head_size: int) -> Array:
    """The rotation frequency of each pair of a head's dimensions, or zero where partial RoPE leaves one alone."""
    size = rotary_dim(rope, head_size)
    span = head_size if rope["rope_type"] == "proportional" else size  # that type keeps the whole head's frequencies
    exponents = np.arange(0, size - size % 2, 2, dtype=np.float32) / np.float32(span)
    # Rounded where transformers rounds, since an error in a frequency grows with the position.
    frequencies = 1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
    scaled = _SCALINGS[rope["rope_type"]](frequencies, Config(rope)).astype(np.float32)
    if DIVISORS in rope:
        scaled /= np.array(Config(rope).numbers(DIVISORS, len(scaled)), np.float32)
    return np.pad(scaled, (0, head_size // 2 - len(scaled)))


def score_gain(rope: Rope) -> float:
    """The factor on attention scores. YaRN and LongRoPE scale both queries and keys by its square root."""
    if rope["rope_type"] not in ("yarn", "longrope"):
        return 1.0
    settings, stretch = Config(rope), math.log(max(rope["factor"], 1))
    if rope["rope_type"] == "longrope":
        usual = math.sqrt(1 + stretch / math.log(rope[ORIGINAL]))
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        own, all_dim = (1 + 0.1 * stretch * settings.number(key) for key in ("mscale", "mscale_all_dim"))
        usual = own / all_dim
    else:
        usual = 1 + 0.1 * stretch
    return settings.number("attention_factor", usual) ** 2
