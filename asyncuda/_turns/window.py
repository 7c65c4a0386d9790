"""Notices when the caller's next line gets ahead of a call that is still waiting for its turn."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import compress
from operator import ne
from typing import Any

from .._interop.private_calls import version_of
from .reach import arrays_reached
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
        self._suspects += [each for each, _ in turns.overwrites.untold.copy().values()]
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
            changed = compress(self._tensors, map(ne, before, now))
            self._changed = next(_out_of_reach(changed, self._suspects), self._changed)
        self._suspects, self._later = [], []
        return self._changed


def _out_of_reach(tensors: Iterable[Any], suspects: list[object]) -> Iterator[Any]:
    """Gradients go by their shapes, since reading `.grad` crashes while another thread drops it."""
    arrays = arrays_reached(*suspects)
    addresses = set(map(_storage_address, arrays))
    gradients = {x.shape for x in arrays if getattr(x, "requires_grad", False) and not x.is_nested}
    for tensor in tensors:
        may_be_gradient = not tensor.requires_grad and tensor.shape in gradients
        if not (may_be_gradient or _storage_address(tensor) in addresses):
            yield tensor


def _storage_address(array: Any) -> int | None:
    with suppress(AttributeError, RuntimeError):
        return int(array.untyped_storage().data_ptr())
    return None
