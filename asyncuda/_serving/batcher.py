"""The Batcher that users hold: it takes requests, decides when a batch leaves, and answers them."""

import contextvars
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import add, itemgetter
from time import monotonic
from typing import Any
from weakref import ref

from .._errors import AbortedError, ChangedError, ClosedError, QueueFullError
from .._loop.backends import Waiter, wake
from .._loop.worker import Worker
from .._scheduler.failure import Failure
from .._scheduler.lane import Lane
from .._scheduler.op import DEVICE_ONLY, INTERNAL, NO_HOOKS, Op, Operation, settle_all
from .._scheduler.scheduler import Scheduler
from .batch_sizes import Shapes
from .batches import Model, Slot
from .samples import Parts
from .waiting import Request, Waiting

_GRACE = 3  # Turns of the loop, in which the callers who were just answered may call again.
_LEAD = 150e-6  # Seconds that it takes to send a batch, besides those for its bytes.
_BYTES_A_SECOND = 20e9
_op, _parts, _length, _time = map(itemgetter, range(4))  # Of a request.


@dataclass(frozen=True)
class BatcherStatistics:
    """`queued` and `running` are as of now, and the rest are totals."""

    requests: int = 0
    """Those that were accepted."""
    refused: int = 0
    """Those that got `QueueFullError`."""
    queued: int = 0
    running: int = 0
    batches: int = 0
    rows: int = 0
    padded_rows: int = 0
    """The rows that `fn` worked on, spare ones included."""
    tokens: int = 0
    padded_tokens: int = 0
    seconds_queued: float = 0.0
    """Summed over `rows`."""


@dataclass(eq=False, slots=True)
class _Batch:
    requests: list[Request]
    bucket: int
    slot: Slot
    shape: tuple[int, int]
    sent: float
    op: Operation[Any] | None = None
    split: Callable[[Sequence[int]], list[Any]] | None = None


class Batcher:
    """A function that `gpu.batcher(...)` serves. Call it with one sample, from any task."""

    def __init__(
        self,
        model: Model,
        shapes: Shapes,
        slots: list[Slot],
        max_wait: float,
        max_queue: int,
        context: contextvars.Context,
    ) -> None:
        self._model: Any = model
        self._scheduler = scheduler = model.services.scheduler
        self._name, self._read, self._context = model.name, model.samples.read, context
        self._shapes, self._lengths = shapes, shapes.lengths
        self._max_wait, self._max_queue = max_wait, max_queue
        self._refusal = (
            f"{self._name}: {max_queue:,} requests are waiting, which is max_queue; try again "
            "later, or raise it."
        )
        self._requests = _Requests(self)
        self._lane, self._slots = Lane(), slots
        self._waiting, self._running = Waiting(shapes), list[_Batch]()
        self._halves: deque[tuple[list[Request], int]] = deque()  # Of batches that have failed.
        self._behind: dict[int, Request] = {}  # By id, those that follow their task's other work.
        self._fewest_full = min(shapes.most_rows)
        self._last_id = self._refused = self._expected = self._grace = 0
        self._totals = [0, 0, 0, 0, 0, 0.0]
        self._durations: dict[tuple[int, int], float] = {}
        self._last_end, self._nearly_free = 0.0, (0.0, 0.0)
        self._timer = Worker("asyncuda-batcher") if max_wait else None
        self._is_sending = False
        self._closed: Failure | None = None
        self._closers: list[Waiter] = []
        self._link = link = _Link(self, scheduler, self._timer)
        self._lease = scheduler.wakeups.wakeup_fd.lease(link.end, scheduler.wakeups.calls, True)

    def __call__(self, sample: object, /) -> Op[Any]:
        """Queue one sample, which is copied now. Its answer is its own row of what `fn` returns.

        Cancelling drops it from the queue. With `max_queue` waiting, it raises `QueueFullError`.
        """
        earlier = self._scheduler.unfinished_lane()
        if self._closed is not None:
            raise self._closed.error()
        if self._waiting.count + len(self._behind) >= self._max_queue:
            self._refused += 1
            raise QueueFullError(self._refusal)
        parts, length = self._read(sample, self._name)
        self._link.busy = self
        self._last_id = id = self._last_id + 1
        op = Operation(
            self._requests, id, self._name, DEVICE_ONLY, self._lane, (), None, None, NO_HOOKS
        )
        if earlier is None:
            self._queue(op, parts, length)
        else:
            self._queue_behind(earlier, (op, parts, length, 0.0), sample)
        return op

    def _queue(self, op: Operation[Any], parts: Parts, length: int) -> None:
        waiting, now = self._waiting, monotonic()
        waiting.buckets[bisect_left(self._lengths, length)][op.id] = op, parts, length, now
        waiting.count += 1
        self._expected -= 1
        is_full = waiting.count >= self._fewest_full
        if self._slots and (
            is_full or (self._expected <= 0 and (not self._running or self._is_nearly_free(now)))
        ):
            self._send_due()

    def _queue_behind(self, lane: Lane, request: Request, sample: object) -> None:
        """It follows its task's unfinished work, which may also be filling the sample."""
        scheduler, op = self._scheduler, request[0]
        is_filled = lane.filler in scheduler.ops or lane.download in scheduler.ops

        def queue() -> None:
            if self._behind.pop(op.id, None):
                try:
                    self._queue(
                        op, *(self._read(sample, self._name) if is_filled else request[1:3])
                    )
                except (TypeError, ValueError) as error:
                    op.settle(None, Failure(error))
                self._note_change()

        self._behind[op.id] = request
        scheduler.follow(lane, (), kind=INTERNAL, on_done=lambda _: scheduler.wakeups.post(queue))

    def statistics(self) -> BatcherStatistics:
        """Any thread may call it."""
        others = sum(len(requests) for requests, _ in self._halves.copy()) + len(self._behind)
        running = sum(len(batch.requests) for batch in self._running.copy())
        totals: Any = self._totals.copy()
        return BatcherStatistics(
            self._last_id, self._refused, self._waiting.count + others, running, *totals
        )

    async def aclose(self) -> None:
        """Finish the requests that are queued, and free its graphs. If cancelled, withdraw them."""
        await self._close(withdraws=False)

    def __repr__(self) -> str:
        return f"<asyncuda.Batcher {self._name}>"

    def _is_nearly_free(self, now: float) -> bool:
        return self._nearly_free[0] <= now <= self._nearly_free[1]

    def _on_wakeup(self) -> None:
        if self._grace:
            self._grace -= 1
            if self._grace and self._expected > 0:
                self._scheduler.wakeups.wakeup_fd.signal()
            else:
                self._grace = self._expected = 0
        if self._waiting.count or self._halves:
            self._send_due()
        elif not self._behind:
            self._link.busy = None

    def _send_due(self) -> None:
        if self._is_sending:  # A finalizer has called the batcher.
            return
        try:
            self._is_sending = True
            while self._slots and (self._halves or (self._waiting.count and self._is_due())):
                taken = self._halves.popleft() if self._halves else self._waiting.take()
                self._context.run(self._send, *taken)
        finally:
            self._is_sending = False

    def _is_due(self) -> bool:
        if self._closed is not None or (
            self._waiting.count >= self._fewest_full and self._waiting.is_full()
        ):
            return True
        if self._expected > 0 or (self._running and not self._is_nearly_free(monotonic())):
            return False
        if self._timer is not None:
            left = self._waiting.oldest()[1][3] + self._max_wait - monotonic()
            if left > 0:
                self._timer.submit_later(left, self._scheduler.wakeups.wakeup_fd.signal)
                return False
        return True

    def _send(self, requests: list[Request], bucket: int) -> None:
        model, count, now = self._model, len(requests), monotonic()
        shape = (
            self._shapes.rows_for(count, bucket) if model.graphs else count,
            self._lengths[bucket],
        )
        batch = _Batch(requests, bucket, self._slots.pop(), shape, now)
        self._running.append(batch)
        samples = [*map(_parts, requests)]
        try:
            batch.op, batch.split = model.send(
                batch.slot, samples, shape, partial(self._end, batch), len(self._running) == 1
            )
        except BaseException as error:
            is_ordinary = isinstance(error, Exception)
            cause = error if isinstance(error, Exception) else AbortedError("It was interrupted.")
            self._end(batch, Failure(cause))
            if not is_ordinary:
                raise
        tokens, waited = sum(map(_length, requests)), count * now - sum(map(_time, requests))
        counts = 1, count, shape[0], tokens, shape[0] * shape[1], waited
        self._totals = [*map(add, self._totals, counts)]
        if len(self._running) == 1:
            self._expect_end(batch, now)

    def _expect_end(self, batch: _Batch, start: float) -> None:
        """Near the end of a long batch, the next is sent by whichever request then arrives."""
        duration = self._durations.get(batch.shape, 0)
        lead = _LEAD
        if duration > 3 * lead:
            parts, arrays = batch.requests[0][1], self._model.samples.arrays
            lead += batch.shape[0] * sum(len(parts[at]) for at in arrays) / _BYTES_A_SECOND
        self._nearly_free = (
            start + duration - lead,
            start + duration if duration > 3 * lead else 0,
        )

    def _end(self, batch: _Batch, failure: Failure | None = None) -> None:
        if batch not in self._running:
            return
        now, requests = monotonic(), batch.requests
        self._running.remove(batch)
        self._durations[batch.shape] = now - max(batch.sent, self._last_end)
        self._last_end = now
        failure = failure if batch.op is None else batch.op.failure
        if failure is None and batch.split is not None and self._model is not None:
            try:
                settle_all([*map(_op, requests)], batch.split([*map(_length, requests)]))
            except Exception as error:
                failure = Failure(error)
            self._expected, self._grace = len(requests), _GRACE
        if failure is not None:
            self._fail(batch, failure.error())
        batch.op = batch.split = None
        self._slots.append(batch.slot)
        if self._running and self._model is not None:
            self._expect_end(self._running[0], now)
        self._note_change()

    def _fail(self, batch: _Batch, error: Exception) -> None:
        """The halves of a batch are tried again, so that in the end only its culprits fail."""
        left = [request for request in batch.requests if not request[0].is_done]
        if len(batch.requests) > 1 and not isinstance(error, ChangedError):
            halves = left[: len(left) // 2], left[len(left) // 2 :]
            self._halves += [(half, batch.bucket) for half in halves if half]
        elif left:
            failure = Failure(error)
            if not any(request[0].waiters for request in left):  # One may be timing out just now.
                self._scheduler.errors.add(failure)
            for request in left:
                request[0].settle(None, failure)

    def _note_change(self) -> None:
        self._link.busy = self
        for waiter in self._closers:
            wake(waiter)
        self._scheduler.wakeups.wakeup_fd.signal()

    def _withdraw(self, id: int) -> None:
        """One that is on the GPU stays there, but its answer is dropped."""
        request = self._waiting.remove(id) or self._behind.pop(id, None)
        if request is None:
            groups = [each.requests for each in self._running] + [at[0] for at in self._halves]
            request = next(each for group in groups for each in group if each[0].id == id)
        request[0].settle(None, Failure(AbortedError(f"{self._name} was cancelled.")))
        self._note_change()

    def _stop(self, failure: Failure) -> None:
        """End every request with that, and refuse all later ones."""
        self._closed = self._closed if self._model is None else failure
        groups = [self._waiting.take_all(), *(requests for requests, _ in self._halves)]
        groups.append(list(self._behind.values()))
        self._halves.clear()
        self._behind.clear()
        for requests in (*groups, *(batch.requests for batch in self._running)):
            for request in requests:
                request[0].settle(None, failure)
        if self._timer is not None:
            self._timer.stop()
        self._note_change()

    async def _close(self, *, withdraws: bool) -> None:
        scheduler = self._scheduler
        scheduler.loop.current_task()
        closed = Failure(ClosedError(f"{self._name} is closed; enter another."))
        self._closed = self._closed or closed
        try:
            if withdraws:
                self._stop(Failure(AbortedError(f"{self._name} was left by an exception.")))
            self._note_change()
            while (
                self._waiting.count or self._halves or self._running or self._behind
            ) and not scheduler.stop_reason:
                self._closers.append(scheduler.loop.waiter())
                await self._closers[-1]
        finally:
            self._stop(Failure(AbortedError(f"{self._name} was closed before this was answered.")))
            if self._model is not None:
                self._model.samples.pinned_rows = None
            self._closed, self._model, self._slots = scheduler.stop_reason or closed, None, []
            self._link.end()


class _Link:
    """How the device reaches a batcher. It holds one only while that has requests waiting."""

    def __init__(self, batcher: Batcher, scheduler: Scheduler, timer: Worker | None) -> None:
        self.busy: Batcher | None = None
        self._batcher, self._scheduler, self._timer = ref(batcher), scheduler, timer
        scheduler.wakeups.listeners.append(self._on_wakeup)
        scheduler.on_stop.append(self._on_stop)

    def _on_wakeup(self) -> None:
        if batcher := self._batcher():
            batcher._on_wakeup()

    def _on_stop(self, failure: Failure) -> None:
        if batcher := self._batcher():
            batcher._stop(failure)

    def end(self) -> None:
        self.busy = None
        with suppress(ValueError):  # It has ended before, or the device has closed.
            self._scheduler.on_stop.remove(self._on_stop)
            self._scheduler.wakeups.listeners.remove(self._on_wakeup)
        if self._timer is not None:
            self._timer.stop()


class _Requests:
    """Owns the requests' `Op`s, as the scheduler does the others."""

    def __init__(self, batcher: Batcher) -> None:
        scheduler = batcher._scheduler
        self.loop, self.spin_wait = scheduler.loop, scheduler.spin_wait
        self.wakeups, self.refresh = scheduler.wakeups, scheduler.refresh
        self.withdraw = batcher._withdraw
