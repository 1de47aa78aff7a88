"""The recurrent layers that stand in for attention: Gated DeltaNet, Mamba-2 and LFM's gated short convolution."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.graph_builder import GraphBuilder
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.ir.lineage import LINEAGE, MOST_TAPS

NO_LIMIT = 3e38


@dataclass(frozen=True)
class GatedDeltaNet:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    epsilon: float

    def __post_init__(self) -> None:
        _check_groups(self.key_heads, self.heads)

    def build(self, net: GraphBuilder, x: str, layer: str) -> str:
        module, keys, values = f"{layer}.linear_attn", self.key_heads * self.key_size, self.heads * self.value_size
        widths = {"qkv": 2 * keys + values, "z": values, "a": self.heads, "b": self.heads}
        mixed, gate, *gates = (net.linear(x, f"{module}.in_proj_{name}", width) for name, width in widths.items())
        heads = net.split(net.call("Silu", net.convolution(mixed, f"{module}.conv1d", self.taps)), keys, keys, values)
        state = net.state(module, self.key_heads, self.heads // self.key_heads, self.key_size, self.value_size)
        y = net.call("DeltaNet", *heads, *gates, *_decay(net, module, self.heads), state, LINEAGE)
        y = net.gate(net.norm(y, f"{module}.norm", self.epsilon, self.value_size), gate, "Silu")
        return net.linear(y, f"{module}.out_proj", net.width(x))


@dataclass(frozen=True)
class Mamba2:
    name: str
    groups: int
    heads: int
    state_size: int
    head_size: int
    taps: int
    convolution_bias: bool
    bias: bool
    step_limits: tuple[float, float]
    epsilon: float

    def __post_init__(self) -> None:
        _check_groups(self.groups, self.heads)

    def build(self, net: GraphBuilder, x: str, layer: str) -> str:
        module, keys, values = f"{layer}.{self.name}", self.groups * self.state_size, self.heads * self.head_size
        widths = values, values + 2 * keys, self.heads
        gate, mixed, steps = net.split(net.linear(x, f"{module}.in_proj", sum(widths), self.bias), *widths)
        mixed = net.call("Silu", net.convolution(mixed, f"{module}.conv1d", self.taps, self.convolution_bias))
        v, k, q = net.split(mixed, values, keys, keys)
        state = net.state(module, self.groups, self.heads // self.groups, self.state_size, self.head_size)
        vectors = net.weight(f"{module}.D", self.heads), *_decay(net, module, self.heads)
        least, most = self.step_limits
        y = net.gate(net.call("Mamba2", q, k, v, steps, *vectors, state, LINEAGE, least=least, most=most), gate, "Silu")
        y = net.weightless_norm(y, self.epsilon, values // self.groups)  # each group's weights are its own
        y = net.call("Multiply", y, net.weight(f"{module}.norm.weight", values))
        return net.linear(y, f"{module}.out_proj", net.width(x), self.bias)


@dataclass(frozen=True)
class ShortConvolution:
    taps: int
    bias: bool

    def build(self, net: GraphBuilder, x: str, layer: str) -> str:
        module, width = f"{layer}.conv", net.width(x)
        before, after, inner = net.split(net.linear(x, f"{module}.in_proj", 3 * width, self.bias), *[width] * 3)
        mixed = net.convolution(net.call("Multiply", inner, before), f"{module}.conv", self.taps, self.bias)
        return net.linear(net.call("Multiply", mixed, after), f"{module}.out_proj", width, self.bias)


Mixer: TypeAlias = GatedDeltaNet | Mamba2 | ShortConvolution


def read_taps(config: Config, key: str, default: int) -> int:
    if (taps := config.integer(key, default, least=2)) > MOST_TAPS:
        raise CheckpointError(f"In config.json, {key} is {taps}, and the limit is {MOST_TAPS}.")
    return taps


def read_step_limits(config: Config) -> tuple[float, float]:
    """Mamba-2's time_step_limit. transformers writes infinity as an object, and wrote it as a bare word before."""
    given = config.values.get("time_step_limit") or [0, NO_LIMIT]
    limits = [NO_LIMIT if each == {"__float__": "Infinity"} else each for each in given] if type(given) is list else []
    if len(limits) != 2 or not all(type(each) in (int, float) for each in limits) or not 0 <= limits[0] <= limits[1]:
        raise CheckpointError(f"In config.json, time_step_limit must be two rising numbers from 0 up, not {given!r}.")
    return float(min(limits[0], NO_LIMIT)), float(min(limits[1], NO_LIMIT))


def require_silu(config: Config, key: str) -> None:
    if (activation := config.values.get(key, "silu")) not in ("silu", "swish"):
        raise CheckpointError(f"In config.json, {key} is {activation!r}, and recurrent layers take only 'silu'.")


def _check_groups(groups: int, heads: int) -> None:
    if heads % groups:
        raise CheckpointError(f"{heads} recurrent heads cannot share {groups} key heads.")


def _decay(net: GraphBuilder, module: str, heads: int) -> tuple[str, str]:
    """The bias of each head's step, and its rate of decay."""
    return net.weight(f"{module}.dt_bias", heads), net.derived(f"{module}.A_log", (heads,), heads, lambda a: -np.exp(a))
