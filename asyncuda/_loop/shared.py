"""An asyncio loop that lets other threads take turns at its device.

A device has no locks: it relies on one thread using it at a time. That need not be the loop's.
While the loop is held still, a caller runs the device's code on its own thread, where its current
streams, its grad mode and its context variables are.
"""

import asyncio
import selectors
import threading
import time
from asyncio import _get_running_loop, current_task
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from .._engine import is_free
from .backends import AsyncioLoop, wake

_T = TypeVar("_T")
# Seconds between a waiting thread's checks. A signal that lands just before a wait does not end it.
RECHECK = 0.25
_NAP, _MOST_NAPS = 20e-6, 20  # Seconds, and how many before a thread queues after all.
Bell = SimpleQueue[None]  # Wakes one waiting thread. It is native, so Ctrl-C cannot leave it stuck.


class ThreadTask:
    """What stands for a task in a plain thread, and so has a lane."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_cancelled = False
        self.bells: set[Bell] = set()  # Those that it is waiting on.

    def cancel(self) -> None:
        """Make its wait, and each later one, raise `asyncio.CancelledError`."""
        self.is_cancelled = True
        ring(self.bells)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.task = ThreadTask(threading.current_thread().name)


this_thread = _ThisThread()


def ring(bells: set[Bell]) -> None:
    for bell in bells.copy():
        bell.put(None)


def _stand_back(turn: object) -> None:
    """A thread that queues for the turn gets it while it lacks the GIL, and so holds up the next.

    That one queues in turn, and from then on every call changes threads twice.
    """
    for _ in range(_MOST_NAPS):
        if is_free(turn):
            return
        time.sleep(_NAP)


class _Waiter(asyncio.Future[None]):
    """Any thread may wake it."""

    def set_result(self, result: None, /) -> None:
        if _get_running_loop() is self.get_loop():
            super().set_result(result)
        else:
            with suppress(RuntimeError):  # The loop is closed, so its task is gone.
                self.get_loop().call_soon_threadsafe(wake, self)


class SharedLoop(AsyncioLoop):
    def __init__(self, loop: asyncio.AbstractEventLoop, turn: Any) -> None:
        """`turn` is an RLock. It is native, so `with` releases it wherever Ctrl-C lands."""
        super().__init__(loop)
        self.waiter = partial(_Waiter, loop=loop)
        self._turn = turn

    def current_task(self) -> object:
        if not self._forked:
            if _get_running_loop() is self._loop:
                return current_task(self._loop)
            if self._turn._is_owned():
                return this_thread.task
        raise self._misuse()

    def in_turn(self, call: Callable[[], _T]) -> _T:
        if self._forked:  # The lock may be held by a thread that the child does not have.
            raise self._misuse()
        if not is_free(self._turn):
            _stand_back(self._turn)
        with self._turn:
            return call()

    def has_turn(self) -> bool:
        """Whether all others are held up by this thread, so that it must not wait for them."""
        return _get_running_loop() is self._loop or bool(self._turn._is_owned())

    def on_own_thread(self, call: Callable[[], object]) -> None:
        if _get_running_loop() is self._loop:
            call()
        else:
            self.post(call)

    def post(self, call: Callable[[], object]) -> None:
        """Run it on the loop, in a copy of this thread's context, unless the loop has ended."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(call)

    def is_ending(self) -> bool:
        """Whether it is too late to start a task."""
        return False

    def has_ended(self) -> bool:
        return self._loop.is_closed()


class _Selector(selectors.PollSelector):
    """Gives up the turn while the loop sleeps. Unlike epoll, poll shares nothing with a fork."""

    def __init__(self, turn: threading.RLock) -> None:
        super().__init__()
        self._turn = turn

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._turn.release()
        try:
            return super().select(timeout)
        finally:
            _stand_back(self._turn)
            self._turn.acquire()


class PrivateLoop(SharedLoop):
    """A loop on a thread of its own, which has the turn whenever it is awake."""

    def __init__(self) -> None:
        turn = threading.RLock()
        super().__init__(asyncio.SelectorEventLoop(_Selector(turn)), turn)
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="asyncuda-loop", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        # The runner cancels the tasks that are left at the end, and waits for them.
        with self._turn, asyncio.Runner(debug=False, loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def is_ending(self) -> bool:
        return self._stopping.is_set()

    def stop(self) -> None:
        self.post(self._stopping.set)

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)


class BorrowedLoop(SharedLoop):
    """The running loop, which is someone else's. A callback holds it still for each turn."""

    def __init__(self) -> None:
        super().__init__(asyncio.get_running_loop(), threading.RLock())
        self._arriving = threading.local()

    def in_turn(self, call: Callable[[], _T]) -> _T:
        if self._forked or self.has_turn():
            return super().in_turn(call)
        if arrived := getattr(self._arriving, "event", None):
            return self._once_still(arrived, call)  # A finalizer, while its thread awaits a turn.
        arrived, leaving = threading.Event(), threading.Lock()

        def hold_still() -> None:
            arrived.set()
            leaving.acquire()

        with leaving:
            try:
                self.post(hold_still)
                self._arriving.event = arrived
                return self._once_still(arrived, call)
            finally:
                self._arriving.event = None

    def has_ended(self) -> bool:
        return not self._loop.is_running()

    def _once_still(self, arrived: threading.Event, call: Callable[[], _T]) -> _T:
        while not (self.has_ended() or arrived.wait(RECHECK)):
            pass
        return super().in_turn(call)
