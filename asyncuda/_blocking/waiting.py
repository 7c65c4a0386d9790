"""How a thread waits: for something that the loop will finish, or for a coroutine on that loop."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from .._errors import ClosedError
from .._loop.shared import RECHECK, Bell, SharedLoop, ring, this_thread
from .._turns.stream import is_inside_run
from .callbacks import is_inside_callback

_T = TypeVar("_T")


def closed_error() -> ClosedError:
    return ClosedError("The device is closed; open another with asyncuda.open_blocking().")


def check_may_wait(loop: SharedLoop, what: str) -> None:
    loop.check_not_forked()
    if is_inside_run():
        place, way_out = "a function that gpu.run() is calling", "wait before or after the run"
    elif is_inside_callback():
        place, way_out = "a future's callback", "add a callback to that future, or use a thread"
    elif loop.has_turn():
        place = "the device's own event loop, or the middle of another call"
        way_out = "await the Device there, or use a thread"
    else:
        return
    raise RuntimeError(f"Waiting for {what} from {place} could deadlock; {way_out}.")


def wait_until(
    loop: SharedLoop,
    bells: set[Bell],
    is_over: Callable[[], bool],
    deadline: float | None = None,
    *,
    is_cancellable: bool = True,
) -> bool:
    """Whoever makes `is_over` true must then ring `bells`. Returns False at the deadline."""
    task, bell = this_thread.task, SimpleQueue[None]()
    try:
        bells.add(bell)
        task.bells.add(bell)
        while True:
            has_ended = loop.has_ended()  # First, since its last act may be to finish this.
            if is_over():
                return True
            if has_ended:
                raise closed_error()
            if is_cancellable and task.is_cancelled:
                raise asyncio.CancelledError
            left = RECHECK if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return False
            with suppress(Empty):
                bell.get(timeout=min(left, RECHECK))
    finally:
        bells.discard(bell)
        task.bells.discard(bell)


def run_on_loop(
    loop: SharedLoop, what: str, begin: Callable[[], Awaitable[_T]], *, is_cleanup: bool = False
) -> _T:
    """Run it in a task, in this thread's context. Ctrl-C cancels it, and waits for it to end.

    Cancelling an item of `map` does the same, unless this is cleanup.
    """
    check_may_wait(loop, what)
    call = _Call(begin)
    try:
        loop.post(partial(call.start, loop))
        wait_until(loop, call.bells, call.is_over, is_cancellable=not is_cleanup)
    except BaseException:
        loop.post(call.cancel)
        with suppress(ClosedError):
            wait_until(loop, call.bells, call.is_over, is_cancellable=False)
        call.forget()
        raise
    return call.take()


class _Call(Generic[_T]):
    def __init__(self, begin: Callable[[], Awaitable[_T]]) -> None:
        self.bells: set[Bell] = set()
        self._begin = [begin]
        self._task: asyncio.Task[None] | None = None
        self._is_over = False
        # In lists that are emptied, so that no traceback or idle task keeps them alive.
        self._results: list[_T] = []
        self._errors: list[BaseException] = []

    def start(self, loop: SharedLoop) -> None:
        if loop.is_ending():
            return self._end(None)
        if sniffio := sys.modules.get("sniffio"):
            # This is a copy of the caller's context, which may tell anyio that it is under trio.
            sniffio.current_async_library_cvar.set(None)
        self._task = asyncio.create_task(self._run(), name="asyncuda call")
        self._task.add_done_callback(self._end)

    async def _run(self) -> None:
        try:
            self._results.append(await self._begin.pop()())
        except asyncio.CancelledError:
            pass  # The caller is leaving, or the loop is.
        except BaseException as error:  # Even SystemExit, which would end the loop.
            self._errors.append(error)

    def cancel(self) -> None:
        if self._task is None:
            self._end(None)
        else:
            self._task.cancel()

    def _end(self, _: object) -> None:
        self._is_over = True
        ring(self.bells)

    def is_over(self) -> bool:
        return self._is_over

    def forget(self) -> None:
        self._results.clear()
        self._errors.clear()

    def take(self) -> _T:
        if self._errors:
            raise self._errors.pop()
        if not self._results:
            raise closed_error()
        return self._results.pop()
