"""Caches for pure functions of a dtype or of a class."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

_Args = ParamSpec("_Args")
_T = TypeVar("_T")


def memoized(
    function: Callable[Concatenate[np.dtype[Any], _Args], _T],
) -> Callable[Concatenate[np.dtype[Any], _Args], _T]:
    """The dtype comes first. The other arguments must be immutable, and already checked.

    Records and dtypes with metadata are not cached: fields can be renamed in place, and dtypes
    compare equal whatever their metadata.
    """
    cached: Callable[..., _T] = lru_cache(maxsize=4096, typed=True)(function)

    @wraps(function)
    def call(dtype: np.dtype[Any], /, *args: _Args.args, **kwargs: _Args.kwargs) -> _T:
        is_plain = dtype.names is None and dtype.metadata is None
        return (cached if is_plain else function)(dtype, *args, **kwargs)

    return call


def per_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return lru_cache(maxsize=1024)(function)
