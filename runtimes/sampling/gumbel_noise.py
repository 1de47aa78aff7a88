"""Gumbel noise hashed from (seed, position, token id), and so the same however the position was reached.

Changing it changes the text of every seed.
"""

import functools
import math

import numpy as np

from edgekit.runtimes.ir.elements import Array

RARE_BITS = 2**32 - 2**24
USUAL_SPREAD = 8.7
"""Noise from bits below RARE_BITS lies between -3.14 and 5.55."""

_MASK = 2**64 - 1
_FACTORS = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


def random_bits(seed: int, position: int, vocabulary: int) -> Array:
    """32 bits for each token id, from three rounds of multiplying and folding."""
    bits = np.arange(vocabulary, dtype=np.uint32)
    for key, factor in _rounds(seed, position):
        bits += np.uint32(key)
        bits *= np.uint32(factor)
        bits ^= bits >> np.uint32(16)
    return bits


def gumbel(bits: Array) -> Array:
    noise: Array = -np.log(-np.log((bits + 0.5) / 2**32))
    return noise


def sharpen(
    tokens: list[int], probs: list[float], error: float, temperature: float, seed: int, position: int
) -> list[tuple[float, int]]:
    """The probability that each of a drafter's tokens is chosen, best first, if its logits are off by about `error`.

    The target's noise is known beforehand, so sampled text is almost as easy to guess as greedy text.
    """
    weights = [prob ** (1 / error) for prob in probs]
    if temperature:
        rounds = _rounds(int(seed), position)
        for index, bits in enumerate(tokens):  # as random_bits does, without NumPy's cost for a few tokens
            for key, factor in rounds:
                bits = (bits + key) * factor & 0xFFFFFFFF
                bits ^= bits >> 16
            weights[index] *= (-math.log((bits + 0.5) / 2**32)) ** -min(temperature / error, 8)
    scale = sum(probs) / (sum(weights) or 1)
    return sorted([(weight * scale, token) for weight, token in zip(weights, tokens, strict=True)], reverse=True)


@functools.lru_cache(maxsize=64)
def _rounds(seed: int, position: int) -> tuple[tuple[int, int], ...]:
    """What each round adds, and what it multiplies by."""
    high, low = divmod(_split_mix(_split_mix(seed) + position), 2**32)
    return tuple(zip((low, high, 0), _FACTORS, strict=True))


def _split_mix(state: int) -> int:
    state = state + 0x9E3779B97F4A7C15 & _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31
