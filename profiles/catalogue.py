"""The catalogue of known devices, from the files in `devices`, and the rates that edgekit should reach on them."""

import difflib
import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from edgekit.errors import InputError
from edgekit.profiles.conditions import POWER_MODE
from edgekit.profiles.cost import Rates
from edgekit.profiles.device import Device, Fact

MEMORY, BANDWIDTH, COMPUTE, PROCESSORS = "memory in MiB", "bandwidth in GB/s", "dense FP16 in TFLOPS", "SMs"
_RESERVED_MIB = {True: 1536, False: 512}
"""Memory that a model cannot have, by `shares_memory`: the system's if so, and otherwise a display's."""
_MOST_FLOPS_FOR_AN_SM = 1.9e12
"""The most FLOPS that INT4 kernels built on `mma.sync` get from one SM, however fast its tensor cores are."""
_VALUES_FOR_AN_SM = 4e9
_OVERLAP = 4.0


class Shares(NamedTuple):
    """The fractions of a data sheet's peaks that a runtime reaches, and its time for a kernel launch."""

    bandwidth: float
    compute: float
    launch_seconds: float


SHARES = Shares(0.73, 0.56, 2.9e-6)
"""The mean of other runtimes on Jetson, as benchmarks/published.py fits them."""


@functools.cache
def entries() -> dict[str, dict[str, Any]]:
    files = sorted((Path(__file__).parent / "devices").glob("*.json"))
    return {name: entry for path in files for name, entry in json.loads(path.read_bytes())["devices"].items()}


def split_name(name: str) -> tuple[str, str | None]:
    """The device and the power mode in a name such as `agx-orin-64gb:30w`. Case, spaces and brand names are ignored."""
    device, _, mode = name.partition(":")
    known = {_plain(each): each for each in entries()}
    if (key := _plain(device)) not in known:
        close = [each for each in known if key and key in each] or difflib.get_close_matches(key, known, 4, 0.4)
        hint = f"Nearest: {', '.join(known[each] for each in close)}. " if close else ""
        hint += "`edgekit plan --devices` lists them all."
        raise InputError(f"{device!r} is neither a file nor a known device. {hint}")
    modes = {_plain(each): each for each in entries()[known[key]].get("modes", {})}
    if mode and _plain(mode) not in modes:
        has = f"these power modes: {', '.join(modes.values())}" if modes else "no power modes"
        raise InputError(f"{known[key]} has {has}. {mode!r} is not one.")
    return known[key], modes.get(_plain(mode))


def look_up(name: str, shares: Shares = SHARES) -> Device:
    """The catalogue's device, in its fastest power mode unless the name gives one."""
    key, mode = split_name(name)
    entry = entries()[key]
    mode = mode or next(iter(entry.get("modes", {})), None)
    facts = {what: Fact(*fact) for what, fact in (entry["facts"] | (entry["modes"][mode] if mode else {})).items()}
    processors, shares_memory = facts[PROCESSORS].value, entry["shares_memory"]
    products = min(shares.compute * facts[COMPUTE].value * 1e12, processors * _MOST_FLOPS_FOR_AN_SM) / 2
    bandwidth, values = shares.bandwidth * facts[BANDWIDTH].value * 1e9, processors * _VALUES_FOR_AN_SM
    rates = Rates(bandwidth, products, products, products, products, values, shares.launch_seconds, _OVERLAP)
    memory = int(facts[MEMORY].value - _RESERVED_MIB[shares_memory]) << 20
    return Device(key, "cuda", memory, shares_memory, rates, facts, {POWER_MODE: mode} if mode else {})


def describes(name: str, hardware: str, power_mode: str | None) -> bool:
    """Whether a name in the catalogue stands for this module or card. One without a mode stands for all its modes."""
    key, mode = split_name(name)
    is_same = _plain(hardware) in map(_plain, [key, *entries()[key].get("detected_as", [])])
    return is_same and (mode is None or _plain(mode) == _plain(power_mode or ""))


def capability_of(hardware: str) -> tuple[int, ...]:
    """The compute capability of a listed device, by its name here or in a profile. Empty for any other."""
    known = (entry for name, entry in entries().items() if describes(name, hardware.partition(" (")[0], None))
    return next((tuple(entry["capability"]) for entry in known), ())


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|jetson|gpu|mode|[^a-z0-9]", "", name.lower())
