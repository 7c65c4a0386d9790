"""What asyncuda needs from asyncio and trio: the current task, a wake-up, and a file to watch.

Waits use each loop's own primitive, because anyio's events double the cost of a small operation.
"""

import asyncio
import contextvars
import functools
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from asyncio import _get_running_loop, current_task
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import anyio

_T = TypeVar("_T")


class Waiter(Protocol):
    """One wait by one task, shaped like an asyncio future."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def __await__(self) -> Generator[Any, Any, None]: ...


def wake(waiter: Waiter) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Loop(ABC):
    waiter: Callable[[], Waiter]
    library = "asyncio"

    def __init__(self) -> None:
        self._forked = False
        _loops.add(self)

    @abstractmethod
    def current_task(self) -> object:
        """The running task, or an error if this is not its loop."""

    @abstractmethod
    def checkpoint(self) -> Generator[Any, Any, None]: ...

    @abstractmethod
    def watch(self, fd: int, callback: Callable[[], None]) -> None: ...

    @abstractmethod
    def unwatch(self, fd: int) -> None: ...

    def is_current(self) -> bool:
        """Whether this thread may call the device now. In a forked child, it raises."""
        self.check_not_forked()
        try:
            self.current_task()
        except RuntimeError:
            return False
        return True

    def check_not_forked(self) -> None:
        if self._forked:
            raise self._misuse()

    def in_turn(self, call: Callable[[], _T]) -> _T:
        """Make the call with the device to itself. Only a shared loop has to arrange that."""
        return call()

    def on_own_thread(self, call: Callable[[], object]) -> None:
        """For what touches the loop's tasks, which a thread that is taking a turn must not do."""
        call()

    async def wait_despite_cancellation(
        self, waiters: dict[Waiter, None], is_over: Callable[[], bool]
    ) -> None:
        """Wait until `is_over()`. The caller is on its way out, and raises afterwards."""
        with anyio.CancelScope(shield=True):
            while not is_over():
                waiter = self.waiter()
                waiters[waiter] = None
                try:
                    if not is_over():  # A finalizer may just have called the device.
                        await waiter
                except asyncio.CancelledError:  # Task.cancel() pierces the shield.
                    waiters.pop(waiter, None)

    def _misuse(self) -> RuntimeError:
        if self._forked:
            return RuntimeError(
                "This device was opened before a fork, and CUDA does not work in the child. "
                'Start processes with the "spawn" or "forkserver" method.'
            )
        return RuntimeError(
            "This device belongs to the event loop that opened it, and was used from another loop "
            "or thread. Open a device in each loop, or hand the call to the owning one. For "
            "threads, use asyncuda.open_blocking(), or on Dask, asyncuda.dask.blocking_device()."
        )


class AsyncioLoop(Loop):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self.waiter = loop.create_future

    def current_task(self) -> object:
        if _get_running_loop() is not self._loop or self._forked:
            raise self._misuse()
        return current_task(self._loop)

    def checkpoint(self) -> Generator[Any, Any, None]:
        yield

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        # Not a task, which asyncio.run would cancel while waiters still need it. The empty context
        # keeps the reader from holding on to the opening task's variables.
        contextvars.Context().run(self._loop.add_reader, fd, callback)

    def unwatch(self, fd: int) -> None:
        self._loop.remove_reader(fd)


class _TrioWaiter:
    def __init__(self) -> None:
        self._trio = sys.modules["trio"].lowlevel
        self._task: object = None
        self._done = False

    def done(self) -> bool:
        return self._done

    def set_result(self, result: None, /) -> None:
        self._done = True
        if self._task is not None:
            self._trio.reschedule(self._task)

    def _abort(self, _raise_cancel: object) -> object:
        self._done = True
        return self._trio.Abort.SUCCEEDED

    def __await__(self) -> Generator[Any, Any, None]:
        if not self._done:
            try:
                self._task = self._trio.current_task()
                yield from self._trio.wait_task_rescheduled(self._abort).__await__()
            finally:
                self._done = True  # Rescheduling a task that is not asleep would break trio.


_set_trio_result = _TrioWaiter.set_result


class _TrioLoop(Loop):
    library = "trio"

    def __init__(self) -> None:
        super().__init__()
        self._trio = sys.modules["trio"]
        self._token = self._trio.lowlevel.current_trio_token()
        self._watching = self._trio.CancelScope()
        self.waiter = _TrioWaiter
        # Have trio defer Ctrl-C during set_result, or a task could be left asleep for ever.
        _TrioWaiter.set_result = self._trio.lowlevel.enable_ki_protection(_set_trio_result)  # type: ignore[method-assign]

    def current_task(self) -> object:
        lowlevel = self._trio.lowlevel
        try:
            if lowlevel.current_trio_token() is self._token and not self._forked:
                return lowlevel.current_task()
        except RuntimeError:
            pass
        raise self._misuse()

    def checkpoint(self) -> Generator[Any, Any, None]:
        yield from self._trio.lowlevel.checkpoint().__await__()

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        async def read() -> None:
            with self._watching:
                while not self._watching.cancel_called:
                    await self._trio.lowlevel.wait_readable(fd)
                    callback()

        self._trio.lowlevel.spawn_system_task(read, name="asyncuda")

    def unwatch(self, fd: int) -> None:
        try:
            self.current_task()
        except RuntimeError:  # From outside, between two steps of a test.
            with suppress(self._trio.RunFinishedError):
                self._token.run_sync_soon(self._watching.cancel)
        else:
            self._watching.cancel()
            self._trio.lowlevel.notify_closing(fd)


class LateLoop(Loop):
    """For a device that is opened before any loop is running, as a test's is.

    It joins the first loop that uses it, and moves on to any later loop of that same thread.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loop: Loop | None = None
        self._thread: threading.Thread | None = None
        self._watched: tuple[int, Callable[[], None]] | None = None

    def current_task(self) -> object:
        if self._loop is None or not self._loop.is_current():
            self._join_running_loop()
        assert self._loop is not None
        return self._loop.current_task()

    def is_current(self) -> bool:
        self.check_not_forked()
        return self._loop is not None and super().is_current()  # Asking must not pick its thread.

    def _join_running_loop(self) -> None:
        if self._thread not in (None, threading.current_thread()):
            raise self._misuse()
        try:
            loop = running_loop()
        except RuntimeError:
            raise RuntimeError(
                "This device needs an event loop, and none is running. Make the test or fixture "
                "async, or in a plain one ask for the asyncuda_device fixture and write "
                "`with asyncuda.open_blocking(asyncuda_device) as gpu`."
            ) from None
        if self._watched is not None:
            if self._loop is not None:
                self._loop.unwatch(self._watched[0])
            loop.watch(*self._watched)
        self._loop, self._thread, self.waiter = loop, threading.current_thread(), loop.waiter

    def checkpoint(self) -> Generator[Any, Any, None]:
        return (self._loop or running_loop()).checkpoint()

    def watch(self, fd: int, callback: Callable[[], None]) -> None:
        self._watched = fd, callback

    def unwatch(self, fd: int) -> None:
        self._watched = None
        if self._loop is not None:
            self._loop.unwatch(fd)


def running_loop() -> Loop:
    # Trio first: in guest mode, it runs on top of an asyncio loop.
    if "trio" in sys.modules:
        try:
            sys.modules["trio"].lowlevel.current_task()
        except RuntimeError:
            pass
        else:
            return _TrioLoop()
    return AsyncioLoop(asyncio.get_running_loop())


@functools.cache
def load_anyio(library: str) -> None:
    """For a thread. anyio imports its parts on first use, which would stall the loop."""
    # The program's own kind of loop, such as Qt's, may work only on the main thread. And a context
    # that this thread inherited would say that a loop is running here already.
    options = {"loop_factory": asyncio.SelectorEventLoop} if library == "asyncio" else None
    run = functools.partial(anyio.run, anyio.sleep, 0, backend=library, backend_options=options)
    contextvars.Context().run(run)


_loops: weakref.WeakSet[Loop] = weakref.WeakSet()


def _mark_forked() -> None:
    for loop in _loops:
        loop._forked = True


os.register_at_fork(after_in_child=_mark_forked)
