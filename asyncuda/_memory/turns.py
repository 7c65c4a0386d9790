"""Tasks that wait for room in a pool, served first come, first served."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from .._account import Pool, Request
from .._failure import Failure
from .._loop import Waiter, wake
from .._scheduler import Scheduler

_T = TypeVar("_T")


class Turns:
    def __init__(self, scheduler: Scheduler, pool: Pool) -> None:
        self.waiting: OrderedDict[object, Waiter] = OrderedDict()
        self._scheduler = scheduler
        self._pool = pool
        scheduler.on_refusal.append(self._wake_all)

    async def take(self, attempt: Callable[[], _T | None], size: int) -> _T:
        """Call `attempt` in turn, and again whenever memory returns, until it gives something."""
        scheduler, ticket = self._scheduler, object()
        account = scheduler.account.get()
        request = Request(self._pool, size, lambda: self._put_first(ticket))
        self.waiting[ticket] = scheduler.loop.waiter()
        scheduler.portal.listen_for_leases(+1)
        try:
            while True:
                scheduler.enter()
                if next(iter(self.waiting)) is ticket and (taken := attempt()) is not None:
                    return taken
                waiter = self.waiting[ticket] = scheduler.loop.waiter()
                if account is not None and request not in account.requests:
                    account.requests.append(request)
                    account.on_wait()
                await waiter
        finally:
            if account is not None and request in account.requests:
                account.requests.remove(request)
            scheduler.portal.listen_for_leases(-1)
            del self.waiting[ticket]
            self.wake_first()

    def wake_first(self) -> None:
        if self.waiting:
            wake(next(iter(self.waiting.values())))

    def _put_first(self, ticket: object) -> None:
        self.waiting.move_to_end(ticket, last=False)
        self.wake_first()

    def _wake_all(self, _: Failure) -> None:
        for waiter in self.waiting.values():
            wake(waiter)
