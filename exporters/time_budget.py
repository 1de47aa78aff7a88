"""Time budgets with a minimum of steps, so that a slow or busy machine still gets a result."""

import itertools
from collections.abc import Callable, Iterator
from time import monotonic


class Tally:
    """An `advance` that sums the seconds which it passes on."""

    def __init__(self, advance: Callable[[float], None]) -> None:
        self.seconds, self._advance = 0.0, advance

    def __call__(self, seconds: float) -> None:
        self.seconds += seconds
        self._advance(seconds)


def timed_steps(seconds: float, least: int, advance: Callable[[float], None]) -> Iterator[None]:
    """Yields until the time has passed and `least` steps are done. `advance` is told each step's seconds."""
    end = (now := monotonic()) + seconds
    for step in itertools.count():
        if step >= least and now >= end:
            return
        yield
        start, now = now, monotonic()
        advance(now - start)
