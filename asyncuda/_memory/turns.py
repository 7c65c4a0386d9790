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
        self._line: OrderedDict[object, Waiter] = OrderedDict()
        scheduler.on_refusal.append(self._wake_all)

    def __bool__(self) -> bool:
        return bool(self._line)

    async def take(self, attempt: Callable[[], _T | None]) -> _T:
        """Call `attempt` in turn, and again whenever memory returns, until it gives something."""
        scheduler, ticket = self._scheduler, object()
        self._line[ticket] = scheduler.loop.waiter()
        scheduler.portal.listen_for_leases(+1)
        try:
            while True:
                scheduler.enter()
                if next(iter(self._line)) is ticket and (taken := attempt()) is not None:
                    return taken
                waiter = self._line[ticket] = scheduler.loop.waiter()
                await waiter
        finally:
            scheduler.portal.listen_for_leases(-1)
            del self._line[ticket]
            self.wake_first()

    def wake_first(self) -> None:
        if self._line:
            wake(next(iter(self._line.values())))

    def _wake_all(self, _: Failure) -> None:
        for waiter in self._line.values():
            wake(waiter)
