"""Separate drafters for each `cache_salt`. A text that they have seen comes faster, which would leak across users."""

import os
import threading
from collections.abc import Callable, Mapping

from edgekit.runtimes.drafters.contract import Drafter

MOST_SCOPES = 64
MOST_BYTES = 64_000_000
"""Of what they have learnt, in all. One scope holds at most 42 MB, and 150 bytes for each cached token."""

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could inherit it from a thread that will never release it
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class ScopedDrafters:
    def __init__(self, unsalted: Mapping[str, Drafter], make: Callable[[str], Drafter]) -> None:
        self._unsalted, self._make = unsalted, make
        self._by_scope: dict[str, dict[str, Drafter]] = {}
        """The one that was used longest ago is first."""

    def of(self, scope: str) -> dict[str, Drafter]:
        """A scope that has had to make room starts again from the bundle's tables."""
        with _lock:
            drafters = self._by_scope[scope] = self._by_scope.pop(scope, {}) or self._new_drafters()
            while len(self._by_scope) > MOST_SCOPES or (len(self._by_scope) > 1 and self._learnt_bytes() > MOST_BYTES):
                del self._by_scope[next(iter(self._by_scope))]
            return drafters

    def _new_drafters(self) -> dict[str, Drafter]:
        drafters = {name: self._make(name) for name in self._unsalted}
        for name, drafter in drafters.items():
            drafter.share_caches(self._unsalted[name])
        return drafters

    def _learnt_bytes(self) -> int:
        return sum(drafter.learnt_bytes for drafters in self._by_scope.values() for drafter in drafters.values())
