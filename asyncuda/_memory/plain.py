"""Backs the device pool with plain allocations, on a device that has no virtual memory.

Only the driver can say where such memory is, and `empty` returns at once. So here, and only here,
the loop waits for a worker's driver call when the pool grows.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from .._arrays.layout import ALIGNMENT
from .._cuda.resources import Resources
from .._errors import OutOfMemoryError
from .._scheduler.block import Block
from .._scheduler.scheduler import Scheduler
from .._util import round_up
from .free_ranges import FreeRanges


class PlainBacking:
    def __init__(
        self,
        scheduler: Scheduler,
        resources: Resources,
        free: FreeRanges,
        is_settled: Callable[[], bool],
    ) -> None:
        self.held = 0
        self._scheduler = scheduler
        self._resources = resources
        self._free = free
        self._is_settled = is_settled  # Whether no work is in flight on any free range.
        self._granule = resources.space.page_bytes
        self._most = round_up(resources.device_limit, self._granule)
        self._sizes: dict[int, int] = {}
        self._allocated: dict[int, int] = {}  # Only the driver thread touches this.
        resources.driver_thread.submit(partial(resources.teardown.at_release, self._free_all))

    def grow(self, size: int) -> bool:
        size = round_up(size, self._granule)
        idle = self._take_idle() if self.held + size > self._most else []
        self._resources.driver_thread.call(partial(self._release, idle))
        if self.held + size > self._most:
            return False
        try:
            address = self._resources.driver_thread.call(partial(self._allocate, size))
        except OutOfMemoryError:
            return False
        self._sizes[address] = size
        self._free.add(address, size)
        self.held += size
        return True

    def mappings_for(self, block: Block) -> list[int]:
        return []

    def trim(self) -> Awaitable[None]:
        job = partial(self._release, self._take_idle())
        return self._scheduler.wakeups.run(self._resources.driver_thread.submit, job)

    def repair(self) -> list[tuple[int, int]]:
        """Return the ranges that have memory behind them."""
        self.held = sum(self._sizes.values())
        return list(self._sizes.items())

    def _take_idle(self) -> list[int]:
        sizes = self._sizes if self._is_settled() else {}
        idle = [at for at, size in sizes.items() if self._free.size_starting_at(at) == size]
        for address in idle:
            self._free.pop(address)
            self.held -= self._sizes.pop(address)
        return idle

    def _allocate(self, size: int) -> int:
        # The extra bytes keep allocations from touching, so free ranges never merge across them.
        address = self._resources.driver.allocate(size + ALIGNMENT)
        self._allocated[address] = size
        return address

    def _release(self, addresses: list[int]) -> None:
        with self._resources.exclusive():
            for address in addresses:
                self._resources.driver.free(address)
                del self._allocated[address]

    def _free_all(self) -> None:
        for address, size in self._allocated.items():
            self._resources.teardown.release_memory(
                address, size, partial(self._resources.driver.free, address)
            )
