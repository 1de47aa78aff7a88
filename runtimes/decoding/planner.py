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
        self._host_seconds = 0.0
        """The rest of a plain round."""
        self._node_seconds = 0.0
        """What drafting and committing add for each drafted node."""
        self._costs: dict[int, list[float]] = {}
        self._rounds = 0

    def costs(self, context: int) -> list[float]:
        """Seconds for a whole round with 1, 2, 3... nodes."""
        bucket = context // _CONTEXT_STEP
        if bucket not in self._costs:
            self._costs[bucket] = [
                seconds * self._slowdown * error + self._host_seconds + drafted * self._node_seconds
                for drafted, (seconds, error) in enumerate(zip(self._times(bucket), self._errors, strict=True))
            ]
        return self._costs[bucket]

    def observe(self, size: int, context: int, verify_seconds: float, other_seconds: float) -> None:
        predicted = self._times(context // _CONTEXT_STEP)[size - 1] * self._slowdown * self._errors[size - 1]
        surprise = min(max(verify_seconds / predicted, 0.7), 1.3) - 1  # bounded, since the system stalls now and then
        self._slowdown *= 1 + 0.2 * surprise
        self._errors[size - 1] *= 1 + 0.05 * surprise

        unexplained = min(other_seconds - self._host_seconds - (size - 1) * self._node_seconds, predicted)
        if size == 1:
            self._host_seconds += 0.1 * unexplained
        else:
            self._node_seconds = max(0.0, self._node_seconds + 0.2 * unexplained / (size - 1))

        self._rounds += 1
        if self._rounds % _REFRESH_ROUNDS == 0:
            # Corrections fade, so that a size that once looked slow is tried again.
            self._errors = [error**0.97 for error in self._errors]
            self._node_seconds *= 0.97
            self._costs.clear()

    def _times(self, bucket: int) -> list[float]:
        if bucket not in self._profiled:
            self._profiled[bucket] = self._profile.step_seconds(bucket * _CONTEXT_STEP + _CONTEXT_STEP // 2)
        return self._profiled[bucket]
