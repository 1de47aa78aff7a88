"""How the device's steps differ from its profile just now, as when a board throttles."""

_RECENT_ROUNDS = 12
"""A size that has not been timed for longer may have changed unseen."""
_REFRESH_ROUNDS = 8
_RETRY_ROUNDS = 24
_SURPRISE = 1.1
_SHIFT = 1.3


class Corrections:
    """Sizes are grouped by powers of two: 1, 2, 3 to 4, 5 to 8..."""

    def __init__(self, largest: int) -> None:
        self._groups = [(size - 1).bit_length() for size in range(1, largest + 1)]
        self._slowdown = self._settled = 1.0
        """Of every step: now, and when a plain one was last tried to tell the sizes apart."""
        self._errors = [1.0] * (self._groups[-1] + 1)
        """Of each group, beyond the slowdown."""
        self._timed_at = [0] * len(self._errors)
        self._round = self._plain_tried_at = 0
        self.factors = [1.0] * largest
        """On the profile's time for each size. The list is replaced when they change."""
        self.tries_plain = False
        """Whether the next round should be plain: a slower clock may have left the memory as fast as it was."""

    def observe(self, size: int, ratio: float) -> None:
        """`ratio` is a step's time over the profile's."""
        group, errors, timed_at = self._groups[size - 1], self._errors, self._timed_at
        now = self._round = self._round + 1
        miss = ratio / (self._slowdown * errors[group])
        is_news = now - timed_at[group] > _RECENT_ROUNDS
        if not is_news:
            surprise = (miss - 1) / (miss + 1)  # under 1, however long a stall
            self._slowdown *= 1 + 0.4 * surprise
            errors[group] *= 1 + 0.15 * surprise
        elif miss > 1:  # it may have been a stall
            errors[group] *= min(miss, 4.0) ** 0.7
        else:  # the other untimed sizes may be as fast, and are tried if they then seem to pay
            found = errors[group] * miss
            for other, then in enumerate(timed_at):
                if now - then > _RECENT_ROUNDS and errors[other] > found:
                    errors[other] = max(errors[other] * miss, found)
        timed_at[group] = now

        was_trying = self.tries_plain
        if size == 1:
            self._settled, self._plain_tried_at = self._slowdown, now
        has_shifted = not 1 / _SHIFT < self._slowdown / self._settled < _SHIFT
        self.tries_plain = has_shifted and now - self._plain_tried_at > _RECENT_ROUNDS
        if now % _RETRY_ROUNDS == 0:  # for one round, so that a size that once looked slow is tried again
            self.factors = [self._slowdown * min(errors)] * len(self._groups)
        elif now % _REFRESH_ROUNDS == 1 or was_trying or (is_news and not 1 / _SURPRISE < miss < _SURPRISE):
            self.factors = [self._slowdown * errors[group] for group in self._groups]
