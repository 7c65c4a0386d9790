"""Notices when the caller's next line gets ahead of a call that is still waiting for its turn."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

from .reach import Reach
from .turns import Job, Turns

# PyTorch has no public call for this count of a tensor's changes in place.
_version = attrgetter("_version")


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
        self._suspects = [job.reaches for job in turns.active.copy() if job is not own]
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
