"""The future that stands for an operation."""

import asyncio
import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures._base import FINISHED
from functools import partial
from typing import Any, NoReturn, Self, TypeVar, cast

from .._engine import Engine
from .._loop.shared import Bell, SharedLoop, ring, this_thread
from .._scheduler.op import BORROWING, RUNNING, Op, Operation
from .._scheduler.scheduler import Scheduler
from .callbacks import Callbacks
from .waiting import check_may_wait, wait_until

_T = TypeVar("_T")
_SHARED_FOR = 0.02  # Seconds after a change of caller, for which others are taken to be about.


class Futures:
    """Starts a device's operations from any thread, and finishes their futures."""

    def __init__(self, loop: SharedLoop, scheduler: Scheduler, engine: Engine | None) -> None:
        """With the engine, a waiter spins for a completion that is near."""
        self.loop = loop
        self.callbacks = Callbacks()
        self.ended: deque[Future[Any]] = deque()  # Their operations are over, and they are not.
        self.waiting: set[object] = set()  # A token for each wait.
        self._scheduler = scheduler
        self._engine = engine
        self._caller, self._shared_until = threading.get_ident(), 0.0
        # Each completion wakes the loop, even if a caller takes it first.
        scheduler.wakeups.listeners.append(self._finish_ended)
        scheduler.wakeups.on_close += self._finish_ended, self.callbacks.stop

    def start(self, call: Callable[[], Op[_T]]) -> "Future[_T]":
        if self._caller != (caller := threading.get_ident()):
            self._caller, self._shared_until = caller, time.monotonic() + _SHARED_FOR
        return self.loop.in_turn(lambda: Future(cast("Operation[_T]", call()), self))

    def spin(self, op: Operation[Any], deadline: float | None) -> None:
        """Look for the completion here. Through the loop, two threads would have to wake."""
        scheduler, engine = self._scheduler, self._engine
        while engine and not (op.is_done or scheduler.in_flight[RUNNING]):  # A run needs the GIL.
            if time.monotonic() < self._shared_until or len(self.waiting) > 1:
                return self.loop.in_turn(partial(self._linger, engine, op))
            if not engine.stay_awake(True) or (
                deadline is not None and time.monotonic() > deadline
            ):
                return
            self.loop.in_turn(scheduler.reap)

    def _linger(self, engine: Engine, op: Operation[Any]) -> None:
        """Among other callers, it keeps the GIL and the turn, which are slow to change hands."""
        while not op.is_done and engine.linger():
            self._scheduler.reap()

    def _finish_ended(self) -> None:
        while self.ended:
            self.ended.popleft()._finish()


class _OnEnd:
    """Stands among an operation's waiters. It is woken before the operation has let go."""

    __slots__ = ("_future",)

    def __init__(self, future: "Future[Any]") -> None:
        self._future = future

    def done(self) -> bool:
        return False

    def set_result(self, result: None, /) -> None:
        self._future._futures.ended.append(self._future)

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("Only a thread waits on this.")


class Future(concurrent.futures.Future[_T]):
    """An operation that has already been started. It is done once your memory is your own again.

    A timeout or Ctrl-C in its last waiter cancels it, as cancelling an `await` does.
    """

    def __init__(self, op: Operation[_T], futures: Futures) -> None:
        super().__init__()
        self._op = op
        self._futures = futures
        # A Condition is entered through Python code, in which Ctrl-C could leave it locked.
        self._lock = self._condition._lock  # type: ignore[attr-defined]
        self._making = threading.RLock()
        self._bells: set[Bell] = set()
        self._waits: set[object] = set()
        self._callbacks: list[Callable[[Any], object]] = []
        if op.is_done:
            self._state = FINISHED
        else:
            op.waiters[_OnEnd(self)] = None
            if op.is_done:  # A finalizer has just called the device, which saw it end.
                self._state = FINISHED

    def done(self) -> bool:
        """Whether it is over, in any way."""
        return self._state == FINISHED

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Withdraw what has not been issued, without waiting. Return False if it was already done.

        `result()` then raises `AbortedError`, or gives the result if it was too far along.
        """
        return self._futures.loop.in_turn(self._op.cancel)

    def cancelled(self) -> bool:
        """Never true, since a withdrawn operation fails with `AbortedError`."""
        return False

    def result(self, timeout: float | None = None) -> _T:
        """Wait for it. This counts as awaiting it, and applies `convert` on this thread."""
        self._wait(timeout)
        with self._making:
            return self._op.deliver()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for it, and return what `result()` would raise."""
        self._wait(timeout)
        failure = self._op.failure
        # concurrent.futures.wait() asks while it holds locks that the loop may be waiting for.
        # It shows the error to no one.
        if self._lock._is_owned():
            return None if failure is None else failure.peek()
        if failure is not None:
            return failure.error()
        try:
            self.result()
        except Exception as error:
            return error
        return None

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Call `fn(future)` on the device's thread for callbacks, or here if it is done already."""
        with self._lock:
            if not self.done():
                self._futures.callbacks.start()
                return self._callbacks.append(fn)
        super().add_done_callback(fn)  # type: ignore[arg-type]

    def set_result(self, result: object) -> NoReturn:
        raise concurrent.futures.InvalidStateError("Only its device finishes this future.")

    def set_exception(self, exception: object) -> NoReturn:
        self.set_result(None)

    def _get_snapshot(self) -> tuple[bool, bool, _T | None, BaseException | None]:
        """How newer versions of `asyncio.wrap_future` read the outcome."""
        if not self.done():
            return False, False, None, None
        error = self.exception()
        return True, False, self.result() if error is None else None, error

    def _wait(self, timeout: float | None) -> None:
        futures, op, token = self._futures, self._op, object()
        loop = futures.loop
        loop.check_not_forked()
        if self._state == FINISHED and not this_thread.task.is_cancelled:
            return
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self.done():
            check_may_wait(loop, op.name)
        try:
            self._waits.add(token)
            futures.waiting.add(token)
            if this_thread.task.is_cancelled:
                raise asyncio.CancelledError
            if (job := op.hooks.job) is not None:
                job.note_wait()
            futures.spin(op, deadline)
            if op.is_done or (timeout is not None and timeout <= 0):
                loop.in_turn(self._finish_if_unwatched)
            if not (self.done() or wait_until(loop, self._bells, self.done, deadline)):
                raise TimeoutError(f"{op.name} was not done within {timeout} s.")
            self._waits.discard(token)
            futures.waiting.discard(token)
        except BaseException:
            self._waits.discard(token)
            futures.waiting.discard(token)
            if not (self._waits or self.done()):
                self._leave()
            raise

    def _leave(self) -> None:
        """Cancel it, and stay for as long as it uses the caller's memory or function."""
        op, loop = self._op, self._futures.loop
        job = op.hooks.job if op.kind == RUNNING else None
        if job is not None:
            job.on_return = partial(ring, self._bells)

        def is_over() -> bool:
            return self.done() or (job is not None and job.has_returned)

        while True:
            try:
                self.cancel()
                if op.kind in (BORROWING, RUNNING):
                    wait_until(loop, self._bells, is_over, is_cancellable=False)
                return
            except KeyboardInterrupt:
                if op.kind == RUNNING:  # A copy ends with its chunk, but a function may never.
                    raise

    def _finish_if_unwatched(self) -> None:
        """Those who watch it are told by the loop, where Ctrl-C cannot come in between."""
        self._op.owner.refresh()
        if self._op.is_done:
            with self._lock:
                if not (self._waiters or self._callbacks):
                    self._state = FINISHED

    def _finish(self) -> None:
        with self._lock:
            if self._state != FINISHED:
                self._state = FINISHED
                for waiter in self._waiters:
                    (waiter.add_exception if self._op.failure else waiter.add_result)(self)
            callbacks, self._callbacks = self._callbacks, []
        ring(self._bells)
        for callback in callbacks:
            self._futures.callbacks.submit(partial(callback, self))

    def __repr__(self) -> str:
        state = "pending" if not self.done() else "failed" if self._op.failure else "done"
        return f"<asyncuda future of {self._op.name} {state}>"
