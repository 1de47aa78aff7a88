"""Measured step times for one bundle on one backend and device, and their saved form."""

import json
import logging
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from edgekit.profiles.cache import cache_folder, save_record

FORMAT_VERSION = 1
_TOKENS_A_DOUBLING = 0.2

log = logging.getLogger("edgekit")


@dataclass(frozen=True)
class Profile:
    device: str
    backend: str
    kernels: str
    threads: int
    bundle: str
    bytes_per_second: float
    tree_sizes: list[int]
    seconds: list[float]
    """A step's time for each tree size, with an empty cache."""
    context: int
    seconds_at_context: list[float]
    """The same with `context` tokens cached."""
    tuning: dict[str, str] = field(default_factory=dict)
    """The backend's fastest choices, such as a tiling for each shape of matrix."""
    conditions: dict[str, str] = field(default_factory=dict)
    """The settings under which it was measured, such as the power mode."""
    experts_read: list[int] = field(default_factory=list)
    """The experts that each of those trees read, over all layers. Empty for a dense model."""
    expert_seconds: float = 0.0
    """What reading one more of them adds to a step."""

    def __post_init__(self) -> None:
        figures = [self.bytes_per_second, self.context, self.threads, *self.seconds, *self.seconds_at_context]
        if not all(math.isfinite(figure) and figure > 0 for figure in figures):
            raise ValueError("its figures must be positive")
        if self.tree_sizes[:1] != [1] or self.tree_sizes != sorted(set(self.tree_sizes)):
            raise ValueError("its tree sizes must rise from 1")
        if not len(self.tree_sizes) == len(self.seconds) == len(self.seconds_at_context):
            raise ValueError("it needs two times for each tree size")
        if len(self.experts_read) not in (0, len(self.tree_sizes)) or not 0 <= self.expert_seconds < math.inf:
            raise ValueError("its figures for experts are not valid")

    @property
    def typical_rate(self) -> float:
        """Tokens a second at the best tree size, if each doubling gains what it does with training-free drafters."""
        times = self.step_seconds(self.context // 2)
        return max((1 + _TOKENS_A_DOUBLING * math.log2(size)) / times[size - 1] for size in self.tree_sizes)

    def step_seconds(self, context: int) -> list[float]:
        """The predicted time for trees of 1, 2, 3... nodes. Attention's cost is linear in the context."""
        empty = np.array(self.seconds)
        growth = np.maximum(np.array(self.seconds_at_context) - empty, 0)
        sizes = np.arange(1, self.tree_sizes[-1] + 1)
        return [float(time) for time in np.interp(sizes, self.tree_sizes, empty + growth * context / self.context)]


def save_profile(key: str, profile: Profile) -> None:
    save_record(_path(key), json.dumps({"format_version": FORMAT_VERSION, **asdict(profile)}, indent=1))


def load_profile(key: str, device: str | None = None) -> Profile | None:
    """The saved profile, or None if it is missing, invalid, or of another device than `device`."""
    path = _path(key)
    try:
        fields = msgspec.convert(json.loads(path.read_bytes()), dict)
        if fields.get("format_version") != FORMAT_VERSION:
            raise ValueError("it is of another format version")
        profile = msgspec.convert(fields, Profile)
        if device not in (None, profile.device):
            raise ValueError(f"it is of another device, {profile.device}")
        return profile
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        log.warning("Ignoring the profile %s: %s", path, error)
        return None


def saved_profiles() -> list[Profile]:
    keys = sorted(path.stem for path in _path("any").parent.glob("*.json"))
    return [profile for key in keys if (profile := load_profile(key))]


def _path(key: str) -> Path:
    return cache_folder() / "profiles" / f"{key}.json"
