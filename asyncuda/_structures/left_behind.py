"""Warnings about data that a copy of a structure leaves where it is."""

import logging
from collections.abc import Mapping
from typing import Any

from .._util import per_class
from .kinds import SCALARS
from .state import contents_of

_log = logging.getLogger("asyncuda")
_MOST_WARNINGS = 256
_MOST_LOOKED_AT = 1024
_WAYS_OUT = (
    "If that is intended, name its key in skip=. Otherwise convert it to an array, or tell "
    "asyncuda.register_structure() how to find the arrays inside it."
)


class LeftBehind:
    """Warns once for each type, so that a loop over batches does not fill the log."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, type]] = set()

    def has_warned_of(self, value: object) -> bool:
        return ("leaf", type(value)) in self._warned

    def leaf(self, where: str, value: object) -> None:
        self._warn("leaf", value, f"{where} is a {_name(value)}, which stays where it is.")

    def no_arrays(self, where: str, value: object) -> None:
        problem = "with no array in it, so nothing is copied."
        self._warn("bare", value, f"{where} is a {_name(value)} {problem}")

    def _warn(self, about: str, value: object, problem: str) -> None:
        if (about, type(value)) not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add((about, type(value)))
            _log.warning("%s %s", problem, _WAYS_OUT)


def _name(value: object) -> str:
    return type(value).__qualname__


def looks_like_data(value: Any) -> bool:
    """Whether it is an array, or holds one at any depth. The nearest are looked at first."""
    if isinstance(value, Mapping) or callable(getattr(type(value), "to", None)):
        return True
    found, seen = [value], {id(value)}
    for each in found:
        if _is_like_an_array(type(each)):
            return True
        if len(found) < _MOST_LOOKED_AT and not isinstance(each, logging.Logger):
            inside = {id(part): part for part in contents_of(each, 1) if type(part) not in SCALARS}
            found += [part for key, part in inside.items() if key not in seen]
            seen.update(inside)
    return False


@per_class
def _is_like_an_array(cls: type) -> bool:
    protocols = ("__array__", "__array_interface__", "__dlpack__", "__cuda_array_interface__")
    return cls not in SCALARS and any(hasattr(cls, name) for name in protocols)
