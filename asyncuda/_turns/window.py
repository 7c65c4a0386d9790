"""Notices when the caller's next line gets ahead of a call that is still waiting for its turn."""

import importlib
from contextlib import suppress
from functools import cache
from typing import Any

from .._interop.private_calls import version_of
from .reach import Reach
from .stream import is_inside_run
from .turns import Job, Turns

_open: set["Window"] = set()


@cache
def _watch_optimizers() -> None:
    """A fused one changes no version. The hook stays, since removing it could upset a step."""
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(_note_step)


def _note_step(optimizer: Any, *_: object) -> None:
    if _open and not is_inside_run():
        stepped = [each for group in optimizer.param_groups for each in group["params"]]
        for state in optimizer.state.values():
            stepped += state.values() if isinstance(state, dict) else [state]
        addresses = set(map(_storage_address, stepped)) - {None}
        for window in _open.copy():
            window.note_change(addresses)


class Window:
    """The time in which a change to some tensors would get ahead of a call that was made earlier.

    A turn may change them, since turns keep their order. A version does not say who changed it, so
    the blame goes to any turn in that time whose function can reach the tensor.
    """

    def __init__(self, tensors: list[Any], turns: Turns, own: Job) -> None:
        self._tensors = tensors
        self._own = own
        self._changed: Any = None
        self._later = turns.next_change
        self._suspects = [job.reaches for job in turns.active.copy() if job is not own]
        self._versions: list[int] | None = list(map(version_of, tensors))
        if tensors:
            _watch_optimizers()
            _open.add(self)

    def note_change(self, addresses: set[int | None]) -> None:
        for tensor in self._tensors:
            if _storage_address(tensor) in addresses:
                self._changed = tensor

    def close(self) -> Any:
        """Returns a tensor that was changed outside any turn, or None."""
        before, self._versions = self._versions, None
        _open.discard(self)
        if before is not None and (now := list(map(version_of, self._tensors))) != before:
            while self._later:
                job, reaches, self._later = self._later
                if job is not self._own:
                    self._suspects.append(reaches)
            reached = Reach((each, "") for each in self._suspects).arrays.values()
            theirs = {_storage_address(array) for array, _ in reached}
            for tensor, first, last in zip(self._tensors, before, now, strict=True):
                if first != last and _storage_address(tensor) not in theirs:
                    self._changed = tensor
                    break
        self._suspects, self._later = [], []
        return self._changed


def _storage_address(array: Any) -> int | None:
    with suppress(AttributeError, RuntimeError):
        return int(array.untyped_storage().data_ptr())
    return None
