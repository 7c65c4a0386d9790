"""A cache for pure functions of dtypes, a few of which cannot be hashed."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import TypeVar, TypeVarTuple

_Args = TypeVarTuple("_Args")
_T = TypeVar("_T")


def memoized(function: Callable[[*_Args], _T]) -> Callable[[*_Args], _T]:
    cached: Callable[..., _T] = lru_cache(maxsize=4096, typed=True)(function)

    @wraps(function)
    def call(*args: *_Args) -> _T:
        try:
            return cached(*args)
        except TypeError:  # Unhashable, or wrong: then this raises again.
            pass
        return function(*args)

    return call
