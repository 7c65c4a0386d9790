"""Argument checks that several calls share."""

import operator
from typing import Any


def whole_number(value: Any, what: str, least: int, most: int | None = None) -> int:
    """`value` as an int, or an error that calls it `what`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if number < least or (most is not None and number > most):
        allowed = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"{what} must be {allowed}, not {number:,}")
    return number


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
