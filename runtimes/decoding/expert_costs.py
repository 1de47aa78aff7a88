"""Prices a tree by the experts that it is expected to read, which is learnt from the routing of the trees so far."""

import numpy as np

from edgekit.profiles.profile import Profile

_LEARNING_RATE = 0.05
_LEAST_SHARE = 0.25
"""Of a profiled time, which a noisy measurement of one expert's must not undercut."""


class ExpertCosts:
    def __init__(self, profile: Profile) -> None:
        sizes, read = range(1, profile.tree_sizes[-1] + 1), profile.experts_read or [0] * len(profile.tree_sizes)
        self._seconds, self._least = profile.expert_seconds, read[0]
        self._added: list[float] = (np.interp(sizes, profile.tree_sizes, read) - self._least).tolist()
        """The experts that each size of the profile's trees read beyond its root's."""
        self._spread = 1.0
        """The same for real trees, over that. A text's tokens have more experts in common than arbitrary ones."""

    def expected(self, profiled: list[float]) -> list[float]:
        """Each size's seconds, from the profile's."""
        if not self._seconds:
            return profiled
        return [self._with(added * (self._spread - 1), time) for added, time in zip(self._added, profiled, strict=True)]

    def observe(self, size: int, experts_read: int, profiled: float) -> float:
        """Learns from a tree, and returns the seconds that it should have taken with those experts."""
        added, usual = experts_read - self._least, self._added[size - 1]
        if usual > 0:
            self._spread += _LEARNING_RATE * (added / usual - self._spread)
        return self._with(added - usual, profiled)

    def _with(self, more_experts: float, profiled: float) -> float:
        return max(profiled + more_experts * self._seconds, _LEAST_SHARE * profiled)
