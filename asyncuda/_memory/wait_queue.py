"""Tasks that wait for room in a pool, served first come, first served."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from .._loop.backends import Waiter, wake
from .._scheduler.failure import Failure
from .._scheduler.memory_usage import Pool, Request
from .._scheduler.scheduler import Scheduler

_T = TypeVar("_T")


class WaitQueue:
    def __init__(
        self, scheduler: Scheduler, pool: Pool, limit_name: str, in_live_arrays: Callable[[], int]
    ) -> None:
        self.waiting: OrderedDict[Request, Waiter] = OrderedDict()
        self._scheduler = scheduler
        self._pool = pool
        self._limit_name = limit_name
        self._in_live_arrays = in_live_arrays
        self._has_warned = False
        scheduler.on_stop.append(self._wake_all)

    async def take(self, attempt: Callable[[], _T | None], size: int) -> _T:
        """Call `attempt` in turn, and again whenever memory returns, until it gives something."""
        request = Request(self._pool, size, self._scheduler.usage.get(), self._put_first)
        # Not `finally`, which Ctrl-C could cut short and so leave the request first in line.
        try:
            taken = await self._wait(request, attempt)
            self._leave(request)
        except BaseException:
            self._leave(request)
            raise
        return taken

    async def _wait(self, request: Request, attempt: Callable[[], _T | None]) -> _T:
        scheduler = self._scheduler
        scheduler.wakeups.listen_for_leases(request, True)
        while True:
            scheduler.enter()
            waiter = self.waiting[request] = scheduler.loop.waiter()
            if next(iter(self.waiting)) is request and (taken := attempt()) is not None:
                return taken
            if request.owner is None:
                self._warn_if_full(request.size)
            elif request not in request.owner.requests:
                request.owner.begin_waiting(request)
            await waiter

    def _warn_if_full(self, size: int) -> None:
        """Once only, since another task may drop an array. A pipeline finds its own deadlocks."""
        if not self._has_warned and (live := self._in_live_arrays()) + size > self._pool.limit:
            self._has_warned = True
            logging.getLogger("asyncuda").warning(
                f"A call waits for {size:,} bytes, since live arrays hold {live:,} of the "
                f"{self._pool.limit:,} that {self._limit_name} allows them. It goes on once enough "
                f"are dropped; if none will be, raise {self._limit_name}."
            )

    def _leave(self, request: Request) -> None:
        if request.owner is not None:
            request.owner.end_waiting(request)
        self._scheduler.wakeups.listen_for_leases(request, False)
        self.waiting.pop(request, None)
        self.wake_first()

    def wake_first(self) -> None:
        if self.waiting:
            wake(next(iter(self.waiting.values())))

    def _put_first(self, request: Request) -> None:
        self.waiting.move_to_end(request, last=False)
        self.wake_first()

    def _wake_all(self, _: Failure) -> None:
        for waiter in self.waiting.values():
            wake(waiter)
