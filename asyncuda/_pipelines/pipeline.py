"""`map` and `prefetch`: a few items in flight at once, each in a task, with results in order."""

import inspect
import itertools
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import anyio
from anyio.abc import TaskGroup

from .._cuda.backend import Backend
from .._errors import AbortedError, ChangedError, OutOfMemoryError
from .._loop.backends import Waiter, wake
from .._scheduler.failure import Failure
from .._scheduler.memory_usage import MemoryUsage, Request
from .._scheduler.op import Operation
from .._scheduler.scheduler import Scheduler
from .._util import brief, whole_number
from .refills import Sample
from .sources import END, Source, open_source

PREFETCH_DEPTH = 2
_GRACE = 0.02  # Seconds that prefetch holds a result back, so that a next upload is under way.
_RECHECK = 0.02  # Seconds between looks at an item that waits for memory.
_MOST_WATCHED = 16  # Items whose memory a new one is compared with, as for a ring of buffers.
_MOST_AT_ONCE = 64  # Tasks that are started or cancelled before others get a turn.


class _Item:
    def __init__(self, number: int, usage: MemoryUsage) -> None:
        self.number = number
        self.usage = usage
        self.scope = anyio.CancelScope()
        self.inner: set[Pipeline] = set()  # The pipelines that it is running.
        self.inputs: list[MemoryUsage] = []  # Of the items of other pipelines that it was fed.
        self.parts: list[Any] = []  # Its containers and host arrays that may still be in use.
        self.state: Any = None  # The source's, as of this item.
        self.done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def waits_for(self) -> Request | None:
        """Memory that it asked for itself, or that holds up a pipeline which it waits for."""
        own = (request for request in self.usage.requests if request.owner is self.usage)
        inner = (line._stuck_on() for line in self.inner if line._taking)
        return next(filter(None, itertools.chain(own, inner)), None)


_current_item = ContextVar[weakref.ref[_Item] | None]("asyncuda.item", default=None)


class Pipeline:
    def __init__(
        self,
        scheduler: Scheduler,
        fn: Callable[[Any], Any],
        source: Source,
        depth: int,
        name: str,
        uploads: bool,
    ) -> None:
        self.closing_error: Exception | None = None
        self.source = source
        self.state: Any = None  # The source's, as of the last item that was delivered.
        self.is_over = False  # Its end, or an error, has been delivered, or its block was left.
        self._scheduler, self.wakeups = scheduler, scheduler.wakeups
        self._fn = partial(_upload, fn, source) if uploads else fn
        self._uploads = uploads
        self._asked = 0  # How many items have been asked for.
        self.name = name
        self._label = getattr(fn, "__name__", name)
        self._eager = uploads
        self._depth = depth
        self._items: deque[_Item] = deque()  # Pulled, and not yet delivered.
        self._latest = deque[_Item](maxlen=min(depth, _MOST_WATCHED))
        self._delivered: list[MemoryUsage] = []  # The consumer's loop variable still holds it.
        self._pulled, self._allowed = 0, depth
        self._ended = self._taking = False
        self._waiters: list[Waiter] = []
        self._unstarted = 0
        self.upstream: Pipeline | None = None  # Its source, if that is another pipeline.
        self._unwanted: deque[_Item] = deque()  # Given up, and not yet cancelled.
        self._being_read: _Item | None = None

    def adapt(self, wrap: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> None:
        """Wrap `fn` for a consumer on another thread. The loop runs on, so nothing is held back."""
        self._fn, self._eager = wrap(self._fn), False

    @contextmanager
    def running(self, tasks: TaskGroup) -> Iterator[None]:
        self._tasks, self._feeding, outer = tasks, anyio.CancelScope(), _current_item.get()
        siblings = set() if outer is None or (item := outer()) is None else item.inner
        siblings.add(self)
        self._scheduler.on_stop.append(self._on_stop)
        tasks.start_soon(self._feed, self.source, name="asyncuda pipeline")
        try:
            yield
        finally:
            self.is_over = True
            siblings.discard(self)
            self._scheduler.on_stop.remove(self._on_stop)
            self._stop(after=-1)
            self._latest.clear()
            self.notify()

    async def _feed(self, source: Source) -> None:
        outer_usage = self._scheduler.usage.get()
        label = self._label
        try:
            with self._feeding:
                for number in itertools.count():
                    await self._until(self._may_read)
                    if self._ended:
                        return
                    item = _Item(number, MemoryUsage(weakref.ref(self), outer_usage))
                    holder = [await self._read(source, item)]
                    if holder[0] is END or self._ended:  # It may have ended as the read did.
                        return
                    item.inputs = self.upstream._delivered if self.upstream else []
                    self._items.append(item)
                    self._pulled += 1
                    self._unstarted += 1
                    self._tasks.start_soon(self._work, item, holder, name=f"{label} {number}")
                    if source.may_wait and self._uploads:
                        await self._until(lambda: not self._unstarted)
                    elif self._unstarted >= _MOST_AT_ONCE:
                        await anyio.lowlevel.checkpoint()
        finally:
            self._ended = True
            self.notify()
            with anyio.CancelScope(shield=True):
                try:
                    await source.close()
                except Exception as error:
                    self.closing_error = error
                    raise

    def _may_read(self) -> bool:
        first = self.source.first_on_demand
        is_ahead = first is not None and self._pulled >= max(first, self._asked)
        return self._ended or (self._pulled < self._allowed and not is_ahead)

    async def _read(self, source: Source, item: _Item) -> Any:
        self._being_read = item
        self.notify()
        try:
            if source.may_wait and self._scheduler.stop_reason is not None:
                raise self._scheduler.stop_reason.error()
            if self._uploads and source.may_wait and not source.waits_for_uploads:
                await self._until(lambda: not self._items or self._items[-1].done)
            before = [(each, Sample(part)) for each in self._latest for part in each.parts]
            value = await source.read()
            item.state = source.state
            if source.may_wait:
                item.parts = source.parts_of(value)
                self._latest.append(item)
                self._check_not_refilled(before, item)
            return value
        except anyio.get_cancelled_exc_class():
            self._fail_source(item, AbortedError(f"{self.name}: the source was cancelled."))
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self._fail_source(item, error)
        finally:
            self._being_read = None
        return END

    def _check_not_refilled(self, before: list[tuple[_Item, Sample]], new: _Item) -> None:
        for old, sample in before:
            if sample.was_refilled_for(new.parts):
                error = ChangedError(
                    f"{self.name}: the source refilled the memory of item {old.number} while that "
                    "was in use. Have it yield a copy. gpu.prefetch() waits, but only for what it "
                    "uploads."
                )
                if old not in self._items:
                    raise error
                return self._fail(old, error)

    def _on_stop(self, failure: Failure) -> None:
        """The device is closed or lost, so a read that is under way might never be answered."""
        self._scheduler.loop.on_own_thread(partial(self._end_read, failure))

    def _end_read(self, failure: Failure) -> None:
        if self._being_read is not None and not self._ended:
            self._fail_source(self._being_read, failure.error())
            self._stop(after=self._being_read.number)
            self.notify()

    def _fail_source(self, item: _Item, error: BaseException) -> None:
        if not self._ended:
            item.error, item.done = error, True
            self._items.append(item)

    async def _work(self, item: _Item, holder: list[Any]) -> None:
        """The input comes in a list that we empty, so that this frame does not keep it alive."""
        self._scheduler.usage.set(item.usage)
        _current_item.set(weakref.ref(item))
        self._unstarted -= 1
        self.notify()
        try:
            with item.scope:
                item.result = self._fn(holder.pop())
                if not inspect.isawaitable(item.result):
                    raise TypeError(
                        f"{self.name}: fn must be async, or return an awaitable, but it "
                        f"returned {type(item.result).__name__}."
                    )
                item.result = await item.result
        except StopAsyncIteration as error:  # Raised as itself, it would end the results quietly.
            failure = RuntimeError(f"{self.name}: fn raised StopAsyncIteration.")
            failure.__cause__ = error
            self._fail(item, failure)
        except Exception as error:
            self._fail(item, error)
        except anyio.get_cancelled_exc_class():
            # Not raised again: the task group would take it for its own, and end the user's block.
            self._fail(item, AbortedError(f"{self.name}: item {item.number} was cancelled."))
        finally:
            item.done, item.parts = True, item.parts if self._uploads else []
            self.notify()

    def _fail(self, item: _Item, error: BaseException) -> None:
        """Fail this item and cancel the later ones. Earlier items are still delivered."""
        item.result, item.error = None, item.error or error
        self._stop(after=item.number)

    def _stop(self, after: int) -> None:
        self._ended = True
        self._feeding.cancel()
        while self._items and self._items[-1].number > after:
            self._unwanted.append(self._items.pop())
        if self._cancel_some():
            self._tasks.start_soon(self.cancel_unwanted)

    def _cancel_some(self) -> bool:
        """Return whether more are left."""
        for _ in range(min(len(self._unwanted), _MOST_AT_ONCE)):
            self._unwanted.popleft().scope.cancel()
        return bool(self._unwanted)

    async def cancel_unwanted(self) -> None:
        while self._cancel_some():
            await anyio.lowlevel.cancel_shielded_checkpoint()

    def __len__(self) -> int:
        return len(self.source.iterable)

    def __bool__(self) -> bool:
        return True

    def __aiter__(self) -> "Pipeline":
        self.check_not_over()
        return self

    def check_not_over(self) -> None:
        if self.is_over:
            raise RuntimeError(
                f"{self.name}: a block gives one pass over its source, and this one is over; "
                "enter a new block for each epoch, and keep the loop inside it."
            )

    async def __anext__(self) -> Any:
        await anyio.lowlevel.checkpoint()
        await self._until(lambda: not self._taking)
        self._taking = True
        try:
            return await self._take()
        finally:
            self._taking = False
            self.notify()

    async def _take(self) -> Any:
        """An item leaves the queue only after the last await, so cancelling this loses nothing."""
        if self.source.first_on_demand is not None:
            self._asked = self._pulled - len(self._items) + 1
            self.notify()
        await self._until(lambda: bool(self._items) or self._ended)
        if self._items:
            item = self._items[0]
            await self._wait_for(item)
            if item.error is not None:  # If all are being cancelled, that is what to raise.
                await anyio.lowlevel.checkpoint_if_cancelled()
            self._allowed = item.number + 1 + self._depth
            self.notify()
            if self._eager and item.error is None:
                await self._until_next_is_under_way()
        if not self._items:
            self.is_over = True
            raise StopAsyncIteration
        self.state = self._items.popleft().state
        self._delivered = [item.usage, *item.inputs]
        result, item.result = item.result, None
        if item.error is not None:
            self.is_over = True
            try:
                raise item.error
            finally:
                item.error = None  # Or its traceback would hold it in a cycle.
        return result

    async def _until_next_is_under_way(self) -> None:
        def is_settled() -> bool:
            is_fed = self._ended or self._being_read is not None or not self._may_read()
            return is_fed and not self._unstarted

        await self._until(is_settled)
        if len(self._items) == 1 and not self._ended:
            with anyio.move_on_after(_GRACE):
                await self._until(lambda: (len(self._items) > 1 or self._ended) and is_settled())

    async def _wait_for(self, item: _Item) -> None:
        was_stuck = False
        while True:
            await self._until(lambda: item.done or bool(item.usage.requests))
            with anyio.move_on_after(None if item.done else _RECHECK):
                await self._until(lambda: item.done)
            if item.done:
                return
            error = self._deadlock(item)
            if error is not None and was_stuck:  # Look twice: a waiter may have just woken.
                self._fail(item, error)
                item.scope.cancel()
            was_stuck = error is not None

    def _deadlock(self, oldest: _Item) -> OutOfMemoryError | None:
        """The error, if the oldest item waits for memory that is freed only after it is done."""
        request = self._stuck_on()
        if request is None:
            return None
        usages, line = set(self._delivered), self
        while True:
            usages.update(each for item in line._items for each in (item.usage, *item.inputs))
            if line.upstream is None:
                break
            line = line.upstream  # What it has read ahead is freed only when we take it.
            if not all(item.done or item.waits_for() for item in line._items):
                return None
        working = {op.lane.usage for op in self._scheduler.ops.values()}
        if any(usage and not usages.isdisjoint(usage.lineage()) for usage in working):
            return None
        request.go_first(request)  # It may be behind a later item, which asks for more.
        live = request.pool.live_bytes()
        held = sum(usage.held[request.pool] for usage in usages)
        if held + request.size <= request.pool.limit and held < live:
            return None
        return OutOfMemoryError(
            f"{self.name}: item {oldest.number} waits for {request.size:,} bytes, but the "
            f"pipeline's items hold {held:,} of the {request.pool.limit:,} allowed, and cannot let "
            f"go before it is done. Lower depth from {self._depth}, or raise the limit."
        )

    def _stuck_on(self) -> Request | None:
        """What the oldest item waits for, if every later one is done or waits for memory too."""
        if self._items and all(item.done or item.waits_for() for item in self._items):
            return self._items[0].waits_for()
        return None

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._waiters.append(self._scheduler.loop.waiter())
            await self._waiters[-1]

    def notify(self) -> None:
        for waiter in self._waiters:
            wake(waiter)
        self._waiters.clear()


class Relay:
    """An iterator that hands a pipeline's results to a thread."""

    line: Pipeline


def _upload(
    upload: Callable[[Any], Operation[Any]], source: Source, item: object
) -> Operation[Any]:
    """The source is not asked for its next item until this one has been read."""
    op = upload(item)
    source.upload = op if source.waits_for_uploads else None
    return op


def pipeline(
    scheduler: Scheduler,
    backend: Backend,
    fn: Any,
    source: object,
    depth: int,
    name: str,
    handle: object,
    *,
    uploads: bool = False,
) -> "PipelineBlock":
    scheduler.enter()
    if not callable(fn):
        raise TypeError(f"{name}: fn must be a function, not {brief(fn)}.")
    depth = whole_number(depth, f"{name}: depth", 1)
    line = Pipeline(
        scheduler, fn, open_source(source, scheduler, backend, name), depth, name, uploads
    )
    upstream = source.line if isinstance(source, Relay) else source
    if isinstance(upstream, Pipeline) and upstream._scheduler is scheduler:
        line.upstream = upstream
    return PipelineBlock(line, handle)


class PipelineBlock(AbstractAsyncContextManager[AsyncIterator[Any]]):
    """Says what to do when it is iterated without being entered."""

    def __init__(self, line: Pipeline, handle: object) -> None:
        self.line = line
        self._handle = handle  # Keeps the device open.
        self._running: AbstractAsyncContextManager[AsyncIterator[Any]] | None = None

    def __len__(self) -> int:
        return len(self.line)

    async def __aenter__(self) -> AsyncIterator[Any]:
        if self._running is not None:
            raise RuntimeError(f"This block was already entered; call {self.line.name} again.")
        self._running = _running(self.line)
        return await self._running.__aenter__()

    async def __aexit__(self, *error: Any) -> bool | None:
        assert self._running is not None
        return await self._running.__aexit__(*error)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            f"{self.line.name} runs tasks, which need a block to end with; write "
            f"`async with {self.line.name[:-1]}...) as results:` and iterate over results."
        )


@asynccontextmanager
async def _running(line: Pipeline) -> AsyncIterator[AsyncIterator[Any]]:
    try:
        async with anyio.create_task_group() as tasks:
            try:
                with line.running(tasks):
                    yield line
            finally:
                await line.cancel_unwanted()  # Or the task group would cancel all in one turn.
    except BaseExceptionGroup as group:
        # Besides the block's own error, there can only be one from closing the source.
        error = next(
            (each for each in group.exceptions if each is not line.closing_error),
            group.exceptions[0],
        )
        if len(group.exceptions) > 1:
            error.add_note(f"Closing the source also failed: {line.closing_error!r}")
    else:
        return
    raise error  # As itself, and outside the handler, so that the group is not its context.
