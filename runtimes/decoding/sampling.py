"""Chooses a token from a row of logits. The choice depends on the seed and the text so far, and on nothing else."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from edgekit.errors import NumericalError
from edgekit.runtimes.backends.contract import Scores
from edgekit.runtimes.bundle.weights import Array
from edgekit.runtimes.checks import check_integer, check_number

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's
_LARGEST_NOISE = 22.9  # of 32 random bits
_SMALLEST_NOISE = -3.14


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1000)
        check_integer("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_integer("seed", self.seed, 0, _MASK)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)


def gumbel_noise(seed: int, position: int, tokens: Array) -> Array:
    """A hash, so that the noise is the same however the position was reached."""
    key = (_mix(_mix(seed + _GOLDEN & _MASK) + position & _MASK)) & _MASK
    bits = tokens.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key)
    for shift, factor in _MIXERS:
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    noise: Array = -np.log(-np.log(((bits >> np.uint64(32)) + 0.5) / 2**32))
    return noise


def _mix(bits: int) -> int:
    for shift, factor in _MIXERS:
        bits = (bits ^ bits >> shift) * factor & _MASK
    return bits ^ bits >> 31


class Sampler:
    """Is asked only along the accepted path, so penalties count a node's ancestors and never its siblings."""

    def __init__(self, settings: Sampling, prompt: list[int]) -> None:
        self._settings = settings
        self._position = len(prompt)
        penalties = (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty)
        self._penalised = penalties != (1, 0, 0)
        self._counts = Counter(dict.fromkeys(prompt, 0))
        """Every token seen, and how often it was generated."""

    def choose(self, scores: Scores, row: int) -> int:
        if math.isnan(scores.chances[row][0]):
            raise NumericalError(
                f"The model's logits at position {self._position} are not finite. "
                "Its activations may overflow: try exporting it with `--quant fp32`."
            )
        if self._penalised:
            logits = self._penalise(scores.logits[row])
            token = self._sample(logits) if self._settings.temperature else int(logits.argmax())
            self._counts[token] += 1
        else:
            token = self._sample(scores.logits[row]) if self._settings.temperature else scores.candidates[row][0]
        self._position += 1
        return token

    def _penalise(self, logits: Array) -> Array:
        settings = self._settings
        tokens, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
        seen = logits[tokens]
        seen = np.where(seen > 0, seen / settings.repetition_penalty, seen * settings.repetition_penalty)
        logits = logits.copy()
        logits[tokens] = seen - settings.presence_penalty * (counts > 0) - settings.frequency_penalty * counts
        return logits

    def _sample(self, logits: Array) -> int:
        settings, peak = self._settings, float(logits.max())
        least = _SMALLEST_NOISE - _LARGEST_NOISE  # no noise can lift a lower token over the best
        if settings.min_p:
            least = max(least, math.log(settings.min_p))
        tokens = np.flatnonzero(logits >= peak + least * settings.temperature)
        if settings.top_k or settings.top_p < 1:
            tokens = np.intersect1d(tokens, self._most_likely(logits, peak), assume_unique=True)
        scaled = (logits[tokens].astype(np.float64) - peak) / settings.temperature
        return int(tokens[np.argmax(scaled + gumbel_noise(int(settings.seed), self._position, tokens))])

    def _most_likely(self, logits: Array, peak: float) -> Array:
        """The tokens that top-k and then top-p leave. Among equals, the lowest ids stay."""
        settings = self._settings
        top_k = settings.top_k if settings.top_k < len(logits) else 0
        if top_k:
            tokens = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
        else:
            # All the tokens below this bound together hold less than top-p leaves out, so they need no sorting.
            bound = math.log(max(1 - settings.top_p, 1e-12) / len(logits))
            tokens = np.flatnonzero(logits >= peak + bound * settings.temperature)
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[: top_k or None]]
        if settings.top_p == 1:
            return tokens
        running = np.cumsum(self._weights(logits[tokens], peak), dtype=np.float64)
        total = running[-1] if top_k else self._weights(logits, peak).sum()
        return tokens[: np.searchsorted(running, settings.top_p * total) + 1]

    def _weights(self, logits: Array, peak: float) -> Array:
        weights: Array = np.exp((logits - peak) / max(self._settings.temperature, 1e-20))
        return weights
