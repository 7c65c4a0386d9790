"""Small helpers that know nothing of GPUs."""

import operator
import reprlib
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
_Args = ParamSpec("_Args")
_T = TypeVar("_T")
_brief = reprlib.Repr()
_brief.maxlevel = 2
_brief.maxstring = _brief.maxother = 100


def brief(value: object) -> str:
    """A repr for an error message, which stays short and quick however big the value is."""
    return _brief.repr(value)


def whole_number(value: Any, what: str, least: int, most: int | None = None) -> int:
    """`value` as an int, or an error that calls it `what`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{what} must be an integer, not {brief(value)}")
    if number < least or (most is not None and number > most):
        allowed = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{what} must be {allowed}, not {number:,}")
    return number


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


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
