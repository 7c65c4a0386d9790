"""Argument checks that several calls share."""

import operator
import reprlib
from typing import Any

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
