"""Predicts a round's time for each tree size, from the device profile and from the rounds so far."""

from edgekit.profiles.profile import Profile

_CONTEXT_STEP = 64
_REFRESH_ROUNDS = 16
_PLAIN_BONUS = 1.02  # a tree must beat plain decoding by more than the errors in its prediction


def best_size(chances: list[float], costs: list[float]) -> int:
    """How many of the nodes, likeliest first, give the most expected tokens for their time."""
    best, best_rate, expected = 1, _PLAIN_BONUS / costs[0], 0.0
    for size, chance in enumerate(chances, 1):
        expected += chance
        if expected > best_rate * costs[size - 1]:
            best, best_rate = size, expected / costs[size - 1]
    return best


class Planner:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._profiled: dict[int, list[float]] = {}
        self._slowdown = 1.0
        """Of every step, as when a board throttles."""
        self._errors = [1.0] * profile.tree_sizes[-1]
        """Of each size, beyond the slowdown."""
        self._overhead = [0.0, 0.0]
        """Drafting and the host's work: seconds in a plain round, and seconds more for each drafted node."""
        self._costs: dict[int, list[float]] = {}
        self._rounds = 0

    def costs(self, context: int) -> list[float]:
        """Seconds for a whole round with 1, 2, 3... nodes."""
        bucket = context // _CONTEXT_STEP
        if bucket not in self._costs:
            fixed, per_node = self._overhead
            self._costs[bucket] = [
                seconds * self._slowdown * error + fixed + drafted * per_node
                for drafted, (seconds, error) in enumerate(zip(self._times(bucket), self._errors, strict=True))
            ]
        return self._costs[bucket]

    def observe(self, size: int, context: int, verify_seconds: float, other_seconds: float) -> None:
        predicted = self._times(context // _CONTEXT_STEP)[size - 1] * self._slowdown * self._errors[size - 1]
        surprise = min(max(verify_seconds / predicted, 0.7), 1.3) - 1  # bounded, since the system stalls now and then
        self._slowdown *= 1 + 0.2 * surprise
        self._errors[size - 1] *= 1 + 0.05 * surprise

        overhead = self._overhead
        unexplained = min(other_seconds - overhead[0] - (size - 1) * overhead[1], predicted)
        overhead[0] = max(0.0, overhead[0] + 0.1 * unexplained / size)
        overhead[1] = max(0.0, overhead[1] + 0.1 * unexplained / size * (size > 1))

        self._rounds += 1
        if self._rounds % _REFRESH_ROUNDS == 0:
            # Corrections fade, so that a size that once looked slow is tried again.
            self._errors = [error**0.97 for error in self._errors]
            overhead[1] *= 0.97
            self._costs.clear()

    def _times(self, bucket: int) -> list[float]:
        if bucket not in self._profiled:
            self._profiled[bucket] = self._profile.step_seconds(bucket * _CONTEXT_STEP + _CONTEXT_STEP // 2)
        return self._profiled[bucket]
