"""The pinned pool: host arrays that cross the link without staging."""

import mmap
from bisect import bisect_right, insort
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._account import Account
from .._checks import round_up
from .._edges import Lane
from .._engine import PIN, UNPIN
from .._errors import OutOfMemoryError
from .._failure import Failure
from .._layout import Layout
from .._op import Op
from .._region import array_at
from .._resources import Resources
from .._scheduler import Scheduler
from .._tuning import MiB
from .host import Mapping
from .ranges import FreeRanges
from .turns import Turns

_LARGEST_SLAB = 2 * MiB
_address = attrgetter("address")


class _Arena:
    """One registration with the driver. CUDA refuses a copy that spans two."""

    def __init__(self, mapping: Mapping, free: FreeRanges, ready: Op[None]) -> None:
        self.mapping = mapping
        self.address = mapping.address
        self.free = free
        self.ready = ready
        self.used = 0
        self.failed = False


_Loan = tuple[_Arena, int, int, Account | None]  # With its address and size.


class PinnedPool:
    def __init__(self, scheduler: Scheduler, resources: Resources) -> None:
        self.in_use = 0
        self._scheduler = scheduler
        self._resources = resources
        self._budget = resources.pinned_limit
        self._staging = self.held = resources.tuning.ring_bytes
        self.limit = (self._budget - self._staging) // mmap.PAGESIZE * mmap.PAGESIZE  # For arrays.
        self._slab_bytes = min(_LARGEST_SLAB, round_up(self._budget // 32, mmap.PAGESIZE))
        # Apart, so that a small array never keeps a big arena from being given back.
        self._slab_ranges, self._big_ranges = FreeRanges(), FreeRanges()
        self._arenas: list[_Arena] = []
        self._returned: list[_Loan] = []
        self._turns = Turns(scheduler, self)
        self._lane = Lane()
        scheduler.portal.listeners.append(self.collect)

    async def new_array(self, layout: Layout) -> NDArray[Any]:
        """Wait for room."""
        self._scheduler.enter()
        if layout.nbytes > self.limit:
            raise OutOfMemoryError(
                f"gpu.pinned(): {layout.nbytes:,} bytes can never fit: pinned_limit is "
                f"{self._budget:,}, of which staging keeps {self._staging:,}. Raise pinned_limit, "
                "or use an ordinary array, which may be of any size."
            )
        if not layout.nbytes:
            await self._scheduler.follow(Lane(), ())
            return np.empty(layout.shape, layout.dtype)
        array, ready = await self._turns.take(
            partial(self._take, layout, make_room=True), layout.block_bytes
        )
        try:
            await ready
        except BaseException:
            del array  # Or the traceback would keep it.
            raise
        return array

    def lend(self, layout: Layout) -> tuple[NDArray[Any], Op[None]] | None:
        """An array for a download's result and the operation that pins it, if there is room now."""
        self.collect()
        if self._turns.waiting or self.in_use + layout.block_bytes > self._budget // 2:
            return None
        return self._take(layout, make_room=False)

    def holds(self, address: int) -> bool:
        index = bisect_right(self._arenas, address, key=_address) - 1
        return (
            index >= 0 and address < self._arenas[index].address + self._arenas[index].mapping.size
        )

    def live_bytes(self) -> int:
        self.collect()
        return self.in_use

    def trim(self) -> list[Op[None]]:
        self.collect()
        return [self._give_back(arena) for arena in list(self._arenas) if not arena.used]

    def collect(self) -> None:
        while self._returned:
            arena, address, size, account = self._returned.pop()
            if account is not None:
                account.held[self] -= size
            arena.used -= size
            self.in_use -= size
            if not arena.failed:
                arena.free.add(address, size)
            elif not arena.used:
                self._discard(arena)
            self._turns.wake_first()

    def _take(self, layout: Layout, *, make_room: bool) -> tuple[NDArray[Any], Op[None]] | None:
        self.collect()
        size = layout.block_bytes
        is_small = size <= self._slab_bytes // 2
        free = self._slab_ranges if is_small else self._big_ranges
        if free.best_fit(size) is None:
            tight = round_up(size, mmap.PAGESIZE)
            if make_room:
                self._make_room(tight)
            room = (self._budget - self.held) // mmap.PAGESIZE * mmap.PAGESIZE
            if tight <= room:
                self._grow(min(self._slab_bytes, room) if is_small else tight, free)
            else:
                free = self._big_ranges if is_small else self._slab_ranges  # Rather than wait.
        address = free.take(size)
        if address is None:
            return None
        arena = self._arenas[bisect_right(self._arenas, address, key=_address) - 1]
        arena.used += size
        self.in_use += size
        account = self._scheduler.account.get()
        if account is not None:
            account.held[self] += size
        loan = (arena, address, size, account)
        lease = self._scheduler.portal.bell.lease(loan, self._returned, False)
        return array_at(address, layout.shape, None, layout.dtype, lease), arena.ready

    def _grow(self, size: int, free: FreeRanges) -> None:
        mapping = Mapping(size)
        self._resources.pinned.add(mapping)
        ready = self._scheduler.chore(self._lane, "gpu.pinned()", (PIN, mapping.address, size, ()))
        arena = _Arena(mapping, free, ready)
        ready._on_done = partial(self._pinned, arena)
        insort(self._arenas, arena, key=_address)
        free.add(arena.address, size)
        self.held += size

    def _pinned(self, arena: _Arena, failure: Failure | None) -> None:
        """Lent results in an arena that failed are still good: the engine stages them."""
        arena.failed = failure is not None
        if not arena.failed or arena not in self._arenas:
            return
        for start, _ in list(arena.free.at_least(1)):
            if 0 <= start - arena.address < arena.mapping.size:
                arena.free.pop(start)
        if not arena.used:
            self._discard(arena)

    def _discard(self, arena: _Arena) -> None:
        self._forget(arena)
        # When the device is lost or closed, a pin that is reported as failed may yet succeed.
        if self._scheduler.refusal is None:
            self._resources.pinned.discard(arena.mapping)

    def _make_room(self, size: int) -> None:
        idle = sorted((arena for arena in self._arenas if not arena.used), key=_arena_bytes)
        if self.held - sum(map(_arena_bytes, idle)) + size <= self._budget:
            while self.held + size > self._budget:
                self._give_back(idle.pop())

    def _give_back(self, arena: _Arena) -> Op[None]:
        arena.free.pop(arena.address)
        self._forget(arena)
        # The pool's chores keep their order, so this is unpinned before its replacement is pinned.
        step = (UNPIN, arena.address, arena.mapping.size, ())
        op = self._scheduler.chore(self._lane, "gpu.trim()", step)
        op._on_done = partial(self._unpinned, arena)
        return op

    def _unpinned(self, arena: _Arena, failure: Failure | None) -> None:
        if failure is None:  # Otherwise closing tries again.
            self._resources.pinned.discard(arena.mapping)
            self._resources.loader.submit(arena.mapping.close)

    def _forget(self, arena: _Arena) -> None:
        self._arenas.remove(arena)
        self.held -= arena.mapping.size
        self._turns.wake_first()


def _arena_bytes(arena: _Arena) -> int:
    return arena.mapping.size
