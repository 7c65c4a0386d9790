"""Tasks that wait for room in a pool, served first come, first served."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

from .._failure import Failure
from .._loop import Waiter, wake
from .._scheduler import Scheduler

_T = TypeVar("_T")


class Turns:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.waiting: OrderedDict[object, Waiter] = OrderedDict()
        scheduler.on_refusal.append(self._wake_all)

    async def take(self, attempt: Callable[[], _T | None]) -> _T:
        """Call `attempt` in turn, and again whenever memory returns, until it gives something."""
        scheduler, ticket = self._scheduler, object()
        self.waiting[ticket] = scheduler.loop.waiter()
        scheduler.portal.listen_for_leases(+1)
        try:
            while True:
                scheduler.enter()
                if next(iter(self.waiting)) is ticket and (taken := attempt()) is not None:
                    return taken
                waiter = self.waiting[ticket] = scheduler.loop.waiter()
                await waiter
        finally:
            scheduler.portal.listen_for_leases(-1)
            del self.waiting[ticket]
            self.wake_first()

    def wake_first(self) -> None:
        if self.waiting:
            wake(next(iter(self.waiting.values())))

    def _wake_all(self, _: Failure) -> None:
        for waiter in self.waiting.values():
            wake(waiter)
