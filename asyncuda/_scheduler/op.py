"""The awaitable that every copy and launch returns."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Generator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from .._loop.backends import Loop, Waiter, wake
from .._loop.wakeups import Wakeups
from .block import Access
from .failure import Failure
from .lane import Lane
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

    nbytes: int  # What it downloads itself, which a trace cannot tell from the steps.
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
    waits_for: "Sequence[Operation[Any]]" = ()  # It fails with the very error of one of these.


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

    __slots__ = ()

    @abstractmethod
    def done(self) -> bool:
        """Whether it is over, in any way. If so, the caller's memory is its own again."""

    @abstractmethod
    def result(self) -> _T_co:
        """The result, or the error, of an operation that is done."""

    @abstractmethod
    def cancel(self) -> bool:
        """Withdraw what has not been issued. Return False if it was already done.

        Await it to learn when it is over: that raises `AbortedError` if it was withdrawn, and
        returns the result if it was too far along.
        """


class Operation(Op[_T_co]):
    """An `Op` as the package's own code sees it. `owner` is the scheduler, or a batcher."""

    __slots__ = (
        "__weakref__",
        "_result",
        "_runs",
        "accesses",
        "failure",
        "hooks",
        "id",
        "is_done",
        "keep",
        "kind",
        "lane",
        "name",
        "owner",
        "waiters",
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
        self.owner = owner
        self.id = id
        self.name = name
        self.kind = kind
        self.lane = lane
        self.accesses = accesses
        self._result: Any = result
        self.hooks = hooks
        self.keep = keep
        self.is_done = False
        self.failure: Failure | None = None
        self.waiters: dict[Waiter, None] = {}  # Not a list, from which leaving would be slow.
        self._runs: dict[object, Generator[Any, Any, _T_co]] | None = None

    def done(self) -> bool:
        if not self.is_done:
            self.owner.refresh()
        return self.is_done

    def result(self) -> _T_co:
        if not self.done():
            raise asyncio.InvalidStateError(f"{self.name} is not done yet; await it first.")
        return self.deliver()

    def cancel(self) -> bool:
        if self.done():
            return False
        if self.kind != INTERNAL:
            self.owner.withdraw(self.id)
        return True

    def __await__(self) -> Generator[Any, Any, _T_co]:
        loop = self.owner.loop
        if self.is_done:
            yield from loop.checkpoint()
        else:
            loop.current_task()
            if self.hooks is not NO_HOOKS and self.hooks.job is not None:
                self.hooks.job.note_wait()
            waiter = loop.waiter()
            try:
                self.waiters[waiter] = None
                if self.is_done:  # A finalizer has just called the device, which saw it end.
                    wake(waiter)
                if self.owner.spin_wait.can_spin:
                    yield from self.owner.spin_wait.spin(waiter)
                yield from waiter.__await__()
            except GeneratorExit:
                raise
            except BaseException:
                self.waiters.pop(waiter, None)
                if not (self.is_done or self.waiters):
                    yield from self._leave()
                raise
            if not (self.is_done or self.done()):  # It was woken for a waiter that is leaving.
                return (yield from self.__await__())
        return self.deliver()

    def deliver(self) -> _T_co:
        if self.failure is not None:
            raise self.failure.error()
        if self.lane.awaited < self.id:
            self.lane.awaited = self.id
        if self.hooks is not NO_HOOKS and self.hooks.make is not None:
            self._result, self.hooks = self.hooks.make(), NO_HOOKS
        result: _T_co = self._result
        return result

    def _leave(self) -> Generator[Any, Any, None]:
        job = self.hooks.job if self.kind == RUNNING else None
        if self.waiters or not self.cancel() or self.kind not in (BORROWING, RUNNING):
            return
        if job is not None:
            job.on_return = partial(self.owner.wakeups.post, self.wake)

        def is_over() -> bool:
            return self.is_done or (job is not None and job.has_returned)

        yield from self.owner.loop.wait_despite_cancellation(self.waiters, is_over).__await__()

    def settle(self, result: Any, failure: Failure | None = None) -> None:
        """End one that the engine does not know of, such as a batcher's request."""
        if not self.is_done:
            self._result, self.failure, self.is_done = result, failure, True
            self.owner.spin_wait.has_woken = True
            self.wake()

    def wake(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)
        self.waiters.clear()

    def let_go(self) -> None:
        """Drop all that the result does not need."""
        hooks = self.hooks
        if self.failure is not None:
            self._result = None
        is_wanted = hooks.make is not None and self.failure is None
        self.hooks = Hooks(None, None, hooks.make) if is_wanted else NO_HOOKS
        if hooks.release is not None:
            hooks.release()

    def __repr__(self) -> str:
        state = "failed" if self.failure else "done" if self.is_done else "pending"
        return f"<asyncuda.Op {self.name} {state}>"

    # create_task and start_soon accept only coroutines. Each task drives a wait of its own.

    def send(self, value: Any, /) -> Any:
        return self._drive(self.__await__, lambda run: run.send(value))

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> Any:
        def leave_unstarted() -> Generator[Any, Any, _T_co]:
            yield from self._leave()
            raise error

        started = self.owner.loop.current_task() in (self._runs or ())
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
        task = self.owner.loop.current_task()
        if self._runs is None:
            self._runs = {}
        run = self._runs.pop(task, None) or begin()
        yielded = step(run)
        self._runs[task] = run
        return yielded


def settle_all(ops: Sequence[Operation[Any]], results: list[Any]) -> None:
    """What `settle` does, for a whole batch. A call for each would cost as much as the rest."""
    ops[0].owner.spin_wait.has_woken = True
    for op, result in zip(ops, results, strict=True):
        if not op.is_done:
            op._result, op.is_done = result, True
            for waiter in op.waiters:
                if not waiter.done():
                    waiter.set_result(None)
            op.waiters.clear()
