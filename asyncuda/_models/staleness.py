"""Notices when a model has moved on from what its graph recorded."""

import os
import sys
from collections import deque
from contextlib import suppress
from itertools import chain
from operator import ne
from typing import Any

import numpy as np

from .._engine import first_changed
from .._errors import ChangedError
from .._interop.host_arrays import as_host_array
from .._interop.tables import is_pandas
from .._structures.contents import MISSING
from .._structures.state import are_equal
from .._turns.executed import Executed
from .._turns.reach import Place, is_plain, value_in_context
from .._util import KiB, brief

_SMALL, _LARGEST = 4 * KiB, 256 * KiB


def host_bytes(array: Any, is_simulated: bool, most: int = _SMALL) -> bytes | None:
    """The values of a small array in host memory, which a kernel may take as a constant."""
    if not (isinstance(array, np.ndarray) or is_simulated) and getattr(array, "is_cpu", False):
        with suppress(RuntimeError, TypeError, ValueError):  # NumPy cannot show every tensor.
            # A bigger one that is pinned is there for the graph to copy from.
            if array.nbytes <= _SMALL or (array.nbytes <= most and not array.is_pinned()):
                array = as_host_array(array.detach(), "it")
    return array.tobytes() if isinstance(array, np.ndarray) and array.nbytes <= most else None


def _copy_of(holder: Any) -> Any:
    if isinstance(holder, deque):
        return list(holder)
    return holder.copy() if hasattr(holder, "copy") else bytes(holder)


def _has_items(holder: Any, items: Any) -> bool:
    return bool(holder.equals(items) if is_pandas(type(holder)) else _copy_of(holder) == items)


class Watch:
    def __init__(
        self,
        name: str,
        places: list[Place],
        whole: list[Place],
        variables: list[Place],
        arrays: list[tuple[Any, str]],
        keys: dict[int, set[Any]],
        executed: Executed,
        is_simulated: bool,
    ) -> None:
        """`keys` are those that each dict had, by its id, if it may gain others."""
        self._name, self._keys, self._executed = name, keys, executed
        self._is_simulated = is_simulated
        self._variables = [each for each in variables if each.holder in executed.variables]
        self._environment = [
            Place(os.environ, key, os.environ.get(key), f"os.environ[{key!r}]")
            for key in executed.environment
        ]
        self._places = [place for place in places if place.value is not MISSING]
        self._flat = [field for place in self._places for field in place[:3]]
        self._whole = [(place, _copy_of(place.holder)) for place in whole]
        found = []
        for array, path in arrays:
            most = _LARGEST if executed.spells_out(path) else _SMALL
            found.append((array, path, host_bytes(array, is_simulated, most)))
        self._on_host = [each for each in found if each[2] is not None]
        self._paths, self._tensors, self._addresses = list[str](), list[Any](), list[int]()
        tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())
        self._address_of = tensor and tensor.data_ptr
        for array, path in arrays:
            if isinstance(array, tensor):
                with suppress(RuntimeError):  # It is sparse, and so has no address.
                    self._addresses.append(self._address_of(array))
                    self._tensors.append(array)
                    self._paths.append(path)
        # A new view of the same memory, such as a transpose, keeps the address.
        self._matrices = [each for each in self._tensors if each.ndim > 1 and not each.is_nested]
        self._form_of = tensor and (tensor.size, tensor.stride)
        self._forms = self._forms_now()
        self.versioned = [each for each in self._tensors if not each.is_inference()]

    def check_context(self) -> None:
        """During the call, since a later launch does not run in its caller's context."""
        for place in self._variables:
            self._value_of(place, value_in_context(place.holder))

    def check_addresses(self) -> None:
        """A launch is safe after this, although its answer may still be stale."""
        if self._tensors and list(map(self._address_of, self._tensors)) != self._addresses:
            for tensor, address, path in zip(
                self._tensors, self._addresses, self._paths, strict=True
            ):
                if tensor.data_ptr() != address:
                    raise self._stale(f"{path} was given other memory, as by `.data =` or `.to()`,")

    def check_values(self) -> None:
        at = first_changed(self._flat, 0)
        while at >= 0:
            place = self._places[at]
            self._flat[3 * at + 2] = (
                self._size_of(place) if place.key is ... else self._value_of(place, place.read())
            )
            at = first_changed(self._flat, at + 1)
        if self._matrices and (forms := self._forms_now()) != self._forms:
            at = next(
                at for at, pair in enumerate(zip(forms, self._forms, strict=True)) if ne(*pair)
            )
            path = self.path_of(self._matrices[at % len(self._matrices)])
            raise self._stale(f"{path} was given another shape or strides")
        for place, items in self._whole:
            if not _has_items(place.holder, items):
                raise self._stale(f"an item of {place.path} has changed")
        for place in self._environment:
            self._value_of(place, os.environ.get(place.key))
        for array, path, values in self._on_host:
            if host_bytes(array, self._is_simulated, _LARGEST) != values:
                raise self._stale(f"{path}, which is in host memory, has changed")

    def _forms_now(self) -> list[object]:
        return [*chain.from_iterable(map(read, self._matrices) for read in self._form_of)]

    def _value_of(self, place: Place, now: object) -> object:
        """The new object, if it is as good as the old."""
        if now is place.value:
            return now
        if not (is_plain(now) and is_plain(place.value)):
            raise self._stale(f"{place.path} was replaced")
        if not are_equal(now, place.value):
            raise self._stale(f"{place.path} went from {brief(place.value)} to {brief(now)}")
        return now

    def _size_of(self, place: Place) -> int:
        """The new size, if what was added is nothing to the function."""
        known = self._keys.get(id(place.holder))
        if known is None:
            raise self._stale(f"{place.path} has gained or lost an item")
        now = list(place.holder)
        for key in set(now) - known:
            if self._executed.may_read(place.holder, place.path, key, was_empty=not known):
                raise self._stale(f"{place.path} has gained {brief(key)}")
        return len(now)

    def path_of(self, tensor: object) -> str:
        return next(
            at for each, at in zip(self._tensors, self._paths, strict=True) if each is tensor
        )

    def _stale(self, change: str) -> ChangedError:
        advice = "A graph does follow tensors that are changed in place."
        if change.endswith(".grad was replaced"):
            advice = "To keep gradients in place, use zero_grad(set_to_none=False) everywhere."
        elif any(change.startswith(f"{each.path} ") for each in self._variables):
            advice = "Or read that context variable outside the function, if it is only logged."
        return ChangedError(
            f"graph({self._name}): {change} after the capture, so the graph would answer for the "
            f"old model; capture it again. {advice}"
        )
