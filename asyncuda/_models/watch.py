"""Notices when a model has moved on from what its graph recorded."""

import sys
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from .._engine import first_changed
from .._errors import ChangedError
from .._structures.state import are_equal
from .._util.checks import brief
from .reach import MISSING, Place, Reach, is_plain
from .turns import Job, Turns

_LARGEST_ON_HOST = 4096
# PyTorch has no public call for this count of a tensor's changes in place.
_version = attrgetter("_version")


def host_bytes(array: Any, is_simulated: bool) -> bytes | None:
    """The values of a small array in host memory, which a kernel may take as a constant."""
    if not (isinstance(array, np.ndarray) or is_simulated) and getattr(array, "is_cpu", False):
        with suppress(RuntimeError, TypeError):  # NumPy cannot show every tensor.
            return repr(array.tolist()).encode() if array.nbytes <= _LARGEST_ON_HOST else None
    is_small = isinstance(array, np.ndarray) and array.nbytes <= _LARGEST_ON_HOST
    return array.tobytes() if is_small else None


class Watch:
    def __init__(
        self, name: str, places: list[Place], arrays: list[tuple[Any, str]], is_simulated: bool
    ) -> None:
        self._name = name
        self._is_simulated = is_simulated
        self._places = [place for place in places if place.value is not MISSING]
        self._flat = [field for place in self._places for field in place[:3]]
        found = [(array, path, host_bytes(array, is_simulated)) for array, path in arrays]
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
        self.versioned = [each for each in self._tensors if not each.is_inference()]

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
            if place.key is ...:
                raise self._stale(f"{place.path} has gained or lost an item")
            now = place.read()
            if not (is_plain(now) and is_plain(place.value)):
                raise self._stale(f"{place.path} was replaced")
            if not are_equal(now, place.value):
                raise self._stale(f"{place.path} went from {brief(place.value)} to {brief(now)}")
            self._flat[3 * at + 2] = now
            at = first_changed(self._flat, at + 1)
        for array, path, values in self._on_host:
            if host_bytes(array, self._is_simulated) != values:
                raise self._stale(f"{path}, which is in host memory, has changed")

    def path_of(self, tensor: object) -> str:
        return next(
            at for each, at in zip(self._tensors, self._paths, strict=True) if each is tensor
        )

    def _stale(self, change: str) -> ChangedError:
        return ChangedError(
            f"graph({self._name}): {change} after the capture, so the graph would answer for the "
            "old model; capture it again. A graph does follow tensors that are changed in place."
        )


class Window:
    """The time in which a change to some tensors would get ahead of a call that was made earlier.

    A turn may change them, since turns keep their order. A version does not say who changed it, so
    the blame goes to any turn in that time whose function can reach the tensor.
    """

    def __init__(self, tensors: list[Any], turns: Turns, own: Job) -> None:
        self._tensors = tensors
        self._turns = turns
        self._own = own
        self._changed: Any = None
        turns.onlookers.add(self)
        self._suspects = [job.reaches for job in turns.active.copy()]
        self._versions: list[int] | None = list(map(_version, tensors))

    def note_turn(self, job: Job) -> None:
        if job is not self._own:
            self._suspects.append(job.reaches)

    def close(self) -> Any:
        """Returns a tensor that was changed outside any turn, or None."""
        before, self._versions = self._versions, None
        if before is not None and (now := list(map(_version, self._tensors))) != before:
            reached = Reach(self._suspects).arrays.values()
            theirs = {_storage_address(array) for array, _ in reached}
            for tensor, first, last in zip(self._tensors, before, now, strict=True):
                if first != last and _storage_address(tensor) not in theirs:
                    self._changed = tensor
                    break
        self._turns.onlookers.discard(self)
        self._suspects = []
        return self._changed


def _storage_address(array: Any) -> int | None:
    with suppress(AttributeError, RuntimeError):
        return int(array.untyped_storage().data_ptr())
    return None
