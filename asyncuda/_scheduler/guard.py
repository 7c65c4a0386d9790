"""Keeps the state of the scheduler and the pools consistent when their code is interrupted.

Two things interrupt it. Ctrl-C raises at almost any line, and a notebook then goes on. A finalizer
runs whenever the garbage collector does, and may call the device. Neither can be switched off, so
each update is wrapped: one that never returned is repaired before the next call, and a call from
inside one may not touch that state.

Trio defers Ctrl-C instead, by its own handler for SIGINT. A library cannot rely on one: IPython
replaces it for each cell, and asyncio and trio install theirs only if they find the default.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

_Args = ParamSpec("_Args")
_T = TypeVar("_T")


class Guard:
    def __init__(self, wake_loop: Callable[[], None]) -> None:
        self.depth = 0  # Updates that have begun and not returned.
        # Run in order, each rebuilds some derived state. A repair may itself be interrupted.
        self.repairs: list[Callable[[], None]] = []
        self.wake_loop = wake_loop
        self._codes = {self.protect(print).__code__}

    def protect(self, update: Callable[_Args, _T]) -> Callable[_Args, _T]:
        guard = self

        def protected(*args: _Args.args, **kwargs: _Args.kwargs) -> _T:
            guard.depth += 1
            try:
                result = update(*args, **kwargs)
                guard.depth -= 1
            except BaseException:
                guard.wake_loop()  # Other tasks may be waiting for what was left undone.
                raise
            return result

        return protected

    def trust(self, update: Callable[..., object]) -> None:
        """For an update so hot that it does what `protect` does itself, on a local `guard`."""
        self._codes.add(update.__code__)

    def settle(self) -> bool:
        """Repair any update that was cut short. Return False if called from inside one."""
        if not self.depth:
            return True
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code in self._codes and frame.f_locals.get("guard") is self:
                return False
            frame = frame.f_back
        self.protect(self._repair)()
        self.depth = 0
        return True

    def _repair(self) -> None:
        for repair in self.repairs:
            repair()
