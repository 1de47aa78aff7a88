"""A property that is computed once."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class lazy_property(Generic[_T]):
    """Before Python 3.12, `functools.cached_property` takes a lock, which a fork could leave held for ever."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, owner: object, kind: type | None = None) -> _T:
        value: _T = vars(owner).setdefault(self._compute.__name__, self._compute(owner))
        return value
