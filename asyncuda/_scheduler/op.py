"""The awaitable that every copy and launch returns."""

import asyncio
from collections.abc import Callable, Coroutine, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from .._loop.backends import Loop, Waiter, wake
from .._loop.wakeups import Wakeups
from .block import Access
from .dependencies import Lane
from .failure import Failure
from .spin_wait import SpinWait

_T_co = TypeVar("_T_co", covariant=True)

# What cancelling means for an operation.
INTERNAL = 0  # Nothing: other operations rely on it.
DEVICE_ONLY = 1  # Withdraw it if possible. Its waiter leaves at once.
KERNEL = 2  # The same.
BORROWING = 3  # It uses the caller's memory, so its last waiter stays until it is over.
RUNNING = 4  # It calls the user's function, so its last waiter stays until that returns.
KINDS = 5

OnDone = Callable[[Failure | None], None]


class Job(Protocol):
    """What an operation does in its turn: a call of the user's function, or a graph's launch."""

    has_returned: bool
    is_queued: bool  # Its work is on a stream, and the next turn's will follow it there.
    error: Exception | None
    on_return: Callable[[], None] | None  # Called on the thread that had the turn.

    def note_wait(self) -> None:
        """Someone has begun to wait for the operation."""


class Hooks(NamedTuple):
    """What else happens when an operation ends. Most have none of these."""

    on_done: OnDone | None = None  # The pools' bookkeeping. After Ctrl-C it may be called again.
    release: Callable[[], None] | None = None  # Called once the operation holds nothing else.
    make: Callable[[], Any] | None = None  # Gives the result, when that is first wanted.
    job: Job | None = None
    waits_for: "Sequence[Op[Any]]" = ()  # It fails with the very error of one of these.


NO_HOOKS = Hooks()


class _Owner(Protocol):
    loop: Loop
    spin_wait: SpinWait
    wakeups: Wakeups

    def withdraw(self, id: int) -> None: ...
    def refresh(self) -> None: ...


class Op(Coroutine[Any, Any, _T_co]):
    """An operation that has already been started. Await it any number of times, from any task.

    Cancelling its last waiter cancels it. A waiter on a copy then stays until the copy has let go
    of the caller's memory; a waiter on a kernel leaves at once, and one on a run when its function
    has returned.
    """

    __slots__ = (
        "__weakref__",
        "_accesses",
        "_done",
        "_failure",
        "_hooks",
        "_id",
        "_keep",
        "_kind",
        "_lane",
        "_name",
        "_owner",
        "_result",
        "_runs",
        "_waiters",
    )

    def __init__(
        self,
        owner: _Owner,
        id: int,
        name: str,
        kind: int,
        lane: Lane,
        accesses: Sequence[Access],
        result: _T_co,
        keep: object,
        hooks: Hooks,
    ) -> None:
        self._owner = owner
        self._id = id
        self._name = name
        self._kind = kind
        self._lane = lane
        self._accesses = accesses
        self._result: Any = result
        self._hooks = hooks
        self._keep = keep
        self._done = False
        self._failure: Failure | None = None
        self._waiters: dict[Waiter, None] = {}  # Not a list, from which leaving would be slow.
        self._runs: dict[object, Generator[Any, Any, _T_co]] | None = None

    def done(self) -> bool:
        """Whether it is over, in any way. If so, the caller's memory is its own again."""
        if not self._done:
            self._owner.refresh()
        return self._done

    def result(self) -> _T_co:
        """The result, or the error, of an operation that is done."""
        if not self.done():
            raise asyncio.InvalidStateError(f"{self._name} is not done yet; await it first.")
        return self._deliver()

    def cancel(self) -> bool:
        """Withdraw what has not been issued. Return False if it was already done.

        Await it to learn when it is over: that raises `AbortedError` if it was withdrawn, and
        returns the result if it was too far along.
        """
        if self.done():
            return False
        if self._kind != INTERNAL:
            self._owner.withdraw(self._id)
        return True

    def __await__(self) -> Generator[Any, Any, _T_co]:
        loop = self._owner.loop
        if self._done:
            yield from loop.checkpoint()
        else:
            loop.current_task()
            if self._hooks is not NO_HOOKS and self._hooks.job is not None:
                self._hooks.job.note_wait()
            waiter = loop.waiter()
            try:
                self._waiters[waiter] = None
                if self._done:  # A finalizer has just called the device, which saw it end.
                    wake(waiter)
                if self._owner.spin_wait.can_spin:
                    yield from self._owner.spin_wait.spin(waiter)
                yield from waiter.__await__()
            except GeneratorExit:
                raise
            except BaseException:
                self._waiters.pop(waiter, None)
                if not (self._done or self._waiters):
                    yield from self._leave()
                raise
            if not (self._done or self.done()):  # It was woken for a waiter that is leaving.
                return (yield from self.__await__())
        return self._deliver()

    def _deliver(self) -> _T_co:
        if self._failure is not None:
            raise self._failure.error()
        if self._lane.awaited < self._id:
            self._lane.awaited = self._id
        if self._hooks is not NO_HOOKS and self._hooks.make is not None:
            self._result, self._hooks = self._hooks.make(), NO_HOOKS
        result: _T_co = self._result
        return result

    def _leave(self) -> Generator[Any, Any, None]:
        job = self._hooks.job if self._kind == RUNNING else None
        if self._waiters or not self.cancel() or self._kind not in (BORROWING, RUNNING):
            return
        if job is not None:
            job.on_return = partial(self._owner.wakeups.post, self._wake)

        def is_over() -> bool:
            return self._done or (job is not None and job.has_returned)

        yield from self._owner.loop.wait_despite_cancellation(self._waiters, is_over).__await__()

    def _settle(self, result: Any, failure: Failure | None = None) -> None:
        """End one that the engine does not know of, such as a batcher's request."""
        if not self._done:
            self._result, self._failure, self._done = result, failure, True
            self._owner.spin_wait.has_woken = True
            self._wake()

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    def _let_go(self) -> None:
        """Drop all that the result does not need."""
        hooks = self._hooks
        if self._failure is not None:
            self._result = None
        is_wanted = hooks.make is not None and self._failure is None
        self._hooks = Hooks(None, None, hooks.make) if is_wanted else NO_HOOKS
        if hooks.release is not None:
            hooks.release()

    def __repr__(self) -> str:
        state = "failed" if self._failure else "done" if self._done else "pending"
        return f"<asyncuda.Op {self._name} {state}>"

    # create_task and start_soon accept only coroutines. Each task drives a wait of its own.

    def send(self, value: Any, /) -> Any:
        return self._drive(self.__await__, lambda run: run.send(value))

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> Any:
        def leave_unstarted() -> Generator[Any, Any, _T_co]:
            yield from self._leave()
            raise error

        started = self._owner.loop.current_task() in (self._runs or ())
        return self._drive(
            leave_unstarted, lambda run: run.throw(error) if started else run.send(None)
        )

    def close(self) -> None:
        """Does nothing: the operation is already under way."""

    def _drive(
        self,
        begin: Callable[[], Generator[Any, Any, _T_co]],
        step: Callable[[Generator[Any, Any, _T_co]], Any],
    ) -> Any:
        task = self._owner.loop.current_task()
        if self._runs is None:
            self._runs = {}
        run = self._runs.pop(task, None) or begin()
        yielded = step(run)
        self._runs[task] = run
        return yielded


def settle_all(ops: Sequence[Op[Any]], results: list[Any]) -> None:
    """What `_settle` does, for a whole batch. A call for each would cost as much as the rest."""
    ops[0]._owner.spin_wait.has_woken = True
    for op, result in zip(ops, results, strict=True):
        if not op._done:
            op._result, op._done = result, True
            for waiter in op._waiters:
                if not waiter.done():
                    waiter.set_result(None)
            op._waiters.clear()
