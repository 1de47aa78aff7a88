"""Predicts a round's time for each tree size, from the device profile and from the rounds so far."""

from edgekit.profiles.profile import Profile

_CONTEXT_STEP = 64
_REFRESH_ROUNDS = 16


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
        surprise = (verify_seconds - predicted) / (verify_seconds + predicted)  # under 1, however long a stall
        self._slowdown *= 1 + 0.3 * surprise
        self._errors[size - 1] *= 1 + 0.08 * surprise

        if other_seconds > size * predicted:  # a stall again, or a cost that already rules this size out
            other_seconds = size * predicted
        if size == 1:
            self._host_seconds += 0.1 * (other_seconds - self._host_seconds)
        elif other_seconds > self._host_seconds:
            self._node_seconds += 0.2 * ((other_seconds - self._host_seconds) / (size - 1) - self._node_seconds)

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
