"""A request's sampling parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgekit.errors import InputError
from edgekit.runtimes.option_checks import check_integer, check_number

COLDEST = 1e-20  # a lower temperature would overflow the logits, and picks the same token

GREEDY: dict[str, Any] = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
"""Greedy decoding, as values of the sampling options that a checkpoint can set."""


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 1000)
        check_integer("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_integer("seed", self.seed, 0, 2**64 - 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError(f"logit_bias must map token ids to numbers, not be a {type(self.logit_bias).__name__}.")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("A token id in logit_bias", token, 0, 2**31 - 1)
            check_number("A value in logit_bias", bias, -100, 100)
